"""Values of other sizes than their leaf: cut down, or spread out to grow."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import numpy as np

from jinit._checkpoints.converting import MisfitError
from jinit._checkpoints.lazy import Computed, Lazy, filled, joined
from jinit._checkpoints.resizing import (
    RESIZES,
    convolution_of,
    looks_like_a_grid,
    stored_axes,
)
from jinit._core.geometry import Geometry, Shape, with_size
from jinit._params.param import Param, spec_of
from jinit._random.precision import working_dtype

Resize: TypeAlias = Literal["slice", "channels", "inflate", "grid"]


@dataclasses.dataclass(frozen=True)
class Found:
    """A source's values with the axes of a leaf. Their sizes may still differ."""

    values: Lazy
    absent: frozenset[int] = frozenset()  # the layers of a stack that it lacks
    heads: int | None = None  # how many share one axis, if the source says


@dataclasses.dataclass(frozen=True)
class _Block:
    """A stretch of an axis that is adapted on its own, such as one gate."""

    ours: int
    theirs: int
    shift: int = 0  # where in ours their first entry lies


def _centre(weight: Geometry, axis: int, size: int) -> int:
    """The tap at the output's own position, in a like-padded window of this size."""
    number, own_size = weight.spatial_axes.index(axis), weight.shape[axis]
    plain = dataclasses.replace(weight, own_taps=())
    own = weight.centre[number]
    if own != plain.centre[number] and own in (0, own_size - 1):
        return size - 1 if own else 0  # padded on one side, as a causal one is
    return plain.resized(axis, size).centre[number]


