"""Where a parameter's axes are in an array that was made from it."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from jinit._core.geometry import Shape
from jinit._graph.elementwise import FUNCTIONS
from jinit._graph.nodes import UNCHANGED, Node


class Run(NamedTuple):
    """`size` positions, `step` apart on an axis of the parameter, or on none of its."""

    size: int
    axis: int | None = None
    step: int = 1


Dim: TypeAlias = tuple[Run, ...]  # the slowest run first


def is_tracked(dim: Dim) -> bool:
    return any(run.axis is not None for run in dim)


@dataclasses.dataclass(frozen=True)
class Layout:
    """The runs that make up each of an array's dimensions, as in a strided view."""

    dims: tuple[Dim, ...]
    starts: Shape  # the first index on each of the parameter's axes

    @staticmethod
    def whole(shape: Shape) -> "Layout":
        dims = tuple((Run(size, axis),) for axis, size in enumerate(shape))
        return Layout(dims, (0,) * len(shape))

    def axes(self, dims: Iterable[int] | None = None) -> Shape:
        """The parameter's axes that lie in these dimensions, or in any."""
        chosen = self.dims if dims is None else [self.dims[dim] for dim in dims]
        found = {run.axis for dim in chosen for run in dim if run.axis is not None}
        return tuple(sorted(found))

    def extent(self, dim: int) -> int:
        """How many of the parameter's entries differ along a dimension."""
        return math.prod(run.size for run in self.dims[dim] if run.axis is not None)

    @property
    def size(self) -> int:
        return math.prod(map(self.extent, range(len(self.dims))))

    def indices(self, axis: int) -> np.ndarray:
        found = np.array([self.starts[axis]])
        for run in (run for dim in self.dims for run in dim if run.axis == axis):
            found = np.add.outer(found, run.step * np.arange(run.size)).ravel()
        return found

    def placed(self, dims: Iterable[Dim]) -> "Layout":
        return Layout(tuple(dims), self.starts)


def _other(size: int) -> Dim:
    return (Run(size),)


def _merged(runs: Iterable[Run]) -> list[Run]:
    merged: list[Run] = []
    for run in runs:
        if run.axis is None and run.size == 1:
            continue
        last = merged[-1] if merged else None
        continues = last and (run.axis is None or last.step == run.size * run.step)
        if last and last.axis == run.axis and continues:
            merged[-1] = run._replace(size=last.size * run.size)
        else:
            merged.append(run)
    return merged


