"""Values of other sizes than their leaf: what `resize` and `grow` do.

The resizes "channels", "inflate" and "grid" keep what a layer computes. Each is a
function of the source's values and our leaf, and returns None for a leaf of a kind that
it doesn't apply to.

"slice" cuts values down, and `grow` pads them. For that, each axis is divided into
*spans* that are adapted on their own: the gates of a cell, the heads of an attention,
the projections of a fused weight. When an LSTM grows from 2 units to 3, its gates
[ii ff gg oo] become [ii_ ff_ gg_ oo_]. A span keeps its leading entries, except in a
convolution's window, which keeps its centre.
"""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jinit._checkpoints.binding import SourceValues
from jinit._checkpoints.converting import ASK_COMPUTATION, MisfitError
from jinit._checkpoints.heads import head_axes, head_size_of
from jinit._checkpoints.lazy import Computed, Lazy, filled, joined
from jinit._checkpoints.stacks import stored_axes
from jinit._core.geometry import Geometry, Shape, with_size
from jinit._params import stock
from jinit._params.param import Param, context_of, spec_of
from jinit._random.precision import working_dtype

Resize: TypeAlias = Literal["slice", "channels", "inflate", "grid"]

_NAMED_POSITIONS = re.compile("(?<![a-z])[pP]os(?!t)")
_MOST_TOKENS_BEFORE_GRID = 8  # a class token, one for distillation, registers


def _convolution_of(leaf: Param) -> Geometry | None:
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
    """Gives a convolution our number of input channels, and shares the old out."""
    weight = _convolution_of(leaf)
    if weight is None or leaf.groups > 1 or values.ndim != len(leaf.shape):
        return None
    axis = stored_axes(leaf, weight.in_axes)[0]
    if leaf.shape[axis] == values.shape[axis]:
        return None
    old, new = np.ogrid[: values.shape[axis], : leaf.shape[axis]]
    # The shorter list of channels repeats along the longer one.
    goes_to = old % new.size == new % old.size
    shares = goes_to / goes_to.sum(1, keepdims=True)

    def mix(kernel: jax.Array) -> jax.Array:
        matrix = shares.astype(kernel.dtype)
        mixed = jnp.tensordot(kernel, matrix, (axis, 0), precision="highest")
        return jnp.moveaxis(mixed, -1, axis)

    return _resized(values, with_size(values.shape, axis, new.size), mix)


def _inflated(values: Lazy, leaf: Param) -> Lazy | None:
    """Gives a convolution's window a leading axis, and spreads it evenly there."""
    weight = _convolution_of(leaf)
    if weight is None or values.ndim != len(leaf.shape) - 1:
        return None
    axis = stored_axes(leaf, weight.spatial_axes)[0]
    count = leaf.shape[axis]

    def repeat(kernel: jax.Array) -> jax.Array:
        return jnp.repeat(jnp.expand_dims(kernel / count, axis), count, axis)

    return _resized(values, (*values.shape[:axis], count, *values.shape[axis:]), repeat)


def _grid_of(leaf: Param) -> Shape:
    """The height and width of a position table's grid, or () if not known."""
    context = context_of(leaf)
    return context.grid if context else ()


def _is_positions(leaf: Param) -> bool:
    """Whether a leaf is, or by its name or shape may be, a table of positions."""
    is_one_batch = len(leaf.shape) == 3 and leaf.shape[0] == 1 and leaf.role != "kernel"
    is_named_so = _NAMED_POSITIONS.search(leaf.path) is not None
    return is_named_so or is_one_batch or bool(_grid_of(leaf))


def _on_our_grid(values: Lazy, leaf: Param) -> Lazy | None:
    """Interpolates a square position table. The tokens before its grid stay."""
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

    # Its rows are a few tokens, and then the grid row by row.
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
    """Raises if this table's rows may be a grid, which growing would scramble."""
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
    windows = filter(None, map(_convolution_of, model))
    if may_be_square or any(len(window.spatial_axes) > 1 for window in windows):
        raise MisfitError(
            "it may be a grid of positions, which growing or slicing would scramble. "
            f"{ASK_COMPUTATION}, and for a grid resize='grid'"
        )


_RESIZES = {"channels": _with_channels, "inflate": _inflated, "grid": _on_our_grid}


class _Span(NamedTuple):
    """A stretch of an axis: its lengths in our leaf and in the source."""

    ours: int
    theirs: int
    shift: int = 0  # where in our span the source's first entry lands


_SpansByAxis: TypeAlias = dict[int, list[_Span]]


def _centre(weight: Geometry, axis: int, size: int) -> int:
    """The centre of our window along an axis, if that axis had this size."""
    number = weight.spatial_axes.index(axis)
    unpadded = dataclasses.replace(weight, own_taps=())
    tap = weight.centre[number]
    if tap != unpadded.centre[number] and tap in (0, weight.shape[axis] - 1):
        return size - 1 if tap else 0  # padded on one side, as a causal one is
    return unpadded.resized(axis, size).centre[number]


