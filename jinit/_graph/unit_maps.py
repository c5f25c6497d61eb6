"""Unit maps: for each entry of an array, the number of the unit that it belongs to.

A map has its array's rank, and size 1 on each dimension along which it doesn't vary.
For images with 8 channels it is `arange(8)` in the shape (1, 1, 1, 8). Whatever moves
the array's entries moves the map in the same way, so no spelling of a flatten or of a
concatenation needs a rule of its own.

A *layout* says which of a parameter's axes each dimension of an array runs along. A
*view* is the rearranged or sliced form in which one layer uses a parameter. A long loop
is read for two steps only, and the second stands for `node.repeats` of them.
"""

import itertools
import operator
from collections.abc import Mapping

import numpy as np

from jinit._core.geometry import Shape, with_size
from jinit._graph.constants import placed
from jinit._graph.layout import AxisMap
from jinit._graph.nodes import REDUCTIONS, Node
from jinit._graph.weights import View
from jinit._params.wiring import NO_UNIT

OUTSIDE = -2  # marks a parameter's entries that one use of it doesn't touch


def _varying_dims(units: np.ndarray) -> list[int]:
    return [dim for dim, size in enumerate(units.shape) if size > 1]


def compacted(units: np.ndarray) -> np.ndarray:
    """The same map, with size 1 on each dimension along which it doesn't vary."""
    for dim in _varying_dims(units):
        first = units.take([0], dim)
        if (units == first).all():
            units = first
    return units


def _reshaped(units: np.ndarray, old: Shape, new: Shape) -> np.ndarray:
    """The map after a reshape. Dimensions that take no part, as a batch, stay small."""
    varying = _varying_dims(units)
    if not varying:
        return units.reshape((1,) * len(new))
    # Both shapes can be cut where the sizes before the cut have the same product.
    old_products = list(itertools.accumulate(old, operator.mul, initial=1))
    new_products = list(itertools.accumulate(new, operator.mul, initial=1))
    cuts = [dim for dim, product in enumerate(old_products) if product in new_products]
    start = max(dim for dim in cuts if dim <= varying[0])
    stop = min(dim for dim in cuts if dim > varying[-1])
    middle = np.broadcast_to(units.reshape(units.shape[start:stop]), old[start:stop])

    new_start = new_products.index(old_products[start])
    new_stop = new_products.index(old_products[stop])
    shape = [1] * len(new)
    shape[new_start:new_stop] = new[new_start:new_stop]
    return middle.reshape(shape)


def _sliced(units: np.ndarray, node: Node) -> np.ndarray | None:
    """The map after a slice. None if a long loop takes other units in each step."""
    for dim in _varying_dims(units):
        if node.shape[dim] != units.shape[dim] and node.repeats > 1:
            return None
        stride = node.op.strides[dim] if node.op.strides else 1
        indices = node.op.starts[dim] + stride * np.arange(node.shape[dim])
        units = units.take(indices, dim)
    return units


def _mixes_along(node: Node, side: int, dim: int) -> bool:
    """Whether a node sums, pools, pads or indexes this dimension of an input."""
    op = node.op
    if op.consumed and dim in op.consumed[side]:
        return True
    if op.padding:
        return op.padding[dim] != (0, 0)
    if node.kind in REDUCTIONS and op.sizes:
        return op.sizes[dim] > 1
    return node.kind in REDUCTIONS and op.axis == dim


def moved(units: np.ndarray, node: Node, side: int) -> np.ndarray | None:
    """The map of `node`, from that of its input `side`. None if the units get mixed."""
    is_index = side > 0 and node.kind in ("pick", "sum")
    if is_index or node.kind in ("unknown", "top", "insert"):
        return None
    if node.kind == "reshape":
        return _reshaped(units, node.inputs[0].shape, node.shape)
    if node.kind == "slice" and node.op.entries == 1:
        return _sliced(units, node)
    targets = []
    for dim in _varying_dims(units):
        target = node.destinations(side)[dim]
        if target is None or node.shape[target] != units.shape[dim]:
            return None
        if _mixes_along(node, side, dim):
            return None
        targets.append(target)
    return np.flip(placed(units.squeeze(), targets, len(node.shape)), node.op.flipped)


