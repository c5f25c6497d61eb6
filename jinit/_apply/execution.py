"""Carrying plans out on a tree, with every leaf in its sharding."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax

from jinit._apply import placement
from jinit._apply.drawing import draw_in_trace, draw_jobs
from jinit._apply.weight_norm import as_stored, as_used
from jinit._core.errors import bullets
from jinit._core.sharding import sharded_call
from jinit._display.progress import Progress
from jinit._engine.runner import run
from jinit._jax.tracers import is_traced, is_tracing
from jinit._model.tree import Tree
from jinit._rules.planned import PlannedLeaf


def _check_values(tree: Tree, plans: Mapping[int, PlannedLeaf]) -> None:
    empty = [
        leaf.path
        for number, leaf in enumerate(tree.leaves)
        if isinstance(leaf.value, jax.ShapeDtypeStruct)
        and needs_own_value(plans.get(number))
    ]
    if empty:
        raise ValueError(
            "These leaves have only a shape, and no rule gives them all their values. "
            "Use jinit.init, which runs the model's own initializers, "
            "or for parameters "
            "add rules that draw them:" + bullets(empty, 30)
        )


def needs_own_value(planned: PlannedLeaf | None) -> bool:
    return planned is None or planned.draw is None or planned.draw.traits.reads_old


def execute(
    key: jax.Array | None,
    plans: Mapping[int, PlannedLeaf],
    values: Sequence[Any],
    shardings: Sequence[Any],
    progress: Progress,
    drawn: Collection[int] = (),
) -> list[Any]:
    """`values` with the plans carried out, and every leaf in its sharding.

    The leaves `drawn` hold their draws already.
    """
    values = as_used(plans, values)
    changing = {
        n: each for n, each in plans.items() if each.draw is not None and n not in drawn
    }
    draws = [each.draw for each in changing.values()]
    results, in_trace = list(values), is_tracing(key, values, draws)
    if changing:
        assert key is not None
        if in_trace:
            for n, planned in changing.items():
                results[n] = draw_in_trace(key, planned, values[n], shardings[n])
        else:
            jobs = draw_jobs(key, changing, values, shardings)
            for n, (array,) in zip(
                jobs, run(list(jobs.values()), progress), strict=True
            ):
                results[n] = array
    for n, sharding in enumerate(shardings):
        if (
            n not in changing
            and sharding is not None
            and sharding != placement.own_sharding(values[n])
        ):
            is_abstract = is_traced(values[n]) or in_trace
            results[n] = (
                sharded_call(lambda x: x, sharding, values[n])
                if is_abstract
                else jax.device_put(values[n], sharding)
            )
    return results if key is None else as_stored(key, plans, results)


def carry_out(
    key: jax.Array, tree: Tree, plans: Mapping[int, PlannedLeaf], shardings: Any
) -> Any:
    _check_values(tree, plans)
    targets = []
    for number, (leaf, given) in enumerate(
        zip(tree.leaves, placement.requested(tree, shardings), strict=True)
    ):
        options = [given]
        if number in plans and plans[number].draw is not None:
            options.append(placement.on_devices(placement.own_sharding(leaf.value)))
            if options == [None, None] and (
                isinstance(leaf.value, jax.ShapeDtypeStruct) or is_traced(leaf.value)
            ):
                options.append(placement.declared(leaf))
        targets.append(placement.first_given(leaf, *options))
    values = [leaf.value for leaf in tree.leaves]
    loads = any(part.source for each in plans.values() for part in each.parts)
    with Progress("jinit", None if loads else False) as bar:
        return tree.skeleton.fill(execute(key, plans, values, targets, bar))
