"""Resizes that keep what a layer computes: of channels, of a window, of a grid.

Each takes the source's values and our leaf, and gives None for a leaf of another kind.
"""

import functools
import math
import re
from collections.abc import Callable, Iterable
from typing import Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jinit._checkpoints.converting import ASK_COMPUTATION, MisfitError
from jinit._checkpoints.lazy import Computed, Lazy
from jinit._checkpoints.stacks import stored_axes
from jinit._core.geometry import Geometry, Shape, with_size
from jinit._params import stock
from jinit._params.param import Param, context_of, spec_of
from jinit._random.precision import working_dtype

Resize: TypeAlias = Literal["slice", "channels", "inflate", "grid"]

_NAMED_POSITIONS = re.compile("(?<![a-z])[pP]os(?!t)")
_MOST_TOKENS_BEFORE_GRID = 8  # a class token, one for distillation, registers


def convolution_of(leaf: Param) -> Geometry | None:
    """The axes of a leaf that is a convolution's kernel, or else None."""
    spec = spec_of(leaf)
    weight = spec.weight
    if spec.role not in ("kernel", "recurrent_kernel"):
        return None
    if weight.has_axes:
        return weight if weight.spatial_axes else None
    # No bias or name says what it is, but no stack of matrices starts with a square.
    is_window = len(weight.shape) > 3 and weight.shape[-4] == weight.shape[-3]
    return stock.conv(weight.shape, None) if is_window else None


def _resized(
    values: Lazy, shape: Shape, function: Callable[[jax.Array], jax.Array]
) -> Lazy:
    """`function` of the values, in at least float32. Its result has this shape."""
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(working_dtype(values.dtype)))
    return Computed(
        shape, dtype, (values,), lambda array: function(jnp.asarray(array, dtype))
    )


def _with_channels(values: Lazy, leaf: Param) -> Lazy | None:
    """Each old input channel is shared evenly among the new ones that it goes to."""
    weight = convolution_of(leaf)
    if weight is None or leaf.groups > 1 or values.ndim != len(leaf.shape):
        return None
    axis = stored_axes(leaf, weight.in_axes)[0]
    if leaf.shape[axis] == values.shape[axis]:
        return None
    old, new = np.ogrid[: values.shape[axis], : leaf.shape[axis]]
    goes_to = old % new.size == new % old.size
    shares = goes_to / goes_to.sum(1, keepdims=True)

    def mix(kernel: jax.Array) -> jax.Array:
        matrix = shares.astype(kernel.dtype)
        mixed = jnp.tensordot(kernel, matrix, (axis, 0), precision="highest")
        return jnp.moveaxis(mixed, -1, axis)

    return _resized(values, with_size(values.shape, axis, new.size), mix)


def _inflated(values: Lazy, leaf: Param) -> Lazy | None:
    """The window gains a leading axis, over which it is spread evenly."""
    weight = convolution_of(leaf)
    if weight is None or values.ndim != len(leaf.shape) - 1:
        return None
    axis = stored_axes(leaf, weight.spatial_axes)[0]
    count = leaf.shape[axis]

    def repeat(kernel: jax.Array) -> jax.Array:
        return jnp.repeat(jnp.expand_dims(kernel / count, axis), count, axis)

    return _resized(values, (*values.shape[:axis], count, *values.shape[axis:]), repeat)


def _grid_of(leaf: Param) -> Shape:
    """The image whose patches a table's last rows stand for, or () if not known."""
    context = context_of(leaf)
    return context.grid if context else ()


def _is_positions(leaf: Param) -> bool:
    """Whether a leaf is, or by its name or shape may be, a table of positions."""
    is_one_batch = len(leaf.shape) == 3 and leaf.shape[0] == 1 and leaf.role != "kernel"
    is_named_so = _NAMED_POSITIONS.search(leaf.path) is not None
    return is_named_so or is_one_batch or bool(_grid_of(leaf))


def _on_our_grid(values: Lazy, leaf: Param) -> Lazy | None:
    """A square table of positions, interpolated. Tokens before the grid stay."""
    ours, theirs = leaf.shape, values.shape
    is_table = leaf.role in ("embedding", "other") or _is_positions(leaf)
    if not is_table or not 2 <= len(ours) == len(theirs):
        return None
    shape = (*ours[:-1], theirs[-1])
    grid = _grid_of(leaf)
    if not grid and len(ours) > 2 and min(ours[-3], theirs[-3]) > 1 and shape != theirs:
        # It is stored as a grid, (height, width, features).
        resize = functools.partial(jax.image.resize, shape=shape, method="cubic")
        return _resized(values, shape, resize) if ours[:-3] == theirs[:-3] else None
    if not grid and (shape == theirs or not _is_positions(leaf)):
        return None
    if len(grid) != 2 or ours[:-2] != theirs[:-2]:
        fix = "Resize it in convert=" if leaf.traced else ASK_COMPUTATION
        raise MisfitError(f"nothing shows the height and width of our grid. {fix}")

    tokens = ours[-2] - math.prod(grid)
    side = math.isqrt(max(theirs[-2] - tokens, 0))
    is_square = side > 0 and tokens + side**2 == theirs[-2]
    if shape == theirs and (grid == (side, side) or not is_square):
        return None
    if not is_square:
        raise MisfitError(
            f"after {tokens} tokens, it is no square grid. Resize it in convert="
        )

    def interpolate(table: jax.Array) -> jax.Array:
        *batch, _, width = table.shape
        square = table[..., tokens:, :].reshape(*batch, side, side, width)
        resized = jax.image.resize(square, (*batch, *grid, width), "cubic")
        rows = resized.reshape(*batch, -1, width)
        return jnp.concatenate([table[..., :tokens, :], rows], -2)

    return _resized(values, shape, interpolate)


def check_is_no_grid(values: Lazy, leaf: Param, model: Iterable[Param]) -> None:
    """Raises if growing or slicing the rows of this table could scramble an image's."""
    if not 2 <= values.ndim == len(leaf.shape) or values.shape[-2] == leaf.shape[-2]:
        return
    if _grid_of(leaf):
        raise MisfitError(
            "it is a grid of positions, which growing or slicing would scramble. Give "
            "it a rule with resize='grid'"
        )
    if leaf.traced or not _is_positions(leaf):
        return
    rows = values.shape[-2]
    may_be_square = rows - math.isqrt(rows) ** 2 <= _MOST_TOKENS_BEFORE_GRID
    windows = filter(None, map(convolution_of, model))
    if may_be_square or any(len(window.spatial_axes) > 1 for window in windows):
        raise MisfitError(
            "it may be a grid of positions, which growing or slicing would scramble. "
            f"{ASK_COMPUTATION}, and for a grid resize='grid'"
        )


RESIZES = {"channels": _with_channels, "inflate": _inflated, "grid": _on_our_grid}
