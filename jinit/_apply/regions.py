"""Which entries of a leaf a plan changes.

The answer is a mask that broadcasts to the leaf. An axis along which the mask doesn't
vary has size 1, so that the mask of a large leaf is usually tiny. It is a NumPy array,
unless it depends on a traced mask or factor.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jinit._core.distributions import Keep
from jinit._core.draws import Draw
from jinit._core.geometry import Shape, with_size, without_axes
from jinit._core.scheme import expected_moments
from jinit._jax.tracers import is_traced
from jinit._params.param import spec_of, stack_sizes
from jinit._params.spec import positions
from jinit._rules.actions import Blend
from jinit._rules.masking import Masked
from jinit._rules.planned import PlannedLeaf, PlannedPart, draw_of
from jinit._schemes.combinators import Blocks, Rows


def numpy_for(*arrays: Any) -> Any:
    """`jax.numpy` if any of the arrays is traced, and else NumPy."""
    return jnp if is_traced(*arrays) else np


def _written(mask: Any, index: Any, entries: Any) -> Any:
    """`mask` with these entries at `index`. A NumPy array is changed in place."""
    if is_traced(mask, entries):
        return jnp.asarray(mask).at[index].set(entries)
    mask[index] = entries
    return mask


def _compact(mask: Any) -> Any:
    """The same mask, with size 1 on each axis along which it is known not to vary."""
    if is_traced(mask):
        return mask
    for axis in range(mask.ndim):
        if mask.size and (mask == mask.take([0], axis)).all():
            mask = mask.take([0], axis)
    return mask


def _joined(length: int, axis: int, blocks: Sequence[tuple[Any, Any]]) -> Any:
    """One mask from pairs of a slice of `axis` and its mask. Later ones overwrite."""
    shapes = (with_size(mask.shape, axis, 1) for _, mask in blocks)
    joined = np.zeros(with_size(np.broadcast_shapes(*shapes), axis, length), bool)
    for span, mask in blocks:
        joined = _written(joined, (slice(None),) * axis + (span,), mask)
    return _compact(joined)


def _changed_by(draw: Draw, rank: int) -> Any:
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
    if isinstance(draw, Masked):
        chosen, others = _changed_by(draw.inner, rank), _changed_by(draw.rest, rank)
        return (draw.mask & chosen) | (~draw.mask & others)
    if isinstance(draw, Blend):
        adds_zeros = expected_moments(draw.inner) == (0, 0)
        is_perturbed = False if adds_zeros else draw.perturb != 0
        return np.zeros((1,) * rank, bool) | (draw.shrink != 1) | is_perturbed
    return np.full((1,) * rank, not isinstance(draw, Keep))


def _changed_in_layer(parts: Sequence[PlannedPart], shape: Shape) -> Any:
    """The mask for one layer of this shape, from those of its gates or projections."""
    masks = [_changed_by(draw_of(part), len(shape)) for part in parts]
    are_uniform = not is_traced(*masks) and all(mask.size == 1 for mask in masks)
    if len(parts) == 1 or (are_uniform and len({mask.item() for mask in masks}) == 1):
        return masks[0]
    layer = np.zeros(shape, bool)
    for part, mask in zip(parts, masks, strict=True):
        layer = _written(layer, positions(spec_of(part.param)), mask)
    return _compact(layer)


def changed_entries(planned: PlannedLeaf) -> Any:
    """A mask that is True where the leaf changes."""
    leaf = planned.param
    axes, sizes = leaf.stack_axis, stack_sizes(leaf)
    shape = without_axes(leaf.shape, axes)
    by_layer = itertools.groupby(planned.parts, lambda part: part.param.index)
    layers = [_changed_in_layer(list(parts), shape) for _, parts in by_layer]
    numpy = numpy_for(*layers)
    stacked = numpy.stack(numpy.broadcast_arrays(*layers))
    stacked = stacked.reshape((*sizes, *stacked.shape[1:]))
    changed = numpy.moveaxis(stacked, tuple(range(len(axes))), axes)
    if planned.weight_norm:
        # A magnitude that follows its kernel changes only where the kernel does.
        changed = changed & (planned.weight_norm.redrawn | ~planned.weight_norm.follows)
    return _compact(changed)
