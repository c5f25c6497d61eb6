"""A model's arrays, changed a little: to see what its output responds to."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jinit._diagnostics.layers import Layer
from jinit._diagnostics.model import TracedModel
from jinit._diagnostics.rows import Row
from jinit._params.param import stack_axes_of

SHAKE = 0.01
_STEPS = 16  # of a recurrence, up to which it gets the whole shake
_STARTED = 0.1  # of the size that would keep the signal's
_CLOSED = 1e-3  # a scale or a gate under this is meant to start shut


@jax.jit
def _changed(weight: jax.Array, relative: Any, absolute: Any, seed: Any) -> jax.Array:
    """Adds signs, from a hash since that compiles much faster than a generator."""
    bits = jnp.arange(weight.size, dtype=np.uint32).reshape(weight.shape) + seed
    for factor in np.array([0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35], np.uint32):
        bits = (bits ^ (bits >> 15)) * factor
    sign = jnp.where(bits >> 31, np.float32(1), np.float32(-1))
    wide = weight.astype(jnp.promote_types(weight.dtype, np.float32))
    change = (sign * relative).astype(wide.dtype) * wide
    change += (sign * absolute).astype(wide.dtype)
    return jnp.asarray(wide + change, weight.dtype)


def _change(weight: Any, relative: float, absolute: Any, seed: int) -> jax.Array:
    absolute = np.asarray(absolute, np.float32)
    start = np.uint32(seed * 0x01000193 % 2**32)
    changed: jax.Array = _changed(weight, np.float32(relative), absolute, start)
    return changed


def shaken(
    traced: TracedModel, arrays: Sequence[Any], rows: Iterable[Row]
) -> list[Any]:
    """With each entry of each kernel larger or smaller by SHAKE of itself."""
    uses = traced.computation.uses
    sizes = {use.view.leaf: SHAKE for use in uses if use.kind in ("kernel", "lookup")}
    # Over a long sequence, even a steady recurrence would compound that.
    steps = max(row.size // math.prod(row.source.node.shape) for row in rows)
    for use in uses:
        if use.is_recurrent and steps > _STEPS:
            sizes[use.view.leaf] = SHAKE * _STEPS / steps
    return [
        _change(array, sizes[number], 0, 2 * number) if number in sizes else array
        for number, array in enumerate(arrays)
    ]


def _index(layer: Layer) -> tuple[int | slice, ...]:
    view = layer.use.view
    return tuple(view.place.get(axis, slice(None)) for axis in range(len(view.shape)))


def is_zeroed(layer: Layer, arrays: Sequence[Any]) -> bool:
    view = layer.use.view
    values = np.asarray(arrays[view.leaf])[_index(layer)]
    return layer.param.role != "bias" and not (values + view.offset).any()


def started(traced: TracedModel, zeroed: Iterable[Layer]) -> list[Any] | None:
    """With zero kernels and shut gates a little open, as after the first steps.

    None if there are none.
    """
    sizes: dict[int, np.ndarray] = {}
    for layer in zeroed:
        if layer.use.kind == "kernel":
            view = layer.use.view
            own = sizes.setdefault(view.leaf, np.zeros(layer.stack_shape))
            own[_index(layer)] = _STARTED / math.sqrt(layer.param.fan_in or 1)
    for number, leaf in enumerate(traced.tree.leaves):
        param = traced.params.get(leaf.path)
        if param is not None and param.role in ("scale", "other"):
            axes = tuple(set(range(len(leaf.shape))) - set(stack_axes_of(param)))
            values = abs(np.asarray(leaf.value).astype(complex) + param.offset)
            is_shut = values.max(axes, keepdims=True, initial=0) < _CLOSED
            if is_shut.any():
                sizes[number] = _STARTED * is_shut
    if not sizes:
        return None
    return [
        _change(array, 0, sizes[number], 2 * number + 1) if number in sizes else array
        for number, array in enumerate(traced.arrays)
    ]


def with_other_inputs(traced: TracedModel, arrays: Sequence[Any]) -> list[Any] | None:
    """With the first example in every other place, and the last in its own.

    Another order would not do, since a model may pool over that axis. None if the
    examples are all alike.
    """
    found, has_changed = list(arrays), False
    for number, source in enumerate(traced.sources):
        if source != "input":
            continue
        array = arrays[number]
        values = np.asarray(array)
        for axis in [n for n, size in enumerate(values.shape) if size > 1][:1]:
            repeated = values.take([-1] + [0] * (values.shape[axis] - 1), axis)
            has_changed |= not np.array_equal(repeated, values)
            # Placed as it was, or the program would be compiled again.
            found[number] = _placed_like(repeated, array)
    return found if has_changed else None


def _placed_like(values: np.ndarray, array: Any) -> Any:
    if isinstance(array, jax.Array) and array.committed:
        return jax.device_put(values, array.sharding)
    return values
