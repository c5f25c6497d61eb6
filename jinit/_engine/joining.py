"""Joins blocks without traffic between devices.

XLA partitions a concatenation along a sharded axis with collectives. Here each block is
instead drawn across the whole axis, with its indices shifted by its offset, and a
select picks the right block. That is elementwise, so each device keeps to its shard.
"""

import contextlib
import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from jax import lax

from jinit._core.geometry import Shape, with_size
from jinit._engine import ops
from jinit._engine.graph import GraphCopy, Op, Step, Value, computed, upstream
from jinit._engine.pointwise import NotElementwiseError, repeated, simplified
from jinit._jax import primitives
from jinit._jax.primitives import Prim
from jinit._random import threefry


@dataclasses.dataclass(frozen=True)
class _ShiftedBits(Op):
    """The random bits of a `block` that starts at `offsets` in an array of `shape`."""

    width: int
    block: Shape
    shape: Shape
    offsets: Shape

    def __call__(self, *operands: Any) -> list[Any]:
        (keys,) = operands
        shape, offsets = self.shape[keys.ndim :], self.offsets[keys.ndim :]

        def draw(key: jax.Array) -> jax.Array:
            index = threefry.flat_index(shape, self.block, offsets)
            return threefry.bits_at(jax.random.key_data(key), self.width, *index)

        for _ in range(keys.ndim):
            draw = jax.vmap(draw)
        return [draw(keys)]


@dataclasses.dataclass(frozen=True)
class _SelectFrom(Op):
    """The first operand before position `start` of an axis, and then the second."""

    axis: int
    start: int

    def __call__(self, *operands: Any) -> list[Any]:
        position = lax.broadcasted_iota(np.int32, operands[0].shape, self.axis)
        return [lax.select_n(position >= self.start, *operands)]


def without_concatenation(root: Value) -> Value:
    """`root`, with each concatenation of elementwise blocks made a selection."""
    copy = GraphCopy()
    for step in upstream([root]):
        copied = copy.add(step)
        if step.op.name == Prim.CONCATENATE and len(step.inputs) > 1:
            # A block that isn't elementwise, or is too deep to widen, stays as it is.
            with contextlib.suppress(NotElementwiseError, RecursionError):
                copy.swap(step, _as_selection(copied))
    return copy.value(root)


def _as_selection(concatenation: Step) -> Step:
    """The last of a chain of selects, which gives what the concatenation gives."""
    blocks, axis = concatenation.inputs, concatenation.op.param("dimension")
    length = sum(block.shape[axis] for block in blocks)
    shape = with_size(blocks[0].shape, axis, length)
    joined = _widened(blocks[0], axis, 0, shape)
    offset = blocks[0].shape[axis]
    for block in blocks[1:]:
        operands = [joined, _widened(block, axis, offset, shape)]
        select = Step(_SelectFrom(axis, offset), operands)
        joined = Value(shape, block.dtype, select)
        offset += block.shape[axis]
    return select


def _widened(block: Value, axis: int, offset: int, joined_shape: Shape) -> Value:
    """An array of `joined_shape` that holds `block` from `offset` on, along `axis`.

    What it holds elsewhere doesn't matter.
    """
    length = joined_shape[axis]

    @functools.cache
    def widen(value: Value) -> Value:
        """One of the values that `block` is made from, at the whole axis's length."""
        if not value.shape or value.shape[axis] == 1 < block.shape[axis]:
            return value  # it is broadcast along the axis, at any length
        if value.step is None:
            raise NotElementwiseError
        op, inputs = value.step.op, value.step.inputs
        shape = with_size(value.shape, axis, length)
        if ops.draws_by_index(op):
            origin = (0,) * len(shape)
            op = _ShiftedBits(op.param("bit_width"), op.param("shape"), shape, origin)

        # A draw's leading axes may belong to a batch of keys, which can't be widened.
        if isinstance(op, _ShiftedBits) and axis >= len(inputs[0].shape):
            offsets = with_size(op.offsets, axis, op.offsets[axis] + offset)
            op = dataclasses.replace(op, shape=shape, offsets=offsets)
        elif isinstance(op, ops.Broadcast) and axis < len(op.sizes):
            op = ops.Broadcast(with_size(op.sizes, axis, length))
        elif op.name == Prim.BROADCAST_IN_DIM:
            kept_axes = op.param("broadcast_dimensions")
            if axis in kept_axes and inputs[0].shape[kept_axes.index(axis)] != 1:
                raise NotElementwiseError
            op = ops.with_shape(op, shape)
        elif ops.is_plain_slice(op) and inputs[0].shape == shape:
            if op.param("start_indices")[axis] != offset:
                raise NotElementwiseError
            return inputs[0]  # the block goes back to where it was cut from
        elif op.name in primitives.ELEMENTWISE or isinstance(op, _SelectFrom):
            if isinstance(op, _SelectFrom) and op.axis == axis:
                op = _SelectFrom(axis, op.start + offset)
            inputs = list(map(widen, inputs))
        else:
            raise NotElementwiseError
        return computed(op, inputs, shape, value.dtype)

    # A block that only repeats one number comes out of this as a scalar.
    return repeated(widen(simplified(block)), joined_shape)