def _in_proportion(sizes: Shape, total: int) -> list[_Span]:
    """Spans with our `sizes`, which divide the source's `total` in proportion."""
    if any(size * total % sum(sizes) for size in sizes):
        raise MisfitError
    return [_Span(size, size * total // sum(sizes)) for size in sizes]


def _spans(leaf: Param, theirs: Shape) -> _SpansByAxis:
    """The spans of each axis of the leaf, for a source of the shape `theirs`."""
    spec, window = spec_of(leaf), _convolution_of(leaf)
    weight = spec.weight
    stored = stored_axes(leaf, tuple(range(len(weight.shape))))
    spans = {axis: [_Span(size, theirs[axis])] for axis, size in enumerate(leaf.shape)}
    if window is not None:
        for axis in window.spatial_axes:
            size, their_size = weight.shape[axis], theirs[stored[axis]]
            shift = _centre(window, axis, size) - _centre(window, axis, their_size)
            spans[stored[axis]] = [_Span(size, their_size, shift)]
    if len(spec.gates) > 1:
        axis, count = stored[weight.block_axis], len(spec.gates)
        gates = _in_proportion((leaf.shape[axis] // count,) * count, theirs[axis])
        spans[axis] = gates
        if spec.rows:  # the input's rows, and then the state's
            (rows,), state = stored_axes(leaf, weight.in_axes), gates[0]
            inputs = _Span(leaf.shape[rows] - state.ours, theirs[rows] - state.theirs)
            if inputs.theirs < 0:
                raise MisfitError
            spans[rows] = [inputs, state]
    if spec.fused and spec.fused.repeats == 1:
        axis = stored[spec.fused.axis]
        spans[axis] = _in_proportion(spec.fused.sizes, theirs[axis])
    return spans


def _by_heads(
    source: SourceValues, values: Lazy, leaf: Param, model_head_size: int | None
) -> tuple[Lazy, _SpansByAxis]:
    """Prepares an attention's projection for a change in the size of its heads.

    Returns:
        The values, with their heads on a separate axis if ours are. Otherwise also a
        span for each head, so that each is adapted on its own.
    """
    axes = stored_axes(leaf, head_axes(leaf))
    is_unchanged = all(values.shape[axis] == leaf.shape[axis] for axis in axes)
    if is_unchanged or (len(axes) > 1 and source.has_our_rank):
        return values, {}
    ours, theirs = head_size_of(leaf) or model_head_size, source.head_size
    if theirs is None:
        raise MisfitError(
            "the source doesn't say how large its attention heads are. Pass that to "
            "copy_from as head_size="
        )
    if ours is None:
        raise MisfitError(f"the size of our heads is not known. {ASK_COMPUTATION}")
    if ours == theirs:
        return values, {}
    first, last = axes[0], axes[-1]
    heads, remainder = divmod(math.prod(values.shape[first : last + 1]), theirs)
    if remainder or spec_of(leaf).fused or last > first + 1:
        raise MisfitError(
            f"jinit can't regroup its heads of {theirs} as ours of {ours}"
        )
    if first != last:
        shape = (*values.shape[:first], heads, theirs, *values.shape[last + 1 :])
        return values.reshaped(shape), {}
    shared = min(leaf.shape[first] // ours, heads)
    rest = _Span(leaf.shape[first] - shared * ours, (heads - shared) * theirs)
    return values, {first: [*[_Span(ours, theirs)] * shared, rest]}


def _zeros(values: Lazy, axis: int, length: int) -> Lazy:
    """Zeros that continue the values for `length` entries along an axis."""
    return filled(with_size(values.shape, axis, length), values.dtype, 0)


def _mean(values: Lazy, axis: int, length: int) -> Lazy:
    """The mean of the values along an axis, `length` times over."""
    shape, dtype = with_size(values.shape, axis, length), working_dtype(values.dtype)

    def repeat_mean(array: Any) -> Any:
        # NumPy adds rows one by one, which loses digits in a large table.
        is_numpy = isinstance(array, np.ndarray)
        wide = np.result_type(dtype, np.float64) if is_numpy else dtype
        mean = array.mean(axis, dtype=wide, keepdims=True).astype(dtype)
        return mean.__array_namespace__().broadcast_to(mean, shape)

    return Computed(shape, dtype, (values,), repeat_mean)


def _spread(
    values: Lazy, spans: _SpansByAxis, padding: Callable[[Lazy, int, int], Lazy]
) -> Lazy:
    """Cuts or pads each span to our length. `padding` makes the new entries."""
    for axis, on_axis in spans.items():
        pieces, first = [], 0
        for ours, theirs, shift in on_axis:
            span = values.cut(axis, first, first + theirs)
            first += theirs
            start, stop = max(-shift, 0), min(theirs, ours - shift)
            before, after = start + shift, ours - shift - stop
            neighbours = span if theirs else values
            if before:
                pieces.append(padding(neighbours, axis, before))
            pieces.append(span.cut(axis, start, stop))
            if after:
                pieces.append(padding(neighbours, axis, after))
        values = joined(pieces, axis)
    return values


def adapted(
    source: SourceValues,
    leaf: Param,
    grow: object,
    resize: Resize | None,
    model_head_size: int | None,
) -> tuple[Lazy, Lazy | None]:
    """Brings the source's values to the leaf's sizes, if `grow` and `resize` allow.

    Returns:
        The values, and a mask that is False where `grow` has to draw. The mask is None
        if there is nothing to draw.
    """
    values = source.values
    if resize in _RESIZES:
        values = _RESIZES[resize](values, leaf) or values
    if values.shape == leaf.shape:
        return values, None
    if values.ndim != len(leaf.shape) or (grow is None and resize != "slice"):
        raise MisfitError

    values, head_spans = _by_heads(source, values, leaf, model_head_size)
    spans, changes = {}, []
    for axis, on_axis in (_spans(leaf, values.shape) | head_spans).items():
        differences = [span.ours - span.theirs for span in on_axis]
        changes += differences
        if any(differences):
            spans[axis] = on_axis
    grows, shrinks = max(changes) > 0, min(changes) < 0
    if (grows and grow is None) or (shrinks and resize != "slice"):
        raise MisfitError
    if not grows or grow == "mean":
        return _spread(values, spans, _mean), None
    mask = _spread(filled(values.shape, bool, True), spans, _zeros)
    return _spread(values, spans, _zeros), mask