def _reshaped(layout: Layout, shape: Shape) -> Layout | None:
    if 0 in shape:
        return None
    pending = _merged(run for dim in layout.dims for run in dim)
    dims = []
    for size in shape:
        runs = []
        if size == 1 and pending and pending[0].size == 1:
            runs.append(pending.pop(0))
        while size > 1:
            run = pending.pop(0)
            if run.size > size and run.size % size == 0:
                pending.insert(0, run._replace(size=run.size // size))
                run = Run(size, run.axis, run.step * pending[0].size)
            if size % run.size:
                return None
            runs.append(run)
            size //= run.size
        dims.append(tuple(runs))
    return layout.placed(dims)


def window(
    layout: Layout, dim: int, start: int, size: int, stride: int = 1
) -> Layout | None:
    """Part of a dimension. It may reach past either end, as into a neighbour."""
    dims, starts = list(layout.dims), list(layout.starts)
    if not is_tracked(dims[dim]):
        dims[dim] = _other(size)
        return layout.placed(dims)
    outer, *inner = _merged(dims[dim])
    block = math.prod(run.size for run in inner)
    if start % block or size % block or (stride > 1 and block > 1):
        return None
    if outer.axis is not None:
        starts[outer.axis] += start // block * outer.step
    dims[dim] = (Run(size // block, outer.axis, outer.step * stride), *inner)
    return Layout(tuple(dims), tuple(starts))


def _sliced(layout: Layout, node: Node) -> Layout | None:
    rank, result = len(node.shape), layout
    starts = node.params.get("start_indices", (0,) * rank)
    strides = node.params.get("strides") or (1,) * rank
    for dim, size in enumerate(node.shape):
        if size != node.inputs[0].shape[dim]:
            if (cut := window(result, dim, starts[dim], size, strides[dim])) is None:
                return None
            result = cut
    return result


def _spread(layout: Layout, own: Shape, places: Sequence[int], shape: Shape) -> Layout:
    """Dimension n goes to `places[n]`. One that changes its size is another's."""
    dims = [_other(size) for size in shape]
    for dim, size, place in zip(layout.dims, own, places, strict=True):
        if size == shape[place]:
            dims[place] = dim
    return layout.placed(dims)


def gathered(layout: Layout, node: Node) -> Layout:
    numbers, own = node.params["dimension_numbers"], node.inputs[0].shape
    gone = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept = [dim for dim in range(len(own)) if dim not in gone]
    rest = layout.placed(layout.dims[dim] for dim in kept)
    sizes = tuple(own[dim] for dim in kept)
    return _spread(rest, sizes, numbers.offset_dims, node.shape)


def dot_dims(node: Node, side: int) -> tuple[Shape, Shape, Shape]:
    """An operand's contracted, batch and free dimensions."""
    contracted, batch = (tuple(each[side]) for each in node.params["dimension_numbers"])
    taken = (*contracted, *batch, *node.params.get("groups", ()) * side)
    free = (dim for dim in range(len(node.inputs[side].shape)) if dim not in taken)
    return contracted, batch, tuple(free)


def dotted(layout: Layout, node: Node, side: int) -> Layout:
    _, batch, free = dot_dims(node, side)
    start = len(node.shape) - len(free) if side else len(batch)
    dims = [_other(size) for size in node.shape]
    dims[: len(batch)] = (layout.dims[dim] for dim in batch)
    dims[start : start + len(free)] = (layout.dims[dim] for dim in free)
    return layout.placed(dims)


def through(layout: Layout, node: Node, side: int) -> Layout | None:
    """The layout of `node`, from that of its input `side`. None if it is lost."""
    op, params, own = node.op, node.params, node.inputs[side].shape
    if op in UNCHANGED or op in ("rev", "resize"):
        return layout
    if op in FUNCTIONS:
        if own == node.shape:
            return layout
        return _spread(layout, own, range(len(own)), node.shape)
    if op == "broadcast_in_dim":
        return _spread(layout, own, params["broadcast_dimensions"], node.shape)
    if op == "tile":
        copies = zip(params["reps"], layout.dims, strict=True)
        return layout.placed((Run(n), *dim) if n > 1 else dim for n, dim in copies)
    if op == "collect":
        return layout.placed((_other(node.shape[0]), *layout.dims))
    if op == "transpose":
        return layout.placed(layout.dims[dim] for dim in params["permutation"])
    if op == "reshape":
        order = params["dimensions"] or range(len(own))
        return _reshaped(layout.placed(layout.dims[dim] for dim in order), node.shape)
    if op == "dot_general":
        return dotted(layout, node, side)
    if op in ("squeeze", "reduce_sum", "reduce_max"):
        gone = params.get("dimensions") or params.get("axes") or ()
        if op != "squeeze" and layout.axes(gone):
            return None
        return layout.placed(d for n, d in enumerate(layout.dims) if n not in gone)
    if op == "scatter-add" and len(own) == len(node.shape):
        return _spread(layout, own, range(len(own)), node.shape)
    if side and op in ("dynamic_slice", "gather", "pad"):
        return None
    if op in ("slice", "dynamic_slice"):
        return _sliced(layout, node)
    if op == "gather":
        result = gathered(layout, node)
    elif op in ("concatenate", "pad") or op.startswith("reduce_window"):
        result = _spread(layout, own, range(len(own)), node.shape)
    else:
        return None
    return result if result.size == layout.size else None
