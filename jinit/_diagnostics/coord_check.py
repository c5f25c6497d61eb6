"""`coord_check`: how far a few steps move each layer's output, at several widths.

At each width, one compiled program trains the model, and runs it before and after. For
heads it also runs the model with only their kernels trained, since the rest of a head's
change may rightly fade with the width.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jinit._core.errors import is_integer
from jinit._diagnostics.coord_report import LOGITS, Change, CoordReport
from jinit._diagnostics.layers import LayerCall
from jinit._diagnostics.model import TracedModel
from jinit._diagnostics.probing import LoopSteps, can_tap, evaluate
from jinit._frameworks.registry import is_definition
from jinit._frameworks.walk import PARAMETER
from jinit._graph.nodes import Node, factor_of, is_rescaling
from jinit._model.tracing import is_built
from jinit._model.tree import Tree


def _with_values(model: object, variables: object) -> object:
    """A model that holds its parameters, with those of `variables` in their place."""
    if variables is None or variables is model:
        return model
    tree = Tree(model)
    values = {leaf.path: leaf.value for leaf in Tree(variables).parameters}
    unknown = set(values).difference(*(leaf.paths for leaf in tree.leaves))
    if unknown:
        raise ValueError(
            f"The variables have {min(unknown)!r}, which the model lacks. For a model "
            "that holds its parameters, build may return (model, None, optimizer)."
        )
    return tree.skeleton.fill(
        [values.get(leaf.path, leaf.value) for leaf in tree.leaves]
    )


def _traced(
    model: Any, variables: object, inputs: Sequence[Any], loss: Callable[[Any], Any]
) -> TracedModel:
    """Traces a model in any of the forms that `build` may return."""
    if is_definition(model):
        return TracedModel(model, (variables, *inputs), "coord_check", loss=loss)
    if is_built(model):
        whole = _with_values(model, variables)
        return TracedModel(whole, inputs, "coord_check", loss=loss)
    forward = getattr(model, "apply", model)
    return TracedModel(variables, inputs, "coord_check", forward=forward, loss=loss)


def _multiplier(layer: LayerCall) -> float:
    """The fixed factor on the output of a head or a table. 1 for any other layer."""
    factor, node = 1.0, layer.node
    while (layer.param.head or layer.param.role == "embedding") and node.users:
        node, *others = node.users
        if others or not is_rescaling(node):
            break
        factor *= abs(factor_of(node))
    return factor


class _CheckedOutput(NamedTuple):
    """An array whose change is measured, after multiplying it by `factor`."""

    name: str
    node: Node
    steps: LoopSteps
    factor: float
    is_head: bool = False


def _outputs(traced: TracedModel) -> list[_CheckedOutput]:
    """The output of each layer, and the logits of each attention, in running order."""
    outputs, calls = [], Counter[str]()
    for layer in traced.layers:
        calls[layer.name] += 1
        again = f" (call {calls[layer.name]})" if calls[layer.name] > 1 else ""
        name = layer.name + again
        factor, is_head = _multiplier(layer), layer.param.head
        outputs.append(_CheckedOutput(name, layer.node, layer.steps, factor, is_head))
    for number, attention in enumerate(traced.computation.attentions):
        name, node = f"{LOGITS} {number}", attention.scores
        if can_tap(traced.jaxpr, node):
            factor = 1.0 if math.isnan(attention.factor) else abs(attention.factor)
            outputs.append(_CheckedOutput(name, node, node.steps, factor))
    return sorted(outputs, key=lambda output: output.node.number)


def _head_leaves(traced: TracedModel) -> set[int]:
    """The numbers of the leaves that are a head's kernel, or a table tied to one."""
    paths = {
        path
        for path, param in traced.params.items()
        if param.head and param.role != "bias"
    }
    leaves = enumerate(traced.tree.leaves)
    return {number for number, leaf in leaves if paths.intersection(leaf.paths)}


