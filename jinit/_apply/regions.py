"""Which entries of a leaf a plan changes.

The answer is a mask that broadcasts to the leaf. An axis along which the mask doesn't
vary has size 1, so that the mask of a large leaf is usually tiny.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jinit._core.distributions import Keep
from jinit._core.draws import Draw
from jinit._core.geometry import Shape, with_size, without_axes
from jinit._params.param import spec_of, stack_sizes
from jinit._params.spec import positions
from jinit._rules.planned import PlannedLeaf, PlannedPart, draw_of
from jinit._schemes.combinators import Blocks, Rows


def _compact(mask: np.ndarray) -> np.ndarray:
    """The same mask, with size 1 on each axis along which it doesn't vary."""
    for axis in range(mask.ndim):
        if mask.size and (mask == mask.take([0], axis)).all():
            mask = mask.take([0], axis)
    return mask


def _joined(
    length: int, axis: int, blocks: Sequence[tuple[Any, np.ndarray]]
) -> np.ndarray:
    """One mask from pairs of a slice of `axis` and its mask. Later ones overwrite."""
    shapes = (with_size(mask.shape, axis, 1) for _, mask in blocks)
    joined = np.zeros(with_size(np.broadcast_shapes(*shapes), axis, length), bool)
    for span, mask in blocks:
        joined[(slice(None),) * axis + (span,)] = mask
    return _compact(joined)


def _changed_by(draw: Draw, rank: int) -> np.ndarray:
    """The mask for one draw. `keep` may stand in some of its blocks or rows."""
    if isinstance(draw, Blocks):
        ends = np.cumsum(draw.sizes)
        blocks = [
            (slice(end - size, end), _changed_by(block, rank))
            for block, size, end in zip(draw.blocks, draw.sizes, ends, strict=True)
        ]
        return _joined(sum(draw.sizes), draw.axis, blocks)
    if isinstance(draw, Rows):
        base = (slice(None), _changed_by(draw.base, rank))
        rows = [
            (slice(index, index + 1), _changed_by(row, rank - 1)[None])
            for index, row in zip(draw.indices, draw.rows, strict=True)
        ]
        return _joined(draw.length, 0, [base, *rows])
    return np.full((1,) * rank, not isinstance(draw, Keep))


def _changed_in_layer(parts: Sequence[PlannedPart], shape: Shape) -> np.ndarray:
    """The mask for one layer of this shape, from those of its gates or projections."""
    masks = [_changed_by(draw_of(part), len(shape)) for part in parts]
    are_alike = all(mask.size == 1 and mask == masks[0].all() for mask in masks)
    if len(parts) == 1 or are_alike:
        return masks[0]
    layer = np.zeros(shape, bool)
    for part, mask in zip(parts, masks, strict=True):
        layer[positions(spec_of(part.param))] = mask
    return _compact(layer)


def changed_entries(planned: PlannedLeaf) -> np.ndarray:
    """A mask that is True where the leaf changes."""
    leaf = planned.param
    axes, sizes = leaf.stack_axis, stack_sizes(leaf)
    shape = without_axes(leaf.shape, axes)
    by_layer = itertools.groupby(planned.parts, lambda part: part.param.index)
    layers = [_changed_in_layer(list(parts), shape) for _, parts in by_layer]
    stacked = np.stack(np.broadcast_arrays(*layers))
    stacked = stacked.reshape((*sizes, *stacked.shape[1:]))
    changed = np.moveaxis(stacked, range(len(axes)), axes)
    if planned.weight_norm:
        # A magnitude that follows its kernel changes only where the kernel does.
        changed = changed & (planned.weight_norm.redrawn | ~planned.weight_norm.follows)
    return _compact(changed)