def _in_proportion(sizes: Shape, total: int) -> list[_Block]:
    if any(size * total % sum(sizes) for size in sizes):
        raise MisfitError
    return [_Block(size, size * total // sum(sizes)) for size in sizes]


def _head_by_head(ours: int, our_heads: int, theirs: int, heads: int) -> list[_Block]:
    shared, head = min(our_heads, heads), _Block(ours // our_heads, theirs // heads)
    return [
        *[head] * shared,
        _Block(ours - shared * head.ours, theirs - shared * head.theirs),
    ]


def _blocks(leaf: Param, theirs: Shape, heads: int | None) -> dict[int, list[_Block]]:
    """For each axis of the leaf whose size differs."""
    spec, blocks = spec_of(leaf), {}
    weight, window = spec.weight, convolution_of(leaf)
    stored = stored_axes(leaf, tuple(range(len(weight.shape))))
    for axis, (size, other) in enumerate(zip(leaf.shape, theirs, strict=True)):
        blocks[axis] = [_Block(size, other)]
    for axis in window.spatial_axes if window else ():
        assert window is not None
        size, other = weight.shape[axis], theirs[stored[axis]]
        shift = _centre(window, axis, size) - _centre(window, axis, other)
        blocks[stored[axis]] = [_Block(size, other, shift)]
    if len(spec.gates) > 1:
        axis, count = stored[weight.block_axis], len(spec.gates)
        blocks[axis] = _in_proportion(
            (leaf.shape[axis] // count,) * count, theirs[axis]
        )
        if spec.rows:
            (rows,), hidden = stored_axes(leaf, weight.in_axes), blocks[axis][0]
            inputs = _Block(
                leaf.shape[rows] - hidden.ours, theirs[rows] - hidden.theirs
            )
            if inputs.theirs < 0:
                raise MisfitError
            blocks[rows] = [inputs, hidden]
    if spec.heads and heads:
        side = weight.in_axes if leaf.projection == "output" else (weight.block_axis,)
        for axis in stored_axes(leaf, side):
            blocks[axis] = _head_by_head(
                leaf.shape[axis], spec.heads, theirs[axis], heads
            )
    if spec.fused and spec.fused.repeats == 1:
        axis = stored[spec.fused.axis]
        blocks[axis] = _in_proportion(spec.fused.sizes, theirs[axis])
    return {
        axis: own
        for axis, own in blocks.items()
        if any(each.ours != each.theirs for each in own)
    }


_Filler: TypeAlias = Callable[[Lazy, int, int], Lazy]  # a block, its axis, a length


def _zeros(block: Lazy, axis: int, length: int) -> Lazy:
    return filled(with_size(block.shape, axis, length), block.dtype, 0)


def _mean(block: Lazy, axis: int, length: int) -> Lazy:
    shape, dtype = with_size(block.shape, axis, length), working_dtype(block.dtype)

    def repeat_mean(values: Any) -> Any:
        # NumPy adds rows one by one, which loses digits in a large table.
        is_numpy = isinstance(values, np.ndarray)
        wide = np.result_type(dtype, np.float64) if is_numpy else dtype
        mean = values.mean(axis, dtype=wide, keepdims=True).astype(dtype)
        return mean.__array_namespace__().broadcast_to(mean, shape)

    return Computed(shape, dtype, (block,), repeat_mean)


def _spread(values: Lazy, blocks: dict[int, list[_Block]], filler: _Filler) -> Lazy:
    for axis, own in blocks.items():
        pieces, first = [], 0
        for block in own:
            whole = values.cut(axis, first, first + block.theirs)
            start = max(-block.shift, 0)
            stop = min(block.theirs, block.ours - block.shift)
            before, after = start + block.shift, block.ours - block.shift - stop
            pieces += (
                [filler(whole if block.theirs else values, axis, before)]
                if before
                else []
            )
            pieces += [whole.cut(axis, start, stop)]
            pieces += (
                [filler(whole if block.theirs else values, axis, after)]
                if after
                else []
            )
            first += block.theirs
        values = joined(pieces, axis)
    return values


@dataclasses.dataclass(frozen=True, eq=False)
class Adapted:
    """Values of the leaf's shape."""

    values: Lazy
    mask: Lazy | None = None  # False where `grow` has to draw
    absent: frozenset[int] = frozenset()  # the layers of a stack that have none


def adapted(found: Found, leaf: Param, grow: object, resize: Resize | None) -> Adapted:
    values = found.values
    if values.shape != leaf.shape and resize in RESIZES:
        values = RESIZES[resize](values, leaf) or values
    if values.shape == leaf.shape:
        return Adapted(values, None, found.absent)
    if values.ndim != len(leaf.shape):
        raise MisfitError
    blocks = _blocks(leaf, values.shape, found.heads)
    changes = [each.ours - each.theirs for own in blocks.values() for each in own]
    if (max(changes) > 0 and grow is None) or (min(changes) < 0 and resize != "slice"):
        raise MisfitError
    if max(changes) <= 0 or grow == "mean":
        return Adapted(_spread(values, blocks, _mean), None, found.absent)
    mask = _spread(filled(values.shape, bool, True), blocks, _zeros)
    return Adapted(_spread(values, blocks, _zeros), mask, found.absent)


def _fits(values: Lazy, leaf: Param, grow: object, resize: Resize | None) -> bool:
    try:
        adapted(Found(values), leaf, grow, resize)
    except MisfitError:
        return False
    return True


def advice(values: Lazy, leaf: Param, *, slices: bool) -> str:
    """The argument of `copy_from` with which these values would fill the leaf."""
    if looks_like_a_grid(values, leaf):
        return " (resize='grid' would interpolate it)"
    if _fits(values, leaf, None, "inflate"):
        return " (resize='inflate' would repeat it)"
    # Few channels are an image's.
    is_image = _fits(values, leaf, None, "channels") and any(
        ours != theirs <= 4
        for ours, theirs in zip(leaf.shape, values.shape, strict=True)
    )
    if is_image:
        return " (resize='channels' would adapt it)"
    if _fits(values, leaf, "mean", None):
        return " (grow= would fill the rest)"
    if slices and _fits(values, leaf, None, "slice"):
        return " (resize='slice' would take its leading part)"
    return ""
