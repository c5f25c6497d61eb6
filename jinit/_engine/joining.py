"""Joining blocks without traffic between devices.

XLA partitions a concatenation along a sharded axis with collectives. Here each block
is instead drawn across the whole axis, at indices shifted by its offset, and a select
picks the right one. That is elementwise, so every device keeps to its own shard.
"""

import contextlib
import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from jax import lax

from jinit._core.geometry import Shape, with_size
from jinit._engine.ops import ELEMENTWISE, Broadcast, Primitive
from jinit._engine.pointwise import repeated, simplified
from jinit._engine.values import Node, Value, computed
from jinit._random import threefry


class _NotElementwiseError(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class _ShiftedBits:
    """The random bits of a `block` that starts at `offsets` in an array of `shape`."""

    width: int
    block: Shape
    shape: Shape
    offsets: Shape
    name = "shifted_bits"
    is_local = True

    def __call__(self, *operands: Any) -> list[Any]:
        (keys,) = operands
        batch = keys.ndim

        def draw(key: jax.Array) -> jax.Array:
            index = threefry.flat_index(
                self.shape[batch:], self.block, self.offsets[batch:]
            )
            return threefry.bits_at(jax.random.key_data(key), self.width, *index)

        return [functools.reduce(lambda f, _: jax.vmap(f), range(batch), draw)(keys)]


@dataclasses.dataclass(frozen=True)
class _SelectFrom:
    """The second operand from position `start` of an axis on, and the first before."""

    axis: int
    start: int
    name = "select_from"
    is_local = True

    def __call__(self, *operands: Any) -> list[Any]:
        position = lax.broadcasted_iota(np.int32, operands[0].shape, self.axis)
        return [lax.select_n(position >= self.start, *operands)]


def _widened(block: Value, axis: int, offset: int, length: int) -> Value:
    """An array with `length` along `axis` that holds `block` from `offset` on."""
    size = block.shape[axis]

    @functools.cache
    def widen(value: Value) -> Value:
        if not value.shape or value.shape[axis] == 1 < size:
            return value
        if value.node is None:
            raise _NotElementwiseError
        op, inputs = value.node.op, value.node.inputs
        shape = with_size(value.shape, axis, length)
        if isinstance(op, Primitive) and op.name == "random_bits" and op.is_local:
            op = _ShiftedBits(
                op.param("bit_width"), op.param("shape"), value.shape, (0,) * len(shape)
            )
        if isinstance(op, _ShiftedBits) and axis >= len(inputs[0].shape):
            offsets = with_size(op.offsets, axis, op.offsets[axis] + offset)
            op = dataclasses.replace(op, shape=shape, offsets=offsets)
        elif isinstance(op, Broadcast) and axis < len(op.sizes):
            op = Broadcast(with_size(op.sizes, axis, length))
        elif isinstance(op, Primitive) and op.name == "broadcast_in_dim":
            carried = dict(
                zip(op.param("broadcast_dimensions"), inputs[0].shape, strict=True)
            )
            if carried.get(axis, 1) != 1:
                raise _NotElementwiseError
            op = op.with_param("shape", shape)
        elif (
            isinstance(op, Primitive)
            and op.name == "slice"
            and inputs[0].shape == shape
        ):
            is_strided = set(op.param("strides") or [1]) != {1}
            if is_strided or op.param("start_indices")[axis] != offset:
                raise _NotElementwiseError
            return inputs[0]
        elif op.name in ELEMENTWISE or isinstance(op, _SelectFrom):
            if isinstance(op, _SelectFrom) and op.axis == axis:
                op = _SelectFrom(axis, op.start + offset)
            inputs = [widen(each) for each in inputs]
        else:
            raise _NotElementwiseError
        return computed(op, inputs, shape, value.dtype)

    return widen(block)


def _as_selection(joined: Value, blocks: list[Value], axis: int) -> Value:
    result, offset = None, 0
    for block in blocks:
        simple = simplified(block)
        if simple.shape:
            wide = _widened(simple, axis, offset, joined.shape[axis])
        else:
            wide = repeated(simple, joined.shape)
        if result is not None:
            wide = computed(
                _SelectFrom(axis, offset), [result, wide], joined.shape, joined.dtype
            )
        result, offset = wide, offset + block.shape[axis]
    assert result is not None
    return result


def without_concatenation(root: Value) -> Value:
    """`root`, with each concatenation of elementwise blocks made a selection."""
    nodes: dict[Node, Node] = {}

    @functools.cache
    def rewrite(value: Value) -> Value:
        if value.node is None:
            return value
        if value.node not in nodes:
            nodes[value.node] = Node(
                value.node.op, [rewrite(each) for each in value.node.inputs]
            )
        node = nodes[value.node]
        if isinstance(node.op, Primitive) and node.op.name == "concatenate":
            with contextlib.suppress(_NotElementwiseError):
                return _as_selection(
                    value, list(node.inputs), node.op.param("dimension")
                )
        return dataclasses.replace(value, node=node)

    return rewrite(root)
