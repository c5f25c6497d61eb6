"""Resizes that keep what a layer computes: of channels, of a window, of a grid."""

import functools
import math
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jinit._checkpoints.lazy import Computed, Lazy
from jinit._core.geometry import Geometry, Shape, with_size, without_axes
from jinit._params import stock
from jinit._params.param import Param, spec_of, stack_axes_of
from jinit._random.precision import working_dtype


def stored_axes(leaf: Param, axes: Shape | None) -> Shape:
    """Where in the leaf these axes of one of its layers are."""
    own = without_axes(tuple(range(len(leaf.shape))), stack_axes_of(leaf))
    return tuple(own[axis] for axis in axes or ())


def convolution_of(leaf: Param) -> Geometry | None:
    spec = spec_of(leaf)
    weight = spec.weight
    if spec.role not in ("kernel", "recurrent_kernel"):
        return None
    if weight.has_axes:
        return weight if weight.spatial_axes else None
    # No bias or name says what it is, but no stack of matrices starts with a square.
    is_window = len(weight.shape) > 3 and weight.shape[-4] == weight.shape[-3]
    return stock.conv(weight.shape, None) if is_window else None


def _computed(values: Lazy, shape: Shape, function: Any, **arguments: Any) -> Lazy:
    dtype = working_dtype(values.dtype)

    def run(array: Any) -> Any:
        return function(jnp.asarray(array, dtype), **arguments)

    return Computed(shape, dtype, (values,), run)


def _mixed(kernel: jax.Array, axis: int, count: int) -> jax.Array:
    """Each old channel is shared evenly among the new ones that it goes to."""
    old, new = np.ogrid[: kernel.shape[axis], :count]
    goes = old % new.size == new % old.size
    shares = (goes / goes.sum(1, keepdims=True)).astype(kernel.dtype)
    mixed = jnp.tensordot(kernel, shares, (axis, 0), precision="highest")
    return jnp.moveaxis(mixed, -1, axis)


def channels(values: Lazy, leaf: Param) -> Lazy | None:
    weight = convolution_of(leaf)
    if weight is None or leaf.groups > 1 or values.ndim != len(leaf.shape):
        return None
    axis = stored_axes(leaf, weight.in_axes)[0]
    if (count := leaf.shape[axis]) == values.shape[axis]:
        return None
    shape = with_size(values.shape, axis, count)
    return _computed(values, shape, _mixed, axis=axis, count=count)


def _repeated(kernel: jax.Array, axis: int, count: int) -> jax.Array:
    return jnp.repeat(jnp.expand_dims(kernel / count, axis), count, axis)


def inflate(values: Lazy, leaf: Param) -> Lazy | None:
    weight = convolution_of(leaf)
    if weight is None or values.ndim != len(leaf.shape) - 1:
        return None
    axis = stored_axes(leaf, weight.spatial_axes)[0]
    count = leaf.shape[axis]
    shape = (*values.shape[:axis], count, *values.shape[axis:])
    return _computed(values, shape, _repeated, axis=axis, count=count)


def _tokens_before_grid(old: int, new: int) -> int | None:
    """How many rows of two position tables are not part of their square grids."""
    for side in (old, new):
        extra = side - math.isqrt(side) ** 2
        areas = (old - extra, new - extra)
        if all(area > 0 and math.isqrt(area) ** 2 == area for area in areas):
            return extra
    return None


def _interpolated(table: jax.Array, shape: Shape, extra: int) -> jax.Array:
    *batch, rows, width = table.shape
    old, new = math.isqrt(rows - extra), math.isqrt(shape[-2] - extra)
    square = table[..., extra:, :].reshape(*batch, old, old, width)
    resized = jax.image.resize(square, (*batch, new, new, width), "cubic")
    flat = resized.reshape(*batch, new * new, width)
    return jnp.concatenate([table[..., :extra, :], flat], -2)


def _is_positions(leaf: Param) -> bool:
    return leaf.layer == "token" or bool(re.search("(?<![a-z])[pP]os(?!t)", leaf.path))


def grid(values: Lazy, leaf: Param) -> Lazy | None:
    ours, theirs = leaf.shape, values.shape
    is_table = leaf.role in ("embedding", "other") or _is_positions(leaf)
    if not is_table or not 2 <= len(ours) == len(theirs):
        return None
    shape = (*ours[:-1], theirs[-1])
    differing = [axis for axis, size in enumerate(shape) if size != theirs[axis]]
    if differing == [len(ours) - 3, len(ours) - 2]:  # it is stored as a grid
        resize = functools.partial(jax.image.resize, shape=shape, method="cubic")
        return _computed(values, shape, resize)
    if differing != [len(ours) - 2]:
        return None
    if (extra := _tokens_before_grid(theirs[-2], ours[-2])) is None:
        return None
    interpolate = functools.partial(_interpolated, shape=shape, extra=extra)
    return _computed(values, shape, interpolate)


def looks_like_a_grid(values: Lazy, leaf: Param) -> bool:
    """Only with tokens before it: two squares alone may as well be lengths of text."""
    if not _is_positions(leaf) or grid(values, leaf) is None:
        return False
    return bool(_tokens_before_grid(values.shape[-2], leaf.shape[-2]))


# Each gives None for a leaf that is not of its kind.
RESIZES = {"channels": channels, "inflate": inflate, "grid": grid}
