"""Where a parameter's axes are in an array that was made from it.

That is the array's *layout*. Each of its dimensions is a list of ranges on the axes of
the parameter. For a kernel w of shape (8, 12), `w.reshape(8, 3, 4)` has the dimensions
[8 of axis 0], [3 of axis 1, 4 apart] and [4 of axis 1]. In `x @ w` the first dimension
runs along no axis of w, and the second is [12 of axis 1].
"""

import math
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

import numpy as np

from jinit._core.geometry import Shape
from jinit._graph.nodes import CONTRACTIONS, ENTRYWISE, Node


class AxisRange(NamedTuple):
    """`size` positions, `step` apart on an axis of the parameter, if there is one."""

    size: int
    axis: int | None = None
    step: int = 1


Dim: TypeAlias = tuple[AxisRange, ...]  # the slowest range first


def is_tracked(dim: Dim) -> bool:
    """Whether any axis of the parameter lies in this dimension."""
    return any(part.axis is not None for part in dim)


class AxisMap(NamedTuple):
    """The ranges that make up each of an array's dimensions, as in a strided view."""

    dims: tuple[Dim, ...]
    starts: Shape  # the first index on each of the parameter's axes

    @staticmethod
    def whole(shape: Shape) -> "AxisMap":
        """The layout of the parameter itself."""
        dims = tuple((AxisRange(size, axis),) for axis, size in enumerate(shape))
        return AxisMap(dims, (0,) * len(shape))

    def ranges(self, dims: Iterable[int] | None = None) -> list[AxisRange]:
        """The ranges of the parameter's axes in these dimensions, or in any."""
        tracked = []
        for dim in range(len(self.dims)) if dims is None else dims:
            tracked += [part for part in self.dims[dim] if part.axis is not None]
        return tracked

    def axes(self, dims: Iterable[int] | None = None) -> Shape:
        """The parameter's axes that lie in these dimensions, or in any."""
        return tuple(sorted({part.axis or 0 for part in self.ranges(dims)}))

    def extent(self, dim: int) -> int:
        """How many of the parameter's entries differ along a dimension."""
        return math.prod(part.size for part in self.ranges([dim]))

    @property
    def size(self) -> int:
        return math.prod(part.size for part in self.ranges())

    def indices(self, axis: int) -> np.ndarray:
        """The positions on one of the parameter's axes that the array holds."""
        indices = np.array([self.starts[axis]])
        for part in self.ranges():
            if part.axis == axis:
                offsets = part.step * np.arange(part.size)
                indices = np.add.outer(indices, offsets).ravel()
        return indices

    def with_dims(self, dims: Iterable[Dim]) -> "AxisMap":
        return AxisMap(tuple(dims), self.starts)


def _merged(ranges: Iterable[AxisRange]) -> list[AxisRange]:
    """The same positions, with ranges joined where one continues the other."""
    merged: list[AxisRange] = []
    for part in ranges:
        if part.axis is None and part.size == 1:
            continue
        is_same_axis = bool(merged) and merged[-1].axis == part.axis
        is_adjacent = is_same_axis and merged[-1].step == part.size * part.step
        if is_adjacent or (is_same_axis and part.axis is None):
            part = part._replace(size=merged.pop().size * part.size)
        merged.append(part)
    return merged


def _reshaped(layout: AxisMap, shape: Shape) -> AxisMap | None:
    """The layout after a reshape. None if a new dimension cuts a range unevenly."""
    if 0 in shape:
        return None
    pending = _merged(sum(layout.dims, ()))
    dims = []
    for size in shape:
        ranges = []
        if size == 1 and pending and pending[0].size == 1:
            ranges.append(pending.pop(0))
        while size > 1:
            part = pending.pop(0)
            if part.size > size and part.size % size == 0:
                pending.insert(0, part._replace(size=part.size // size))
                part = AxisRange(size, part.axis, part.step * pending[0].size)
            if size % part.size:
                return None
            ranges.append(part)
            size //= part.size
        dims.append(tuple(ranges))
    return layout.with_dims(dims)


def window(
    layout: AxisMap, dim: int, start: int, size: int, stride: int = 1
) -> AxisMap | None:
    """The layout of part of a dimension, or None if that cuts an inner range.

    The part may reach past either end, as a concatenation does into its neighbours.
    """
    dims, starts = list(layout.dims), list(layout.starts)
    if not is_tracked(dims[dim]):
        dims[dim] = (AxisRange(size),)
        return layout.with_dims(dims)
    outer, *inner = _merged(dims[dim])
    block = math.prod(part.size for part in inner)
    if start % block or size % block or (stride > 1 and block > 1):
        return None
    if outer.axis is not None:
        starts[outer.axis] += start // block * outer.step
    dims[dim] = (AxisRange(size // block, outer.axis, outer.step * stride), *inner)
    return AxisMap(tuple(dims), tuple(starts))


def _sliced(layout: AxisMap, node: Node) -> AxisMap | None:
    """The layout after a slice. One at an unknown index counts as starting at 0."""
    for dim, size in enumerate(node.shape):
        if size != node.inputs[0].shape[dim]:
            start = node.op.starts[dim] if node.kind == "slice" else 0
            stride = node.op.strides[dim] if node.op.strides else 1
            cut = window(layout, dim, start, size, stride)
            if cut is None:
                return None
            layout = cut
    return layout


def at_destinations(layout: AxisMap, node: Node, side: int) -> AxisMap:
    """The layout with each dimension where `node` puts it. A resized one is lost."""
    shape = node.inputs[side].shape
    if shape == node.shape and not node.op.destinations:
        return layout
    dims: list[Dim] = [(AxisRange(size),) for size in node.shape]
    for dim, destination in enumerate(node.destinations(side)):
        if destination is not None and shape[dim] == node.shape[destination]:
            dims[destination] = layout.dims[dim]
    return layout.with_dims(dims)


def through(layout: AxisMap, node: Node, side: int) -> AxisMap | None:
    """The layout of `node`, from that of its input `side`. None if it is lost."""
    if node.kind in ENTRYWISE or node.kind in CONTRACTIONS or node.kind == "move":
        return at_destinations(layout, node, side)
    if node.kind in ("unknown", "top") or (side and node.kind in ("pick", "sum")):
        return None
    if node.kind == "reshape":
        return _reshaped(layout, node.shape)
    if node.kind in ("slice", "pick") and not node.op.destinations:
        return _sliced(layout, node)
    if node.op.consumed and layout.axes(node.op.consumed[0]):
        return None
    moved = at_destinations(layout, node, side)
    return moved if moved.size == layout.size else None
