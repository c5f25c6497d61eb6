"""Values of other sizes than their leaf: cut down, or spread out to grow.

Each axis is divided into spans that are adapted on their own: the gates of a cell, the
heads of an attention, the projections of a fused weight. A span keeps its leading
entries, except in a window, which keeps its centre.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jinit._checkpoints.binding import SourceValues
from jinit._checkpoints.converting import ASK_COMPUTATION, MisfitError
from jinit._checkpoints.heads import head_axes, head_size_of
from jinit._checkpoints.lazy import Computed, Lazy, filled, joined
from jinit._checkpoints.resizing import RESIZES, Resize, convolution_of
from jinit._checkpoints.stacks import stored_axes
from jinit._core.geometry import Geometry, Shape, with_size
from jinit._params.param import Param, spec_of
from jinit._random.precision import working_dtype


class _Span(NamedTuple):
    """A stretch of an axis, with its length in our leaf and in the source."""

    ours: int
    theirs: int
    shift: int = 0  # where in ours their first entry lies


_SpansByAxis: TypeAlias = dict[int, list[_Span]]


@dataclasses.dataclass(frozen=True, eq=False)
class AdaptedValues:
    """Values of the leaf's shape."""

    values: Lazy
    mask: Lazy | None = None  # False where `grow` has to draw
    absent: frozenset[int] = frozenset()  # the layers of a stack that have none


def _centre(weight: Geometry, axis: int, size: int) -> int:
    """The tap at the output's own position, in a like-padded window of this size."""
    number = weight.spatial_axes.index(axis)
    unpadded = dataclasses.replace(weight, own_taps=())
    tap = weight.centre[number]
    if tap != unpadded.centre[number] and tap in (0, weight.shape[axis] - 1):
        return size - 1 if tap else 0  # padded on one side, as a causal one is
    return unpadded.resized(axis, size).centre[number]


def _in_proportion(sizes: Shape, total: int) -> list[_Span]:
    """Spans of these sizes, which divide the source's `total` in proportion."""
    if any(size * total % sum(sizes) for size in sizes):
        raise MisfitError
    return [_Span(size, size * total // sum(sizes)) for size in sizes]


def _spans(leaf: Param, theirs: Shape) -> _SpansByAxis:
    """The spans of each axis of the leaf, for a source of the shape `theirs`."""
    spec, window = spec_of(leaf), convolution_of(leaf)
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
    """The values and spans with which an attention is adapted head by head."""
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
    heads, remainder = divmod(int(np.prod(values.shape[first : last + 1])), theirs)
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
    """The values with each span cut or padded to our length."""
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
) -> AdaptedValues:
    """The source's values at the leaf's sizes, as far as `grow` and `resize` allow."""
    values = source.values
    if resize in RESIZES:
        values = RESIZES[resize](values, leaf) or values
    if values.shape == leaf.shape:
        return AdaptedValues(values, None, source.absent)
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
        return AdaptedValues(_spread(values, spans, _mean), None, source.absent)
    mask = _spread(filled(values.shape, bool, True), spans, _zeros)
    return AdaptedValues(_spread(values, spans, _zeros), mask, source.absent)