def concatenated(maps: Mapping[Node, np.ndarray], node: Node, axis: int) -> np.ndarray:
    """The map of a concatenation, from those of the pieces that hold units."""
    first, *others = maps.values()
    is_padded = all(piece in maps or piece.value == 0 for piece in node.inputs)
    are_alike = all(np.array_equal(units, first) for units in others)
    if is_padded and are_alike and first.shape[axis] == 1 and first.size > 1:
        return first  # a longer sequence or a larger image, of the same units
    shapes = [with_size(units.shape, axis, 1) for units in maps.values()]
    pieces = []
    for piece in node.inputs:
        shape = with_size(np.broadcast_shapes(*shapes), axis, piece.shape[axis])
        pieces.append(np.broadcast_to(maps.get(piece, NO_UNIT), shape))
    return compacted(np.concatenate(pieces, axis))


def on_kernel(units: np.ndarray, node: Node, side: int) -> np.ndarray | None:
    """The map of a layer's kernel, from that of its data, which is the input `side`.

    None if the same weights read several units, as when they lie along a sequence.
    """
    kernel = node.inputs[1 - side]
    summed = dict(zip(node.op.consumed[side], node.op.consumed[1 - side], strict=True))
    kernel_destinations = node.destinations(1 - side)
    targets = []
    for dim in _varying_dims(units):
        destination = node.destinations(side)[dim]
        if dim in summed:
            targets.append(summed[dim])
        elif destination is not None and destination in kernel_destinations:
            targets.append(kernel_destinations.index(destination))
        else:
            return None
    groups = node.op.window.groups if node.op.window else 1
    if groups == 1 or not targets:
        return placed(units.squeeze(), targets, len(kernel.shape))

    # Each output of a grouped convolution reads only the channels of its group.
    output_dim = kernel_destinations.index(node.destinations(0)[next(iter(summed))])
    by_output = units.reshape(groups, -1).repeat(kernel.shape[output_dim] // groups, 0)
    by_output = by_output.reshape(by_output.shape + (1,) * (len(kernel.shape) - 2))
    return np.moveaxis(by_output, (0, 1), (output_dim, targets[0]))


def _positions(layout: AxisMap, axis: int) -> np.ndarray:
    """For each entry of an array with this layout, its index on a parameter's axis."""
    rank = len(layout.dims)
    positions = np.full((1,) * rank, layout.starts[axis])
    for dim, ranges in enumerate(layout.dims):
        if all(part.axis != axis for part in ranges):
            continue
        offsets = np.zeros(1, int)
        for part in ranges:
            step = part.step if part.axis == axis else 0
            offsets = np.add.outer(offsets, step * np.arange(part.size)).ravel()
        positions = positions + offsets.reshape(with_size((1,) * rank, dim, -1))
    return positions


def of_kernel_outputs(view: View, layout: AxisMap, unit_axes: Shape) -> np.ndarray:
    """The map of a layer's output, which has this layout of its kernel's axes."""
    units = np.zeros((1,) * len(layout.dims), int)
    # Kernels may be concatenated or stacked, and a neighbour's outputs lie outside.
    is_inside = _positions(layout, len(view.shape)) == 0
    for axis in unit_axes:
        positions, size = _positions(layout, axis), view.shape[axis]
        units = units * size + positions
        is_inside = is_inside & (positions >= 0) & (positions < size)
    return compacted(np.where(is_inside, units, NO_UNIT))


def on_parameter(units: np.ndarray, view: View, layout: AxisMap) -> np.ndarray | None:
    """The map of a stored parameter, from that of an array in which it has `layout`.

    None if one of its entries meets several units.
    """
    sizes = (*view.shape, 1)  # a layout has one axis more, for leaves that get stacked
    varying = set(_varying_dims(units))
    shape, indices = [], []
    for axis, size in enumerate(sizes):
        positions = _positions(layout, axis)
        is_whole = axis in view.picked or np.isin(np.arange(size), positions).all()
        if is_whole and varying.isdisjoint(_varying_dims(positions)):
            size, positions = 1, np.zeros((), int)
        elif axis in view.flipped:
            return None
        shape.append(size)
        indices.append(positions)

    units, *indices = np.broadcast_arrays(units, *indices)
    is_inside = np.ones(units.shape, bool)
    for positions, size in zip(indices, shape, strict=True):
        is_inside &= (positions >= 0) & (positions < size)
    index = tuple(positions[is_inside] for positions in indices)
    stored = np.full(shape, OUTSIDE)
    stored[index] = units[is_inside]
    is_consistent = (stored[index] == units[is_inside]).all()
    return stored[..., 0] if is_consistent else None
