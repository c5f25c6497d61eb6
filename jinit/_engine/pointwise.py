"""Rebuilding an elementwise draw at another shape.

With Threefry, element i of a draw depends on the key and on i alone. So a reshape of
such a draw can be drawn in its final shape, where it shards without traffic, and any
run of its elements can be drawn by one program whatever the leaf's shape.
"""

from collections.abc import Callable

from jinit._core.geometry import Shape
from jinit._engine.ops import (
    ELEMENTWISE,
    Broadcast,
    ChunkBits,
    Primitive,
    QuickErfInv,
    ToScalar,
)
from jinit._engine.values import Value, computed
from jinit._random.keys import is_key_dtype
from jinit._random.sampling import SMALL_SIZE

_DEEPEST = 150
_SCALING = {"add", "clamp", "div", "max", "min", "mul", "neg", "sub"}


class _NotPointwiseError(Exception):
    pass


def _keeps_order(value: Value) -> bool:
    """Whether a value only repeats a scalar, or regroups its operand's elements."""
    assert value.node is not None
    op, inputs = value.node.op, value.node.inputs
    if not isinstance(op, Primitive):
        return isinstance(op, Broadcast) and inputs[0].size in (1, value.size)
    if op.name == "reshape" and op.param("dimensions"):
        return False
    if op.name in ("broadcast_in_dim", "squeeze", "reshape"):
        order = list(op.param("broadcast_dimensions") or ())
        is_regrouped = inputs[0].size == value.size and order == sorted(order)
        return is_regrouped or inputs[0].size == 1
    if op.name == "transpose":
        moved = [axis for axis in op.param("permutation") if inputs[0].shape[axis] != 1]
        return moved == sorted(moved)
    return False


def _rebuild(
    root: Value, shape: Shape, bits: Callable[[Primitive, Value], Value]
) -> Value | None:
    """`root` at `shape`, or as a scalar if all its elements are the same."""
    done: dict[Value, Value] = {}

    def visit(value: Value, depth: int) -> Value:
        if value.shape and value not in done:
            done[value] = build(value, depth + 1)
        return done.get(value, value)

    def build(value: Value, depth: int) -> Value:
        node = value.node
        if node is not None and depth < _DEEPEST:
            if _keeps_order(value):
                return visit(node.inputs[0], depth)
            op, fits = node.op, value.size in (1, root.size)
            is_aligned = all(
                each.size in (1, value.size)
                and len(each.shape) in (0, len(value.shape))
                for each in node.inputs
            )
            if op.name in ELEMENTWISE and fits and is_aligned:
                inputs = [visit(each, depth) for each in node.inputs]
                if not any(each.shape for each in inputs):
                    return computed(op, inputs, (), value.dtype)
                if op.name == "select_n":
                    inputs = [repeated(each, shape) for each in inputs]
                return computed(op, inputs, shape, value.dtype)
            if op.name == "random_bits" and op.is_local and value.size == root.size > 1:
                assert isinstance(op, Primitive)
                return bits(op, value)
        if value.size != 1:
            raise _NotPointwiseError
        if value.data is not None:
            return Value((), value.dtype, data=value.data.reshape(()))
        return computed(ToScalar(), [value], (), value.dtype)

    try:
        return visit(root, 0)
    except _NotPointwiseError:
        return None


def _key_of(bits: Value) -> Value:
    assert bits.node is not None
    return bits.node.inputs[0]


def with_quick_erf_inv(value: Value, steps: int = 16) -> Value:
    """Only where the draw is then just scaled or clipped, so a last bit stays one."""
    if (
        value.node is None
        or value.size <= SMALL_SIZE
        or value.dtype != "float32"
        or not steps
    ):
        return value
    op, inputs = value.node.op, value.node.inputs
    if op.name == "erf_inv":
        return computed(QuickErfInv(), inputs, value.shape, value.dtype)
    if op.name not in _SCALING or sum(bool(each.shape) for each in inputs) != 1:
        return value
    quick = [with_quick_erf_inv(each, steps - 1) for each in inputs]
    if quick == list(inputs):
        return value
    return computed(op, quick, value.shape, value.dtype)


def simplified(value: Value) -> Value:
    """The same array with no reshape, or as one scalar if it is a fill."""

    def bits(op: Primitive, old: Value) -> Value:
        key = _key_of(old)
        if value.shape[: len(key.shape)] != key.shape:
            raise _NotPointwiseError
        op = op.with_param("shape", value.shape[len(key.shape) :])
        return computed(op, [key], value.shape, old.dtype)

    if is_key_dtype(value.dtype):
        return value
    return _rebuild(value, value.shape, bits) or value


def can_index(total: int, chunk: int) -> bool:
    """Whether 32 bits reach the end of the last chunk."""
    return total < 2**32 - chunk


def chunk_of(value: Value, size: int, start: Value) -> Value | None:
    """`size` elements of `value` from the flat index `start`, if it is elementwise."""

    def bits(op: Primitive, old: Value) -> Value:
        key = _key_of(old)
        if key.shape:
            raise _NotPointwiseError
        return computed(
            ChunkBits(op.param("bit_width"), size), [key, start], (size,), old.dtype
        )

    if not can_index(value.size, size) or is_key_dtype(value.dtype):
        return None
    return _rebuild(value, (size,), bits)


def repeated(value: Value, shape: Shape) -> Value:
    """`value` broadcast along leading axes to `shape`."""
    sizes = shape[: len(shape) - len(value.shape)]
    return computed(Broadcast(sizes), [value], shape, value.dtype) if sizes else value
