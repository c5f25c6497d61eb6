"""`activity`: how much each hidden unit fires on a batch."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jinit._core.geometry import Shape
from jinit._diagnostics.model import TracedModel
from jinit._diagnostics.probing import can_tap
from jinit._frameworks.adapter import Rngs
from jinit._graph.computation import Computation
from jinit._graph.nodes import Node
from jinit._model.units import HiddenLayers
from jinit._params.wiring import NO_UNIT
from jinit._random.precision import working_dtype


def activity(
    model: object,
    /,
    *args: Any,
    forward: Callable[..., Any] | None = None,
    model_kwargs: Mapping[str, Any] | None = None,
    rngs: Rngs | None = None,
) -> dict[str, jax.Array]:
    """Each hidden unit's mean absolute value after its activation, on one batch.

    It is called as `diagnose` is, and works under `jit` and `vmap`. Nothing in the
    model changes.

    Args:
        model: A Linen, NNX or Equinox module, or with `forward` any tree.
        *args: For Linen the variables, then the model's inputs.
        forward: As for `diagnose`.
        model_kwargs: Keyword arguments for the model.
        rngs: As for `diagnose`.

    Returns:
        For each hidden dense or convolutional layer, in running order, its kernel's
        path and an array with a number for each unit or channel. A stack of layers has
        a row for each. Heads have no entry.

    Examples:
        >>> params = {"up": jnp.array([[1.0, -1.0]]), "down": jnp.ones((2, 1))}
        >>> mlp = lambda params, x: jax.nn.relu(x @ params["up"]) @ params["down"]
        >>> jinit.activity(params, jnp.array([[1.0], [3.0]]), forward=mlp)
        {'up': Array([2., 0.], dtype=float32)}
    """
    traced = TracedModel(
        model, args, "activity", forward=forward, model_kwargs=model_kwargs, rngs=rngs
    )
    hidden_layers = HiddenLayers(traced.tree, traced.params, traced.computation)
    walks = {path: hidden_layers.walk(path) for path in hidden_layers}
    nodes: list[Node] = []
    for path, walk in walks.items():
        if not all(can_tap(traced.jaxpr, node) for node in walk.activations):
            raise ValueError(
                f"The units of {path!r} can't be measured: they are no floats, or run "
                "in a while_loop. Write the loop as a scan, or pass a forward= that "
                "leaves it out."
            )
        nodes += walk.activations

    places = [(node, _steps_of(node, traced.computation)) for node in nodes]
    values = dict(zip(nodes, traced.values(places, traced.arrays), strict=True))
    return {
        path: _mean_by_unit(walk.activations, values, walk.shape)
        for path, walk in walks.items()
    }


def _steps_of(node: Node, computation: Computation) -> tuple[int | slice, ...]:
    """The steps that a node stands for, in each loop around it.

    Of a loop over a sequence only two steps are read, and the second stands for all
    that come after it.
    """
    if node.repeats == 1:
        return node.steps
    twins = [other for other in computation.nodes if other.address == node.address]
    steps: list[int | slice] = []
    for loop, step in enumerate(node.steps):
        read = list(dict.fromkeys(twin.steps[loop] for twin in twins))
        if step != read[-1]:
            steps.append(step)
        elif step < read[0]:  # the loop runs backwards
            steps.append(slice(step + 1))
        else:
            steps.append(slice(step, None))
    return tuple(steps)


def _mean_by_unit(
    unit_maps: Mapping[Node, np.ndarray], values: Mapping[Node, jax.Array], shape: Shape
) -> jax.Array:
    """The mean absolute value of each unit, over all its entries in these nodes."""
    count = math.prod(shape)
    totals, entries = jnp.zeros(count), np.zeros(count)
    for node, units in unit_maps.items():
        sizes = jnp.abs(values[node])
        sizes = sizes.astype(working_dtype(sizes.dtype)).reshape(-1, *node.shape)
        alike = [dim + 1 for dim, size in enumerate(units.shape) if size == 1]
        sums = sizes.sum((0, *alike)).ravel()
        (places,) = np.nonzero(units.ravel() != NO_UNIT)
        numbers = units.ravel()[places]
        totals = totals.at[numbers].add(sums[places])
        np.add.at(entries, numbers, sizes.size // units.size)
    return (totals / np.maximum(entries, 1)).reshape(shape)
