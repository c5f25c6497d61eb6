"""Carries a plan out on a tree, and puts every leaf in its sharding."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax

from jinit._apply import placement
from jinit._apply.drawing import draw_in_trace, draw_jobs, leaf_draws, load_leaves
from jinit._apply.weight_norm import as_stored, as_used
from jinit._core.errors import bullets
from jinit._core.sharding import sharded_call
from jinit._display.progress import Progress
from jinit._engine.runner import run
from jinit._jax.tracers import is_traced, is_tracing
from jinit._model.tree import Leaf, Tree
from jinit._rules.planned import PlannedLeaf


def needs_own_value(planned: PlannedLeaf | None) -> bool:
    """Whether a leaf keeps its present value, or its draw reads that value."""
    return planned is None or planned.draw is None or planned.draw.traits.reads_old


def carry_out(
    key: jax.Array, tree: Tree, plans: Mapping[int, PlannedLeaf], shardings: Any
) -> Any:
    """The tree with the plans carried out. `shardings` is as the user gave it."""
    _check_has_values(tree, plans)
    targets = placement.requested(tree, shardings)
    for number, leaf in enumerate(tree.leaves):
        is_drawn = number in plans and plans[number].draw is not None
        if is_drawn and targets[number] is None:
            targets[number] = _sharding_to_keep(leaf)
        placement.check_fits(leaf, targets[number])
    values = [leaf.value for leaf in tree.leaves]
    # Only loading from a checkpoint is slow enough for a progress bar.
    parts = itertools.chain.from_iterable(planned.parts for planned in plans.values())
    loads = any(part.source for part in parts)
    with Progress("jinit", None if loads else False) as progress:
        return tree.skeleton.fill(execute(key, plans, values, targets, progress))


def _sharding_to_keep(leaf: Leaf) -> Any:
    """A leaf's own sharding. If it is a shape or a tracer with none, its metadata's."""
    sharding = placement.on_devices(placement.own_sharding(leaf.value))
    is_abstract = isinstance(leaf.value, jax.ShapeDtypeStruct) or is_traced(leaf.value)
    if sharding is None and is_abstract:
        return placement.declared(leaf)
    return sharding


def _check_has_values(tree: Tree, plans: Mapping[int, PlannedLeaf]) -> None:
    """Raises if a leaf is only a shape, and its plan would need its values."""
    paths = [
        leaf.path
        for number, leaf in enumerate(tree.leaves)
        if isinstance(leaf.value, jax.ShapeDtypeStruct)
        and needs_own_value(plans.get(number))
    ]
    if paths:
        raise ValueError(
            "These leaves have only a shape, and no rule gives them all their values. "
            "Use jinit.init, which runs the model's own initializers, or for "
            "parameters add rules that draw them:" + bullets(paths, 30)
        )


def execute(
    key: jax.Array,
    plans: Mapping[int, PlannedLeaf],
    values: Sequence[Any],
    shardings: Sequence[Any],
    progress: Progress,
    drawn: Collection[int] = (),
) -> list[Any]:
    """`values` with the plans carried out, and every leaf in its sharding.

    The leaves numbered `drawn` hold their draws already.
    """
    # Rules see a weight-normalized kernel as the layer uses it, not as it is stored.
    values = as_used(plans, values)
    remaining = {number: plans[number] for number in plans if number not in drawn}
    leaves = leaf_draws(remaining, values, shardings)
    in_trace = is_tracing(key, values, [leaf.draw for leaf in leaves])
    if in_trace:
        arrays = {leaf.number: draw_in_trace(key, leaf) for leaf in leaves}
    else:
        arrays = load_leaves(key, leaves, progress)
        arrays |= run(draw_jobs(key, leaves), progress)
    results = [
        arrays[number] if number in arrays else _moved(value, sharding, in_trace)
        for number, (value, sharding) in enumerate(zip(values, shardings, strict=True))
    ]
    return as_stored(key, plans, results)


def _moved(value: Any, sharding: Any, in_trace: bool) -> Any:
    """`value` in this sharding, if one is given."""
    if sharding is None or sharding == placement.own_sharding(value):
        return value
    if in_trace or is_traced(value):
        return sharded_call(lambda array: array, sharding, value)
    return jax.device_put(value, sharding)