def _trained(
    traced: TracedModel, arrays: list[Any], optimizer: Any, steps: int
) -> list[Any]:
    """The model's arrays after some steps of the optimizer."""
    numbers = [
        number if leaf.purpose == PARAMETER else None
        for number, leaf in enumerate(traced.tree.leaves)
    ]
    # The optimizer gets the tree that it would in training, since it may select by it.
    places, structure = jax.tree.flatten(traced.tree.skeleton.overlay(numbers, None))

    def with_params(params: Any) -> list[Any]:
        by_place = dict(zip(places, jax.tree.leaves(params), strict=True))
        return [by_place.get(place, array) for place, array in enumerate(arrays)]

    def loss_of(params: Any) -> jax.Array:
        outputs, _ = evaluate(traced.jaxpr, [], with_params(params), {})
        return traced.loss(outputs)

    def step(_: Any, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        params, state = carry
        updates, state = optimizer.update(jax.grad(loss_of)(params), state, params)
        stepped = jax.tree.map(
            lambda old, update: (old + update).astype(old.dtype), params, updates
        )
        return stepped, state

    start = jax.tree.unflatten(structure, [arrays[place] for place in places])
    end, _ = jax.lax.fori_loop(0, steps, step, (start, optimizer.init(start)))
    return with_params(end)


def _changes(traced: TracedModel, optimizer: Any, steps: int) -> dict[str, Change]:
    """How far training for `steps` steps moves each layer's output."""
    outputs = _outputs(traced)
    taps = [(output.node, output.steps) for output in outputs]

    @jax.jit
    def measure(arrays: list[Any]) -> tuple[list[jax.Array], dict[int, jax.Array]]:
        """The change of each output, and of each head if only the heads are trained."""
        all_trained = _trained(traced, arrays, optimizer, steps)
        heads_trained = list(arrays)
        for place in _head_leaves(traced):
            heads_trained[place] = all_trained[place]
        before = traced.values(taps, arrays)
        after = traced.values(taps, all_trained)
        after_heads = traced.values(taps, heads_trained)
        by_head = {
            number: _distance(before[number], after_heads[number])
            for number, output in enumerate(outputs)
            if output.is_head
        }
        return list(map(_distance, before, after)), by_head

    totals, by_head = jax.device_get(measure(traced.arrays))
    changes = {}
    for number, output in enumerate(outputs):
        of_head = float(by_head[number]) * output.factor if output.is_head else None
        changes[output.name] = Change(float(totals[number]) * output.factor, of_head)
    return changes


def _distance(before: jax.Array, after: jax.Array) -> jax.Array:
    """The root mean square of the difference."""
    return jnp.sqrt(jnp.mean((jnp.float32(after) - jnp.float32(before)) ** 2))


def _unpacked(built: object) -> tuple[Any, Any, Any]:
    """The model, variables and optimizer that `build` has returned, checked."""
    if not isinstance(built, tuple | list) or len(built) != 3:
        raise TypeError(
            "build(width) must return (model, variables, optimizer). The variables "
            "may be None if the model holds its parameters."
        )
    model, variables, optimizer = built
    optimizer = getattr(optimizer, "tx", optimizer)  # as a train state holds it
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"build(width) returns a {type(optimizer).__name__} as its optimizer. It "
            "must be an Optax transformation, such as optax.adam(1e-3)."
        )
    return model, variables, optimizer


def coord_check(
    build: Callable[[int], tuple[Any, Any, Any]],
    widths: Iterable[int],
    *inputs: Any,
    loss: Callable[[Any], jax.Array],
    steps: int = 3,
) -> CoordReport:
    """Checks that training moves each layer's output as far at every width.

    That holds under muP, and fails where a rate or a factor of muP is missing. Each
    model takes a few steps on the one batch. Nothing that `build` returns changes.

    Args:
        build: Maps a width to `(model, variables, optimizer)`. The model is a Linen
            module, a transformed Haiku function or any `forward(variables, *inputs)`.
            Or it holds its parameters, as in NNX and Equinox, and the variables may be
            None. The optimizer is an Optax transformation.
        widths: Two or more. A range of 8-fold or more gives the clearest slopes.
        *inputs: A batch of the model's inputs.
        loss: Maps the model's output to a scalar.
        steps: How many steps each model takes.

    Returns:
        A report that prints as a table, with `slopes`, `ok`, `verdict`, `records()`
        and `plot()`.

    Examples:
        >>> import optax
        >>> x = jax.random.normal(key, (16, 8))
        >>> def build(width):
        ...     net = nn.Sequential([nn.Dense(width), nn.relu, nn.Dense(4)])
        ...     return net, jinit.init(key, net, x), optax.adam(1e-4)
        >>> report = jinit.coord_check(build, [64, 512], x, loss=jnp.mean)
        >>> {name: round(slope) for name, slope in report.slopes.items()}
        {'layers_0': 0, 'layers_2': 1}
    """
    given = list(widths) if isinstance(widths, Iterable) else [widths]
    are_positive = all(is_integer(width) and width > 0 for width in given)
    if not are_positive or len(set(given)) < 2:
        raise ValueError(
            "widths must hold two or more different positive integers, such as "
            f"[128, 512, 2048], but is {given}."
        )
    if not is_integer(steps) or steps < 1:
        raise ValueError(f"steps must be an integer of 1 or more, but is {steps!r}.")
    if not callable(build) or not callable(loss):
        raise TypeError("build and loss must be functions: build(width), loss(output).")

    by_width, sizes = {}, set()
    for width in sorted(set(map(int, given))):
        model, variables, optimizer = _unpacked(build(width))
        traced = _traced(model, variables, inputs, loss)
        by_width[width] = _changes(traced, optimizer, steps)
        sizes.add(sum(math.prod(leaf.shape) for leaf in traced.tree.parameters))
        odd = by_width[width].keys() ^ by_width[min(by_width)].keys()
        if odd:
            raise ValueError(
                f"The layer {min(odd)!r} is only in one of the models of width "
                f"{min(by_width)} and {width}. They must differ in width alone."
            )
    if len(sizes) == 1:
        raise ValueError("build(width) gives a model of one size at every width.")
    unseen = traced.names - {layer.path for layer in traced.layers}
    return CoordReport(by_width, steps, sorted(unseen))
