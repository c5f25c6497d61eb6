"""A model's arrays, changed a little: to see what its output responds to.

The arrays are the model's leaves and then its inputs. Nothing is changed in place.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jinit._diagnostics.layers import LayerCall
from jinit._diagnostics.model import TracedModel

SHAKE = 0.01
_SHAKEN_STEPS = 16  # of a recurrence, up to which it gets the whole shake
_STARTED = 0.1  # of the size that would keep the signal's
_SHUT = 1e-3  # a scale or a gate under this is meant to start shut


@jax.jit
def _moved(weight: jax.Array, relative: Any, absolute: Any, seed: Any) -> jax.Array:
    """Adds `relative * weight + absolute` to a weight, with random signs."""
    # A hash compiles much faster than a generator.
    bits = jnp.arange(weight.size, dtype=np.uint32).reshape(weight.shape)
    bits += jnp.uint32(seed) * 0x01000193
    for factor in np.array([0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35], np.uint32):
        bits = (bits ^ (bits >> 15)) * factor
    wide = weight.astype(jnp.promote_types(weight.dtype, np.float32))
    change = relative * wide + jnp.asarray(absolute, wide.dtype)
    signs = jnp.where(bits >> 31, 1, -1).astype(wide.dtype)
    return jnp.asarray(wide + signs * change, weight.dtype)


def shaken(traced: TracedModel, arrays: Sequence[Any], steps: float) -> list[Any]:
    """The arrays, with each entry of each kernel larger or smaller by SHAKE of itself.

    `steps` is the most calls that a loop makes of one layer.
    """
    uses = traced.computation.uses
    sizes = {use.view.leaf: SHAKE for use in uses if use.kind in ("kernel", "lookup")}
    # Over a long sequence, even a steady recurrence would compound the whole shake.
    recurrent_shake = SHAKE * min(_SHAKEN_STEPS / steps, 1.0)
    sizes |= {use.view.leaf: recurrent_shake for use in uses if use.is_recurrent}
    changed = list(arrays)
    for leaf, size in sizes.items():
        changed[leaf] = _moved(arrays[leaf], size, 0.0, 2 * leaf)
    return changed


def _index_in_stack(layer: LayerCall) -> tuple[int | slice, ...]:
    """The index of a layer's weight in its leaf, which may stack several."""
    view = layer.use.view
    return tuple(view.place.get(axis, slice(None)) for axis in range(len(view.shape)))


def is_zeroed(layer: LayerCall, arrays: Sequence[Any]) -> bool:
    """Whether a layer's kernel, table or scale is all zeros."""
    view = layer.use.view
    values = np.asarray(arrays[view.leaf])[_index_in_stack(layer)]
    return layer.param.role != "bias" and not (values + view.offset).any()


def started(traced: TracedModel, zeroed: Iterable[LayerCall]) -> list[Any]:
    """The arrays, with zero kernels and scales moved a little, as by the first steps.

    If there are none, it returns `traced.arrays` itself.
    """
    sizes: dict[int, np.ndarray] = {}
    for layer in zeroed:
        if layer.use.kind == "kernel":
            stack = sizes.setdefault(layer.use.view.leaf, np.zeros(layer.stack_shape))
            fan_in = layer.param.fan_in or 1
            stack[_index_in_stack(layer)] = _STARTED / math.sqrt(fan_in)
    for number, leaf in enumerate(traced.tree.leaves):
        param = traced.params.get(leaf.path)
        if param is not None and param.role in ("scale", "other"):
            axes = tuple(set(range(len(leaf.shape))) - set(param.stack_axis))
            values = abs(np.asarray(leaf.value).astype(complex) + param.offset)
            is_shut = values.max(axes, keepdims=True, initial=0) < _SHUT
            if is_shut.any():
                sizes[number] = np.where(is_shut, _STARTED, 0)
    changed = list(traced.arrays)
    for number, size in sizes.items():
        changed[number] = _moved(changed[number], 0.0, size, 2 * number + 1)
    return changed if sizes else traced.arrays


def without_biases(traced: TracedModel, arrays: Sequence[Any]) -> list[Any]:
    """The arrays, with every bias at zero."""
    changed = list(arrays)
    for use in traced.computation.uses:
        if use.kind == "bias":
            changed[use.view.leaf] = jnp.zeros_like(arrays[use.view.leaf])
    return changed


def with_other_inputs(traced: TracedModel, arrays: Sequence[Any]) -> list[Any] | None:
    """The arrays, with the last example put first, and the first in every other place.

    Another order would not do, since a model may pool over that axis. None if the
    examples are all alike.
    """
    changed, has_changed = list(arrays), False
    for number in traced.input_places:
        values = np.asarray(arrays[number])
        long_axes = [axis for axis, size in enumerate(values.shape) if size > 1]
        if not long_axes:
            continue
        examples = [-1] + [0] * (values.shape[long_axes[0]] - 1)
        changed[number] = values.take(examples, long_axes[0])
        has_changed |= not np.array_equal(changed[number], values)
        # Placed as it was, or the program would be compiled again.
        if getattr(arrays[number], "committed", False):
            changed[number] = jax.device_put(changed[number], arrays[number].sharding)
    return changed if has_changed else None
