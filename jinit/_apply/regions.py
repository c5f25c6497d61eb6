"""Which entries of a leaf a plan changes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jinit._core.distributions import Keep
from jinit._core.draws import Draw
from jinit._core.geometry import Shape, with_size, without_axes
from jinit._params.param import spec_of, stack_axes_of, stack_sizes
from jinit._params.spec import positions
from jinit._rules.planned import PlannedLeaf, PlannedPart, draw_of
from jinit._schemes.combinators import Blocks, Rows


def _joined(length: int, axis: int, blocks: Sequence[tuple[Any, np.ndarray]]) -> Any:
    """One mask from blocks at given positions on an axis. Later ones overwrite."""
    shapes = (with_size(mask.shape, axis, 1) for _, mask in blocks)
    joined = np.zeros(with_size(np.broadcast_shapes(*shapes), axis, length), bool)
    for where, mask in blocks:
        joined[(slice(None),) * axis + (where,)] = mask
    return joined


def _compact(mask: np.ndarray) -> np.ndarray:
    for axis in range(mask.ndim):
        if mask.size and (mask == (first := mask.take([0], axis))).all():
            mask = first
    return mask


def _in_draw(draw: Draw, rank: int) -> np.ndarray:
    if isinstance(draw, Blocks):
        ends = np.cumsum(draw.sizes)
        blocks = [
            (slice(end - size, end), _in_draw(block, rank))
            for block, size, end in zip(draw.blocks, draw.sizes, ends, strict=True)
        ]
        return _compact(_joined(sum(draw.sizes), draw.axis, blocks))
    if isinstance(draw, Rows):
        rows = [
            (slice(index, index + 1), _in_draw(row, rank - 1)[None])
            for index, row in zip(draw.indices, draw.rows, strict=True)
        ]
        base = (slice(None), _in_draw(draw.base, rank))
        return _compact(_joined(draw.length, 0, [base, *rows]))
    return np.full((1,) * rank, not isinstance(draw, Keep))


def _in_layer(parts: Sequence[PlannedPart], shape: Shape) -> np.ndarray:
    masks = [_in_draw(draw_of(part), len(shape)) for part in parts]
    if len(parts) == 1 or all(m.size == 1 and m == masks[0].all() for m in masks):
        return masks[0]
    layer = np.zeros(shape, bool)
    for part, mask in zip(parts, masks, strict=True):
        where = positions(spec_of(part.param))
        # A stock layer's fused projections may share one draw of the whole layer.
        is_of_layer = np.greater(mask.shape, part.param.shape).any()
        layer[where] = np.broadcast_to(mask, shape)[where] if is_of_layer else mask
    return _compact(layer)


def changed_entries(planned: PlannedLeaf) -> np.ndarray:
    """True where the leaf changes. An axis along which that is alike has size 1."""
    leaf, parts = planned.param, planned.parts
    axes, sizes = stack_axes_of(leaf), stack_sizes(leaf)
    shape = without_axes(leaf.shape, axes)
    count = sum(part.param.index in (None, 0) for part in parts)
    layers = [
        _in_layer(parts[start : start + count], shape)
        for start in range(0, len(parts), count)
    ]
    stacked = np.stack(np.broadcast_arrays(*layers))
    stacked = stacked.reshape((*sizes, *stacked.shape[1:]))
    changed = np.moveaxis(stacked, range(len(axes)), axes)
    if following := planned.following:
        changed = changed & (following.redrawn | ~following.taken)
    return _compact(changed)
