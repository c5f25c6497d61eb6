"""Rebuilds an elementwise draw at another shape.

With Threefry, element i of a draw depends on the key and on i alone. If only
elementwise steps follow, the shape of the draw doesn't matter, which has two uses:

- A draw that is reshaped can be drawn in its final shape, where it shards freely.
- A leaf can be drawn in chunks of a fixed size, so one program serves every shape.
"""

from collections.abc import Callable

import numpy as np

from jinit._core.geometry import Shape
from jinit._engine import ops
from jinit._engine.graph import Op, Step, Value, computed
from jinit._jax import primitives
from jinit._jax.primitives import Prim
from jinit._random.keys import is_key_dtype
from jinit._random.sampling import SMALL_SIZE

_MAX_DEPTH = 150  # keeps the rebuilding within Python's limit on recursion


class NotElementwiseError(Exception):
    """A value can't be rebuilt at another shape."""


def repeated(value: Value, shape: Shape) -> Value:
    """`value` broadcast along leading axes to `shape`."""
    sizes = shape[: len(shape) - len(value.shape)]
    if not sizes:
        return value
    return computed(ops.Broadcast(sizes), [value], shape, value.dtype)


def simplified(value: Value) -> Value:
    """The same array drawn without reshapes, or one scalar if it only repeats that.

    A value that is not elementwise is returned as it is.
    """

    def draw_in_final_shape(op: Op, key: Value, dtype: object) -> Value:
        batch_rank = len(key.shape)  # under `vmap`, there is a key for each draw
        if value.shape[:batch_rank] != key.shape:
            raise NotElementwiseError
        op = ops.with_shape(op, value.shape[batch_rank:])
        return computed(op, [key], value.shape, dtype)

    return _rebuild(value, value.shape, draw_in_final_shape) or value


def chunk_of(value: Value, shape: Shape, start: Value) -> Value | None:
    """`shape[0]` elements of `value` from the flat index `start`, if it is elementwise.

    If `shape` has a second axis, they are repeated along it.
    """

    def draw_chunk(op: Op, key: Value, dtype: object) -> Value:
        if key.shape:
            raise NotElementwiseError
        op = ops.FunctionOp(ops.chunk_bits, (op.param("bit_width"), shape))
        return computed(op, [key, start], shape, dtype)

    return _rebuild(value, shape, draw_chunk)


def chunk_in_halves(value: Value, size: int, start: Value) -> Value | None:
    """A chunk of a float32 draw, with each number given as its two 16-bit halves.

    A draw is one long chain of dependent steps, so a CPU mostly waits. LLVM handles as
    many elements at once as a register holds of the type that a loop stores. With 16
    bits that makes two chains, which run side by side. The bytes are the same.
    """
    columns = chunk_of(value, (size, 2), start)
    if columns is None or not columns.shape:
        return columns
    return computed(ops.FunctionOp(ops.halves), [columns], (size, 2), np.uint16)


def _rebuild(
    root: Value, shape: Shape, redraw: Callable[[Op, Value, object], Value]
) -> Value | None:
    """`root` at `shape`, as a scalar if its elements are all equal, or else None.

    `redraw(op, key, dtype)` gives the random bits at the new shape.
    """
    rebuilt: dict[Value, Value] = {}

    def visit(value: Value, depth: int) -> Value:
        """`build`, once for each value. A scalar stays as it is."""
        if value.shape and value not in rebuilt:
            rebuilt[value] = build(value, depth + 1)
        return rebuilt.get(value, value)

    def build(value: Value, depth: int) -> Value:
        """One value at `shape` or as a scalar, from its rebuilt inputs. May raise."""
        step = value.step
        if step is not None and depth < _MAX_DEPTH:
            if _keeps_order(step, value):
                return visit(step.inputs[0], depth)
            if _is_elementwise(step, value) and value.size in (1, root.size):
                inputs = [visit(operand, depth) for operand in step.inputs]
                if not any(operand.shape for operand in inputs):
                    return computed(step.op, inputs, (), value.dtype)
                if step.op.name == Prim.SELECT_N:  # it doesn't broadcast scalars
                    inputs = [repeated(operand, shape) for operand in inputs]
                return computed(step.op, inputs, shape, value.dtype)
            if ops.draws_by_index(step.op) and value.size == root.size > 1:
                return redraw(step.op, step.inputs[0], value.dtype)
        # Whatever else computed it, a single element can serve as a scalar.
        if value.size != 1:
            raise NotElementwiseError
        if value.data is not None:
            return Value((), value.dtype, data=value.data.reshape(()))
        return computed(ops.FunctionOp(ops.to_scalar), [value], (), value.dtype)

    if is_key_dtype(root.dtype):
        return None
    try:
        return visit(root, 0)
    except NotElementwiseError:
        return None


def _is_elementwise(step: Step, result: Value) -> bool:
    """Whether a step is elementwise, and broadcasts nothing but single elements."""
    return step.op.name in primitives.ELEMENTWISE and all(
        operand.size in (1, result.size)
        and len(operand.shape) in (0, len(result.shape))
        for operand in step.inputs
    )


def _keeps_order(step: Step, result: Value) -> bool:
    """Whether a step only repeats one element, or regroups elements in their order."""
    op = step.op
    if op.name == Prim.TRANSPOSE:
        shape = step.inputs[0].shape
        axes = [axis for axis in op.param("permutation") if shape[axis] != 1]
        return axes == sorted(axes)
    if op.name == Prim.RESHAPE:
        return not op.param("dimensions")  # with these, it also transposes
    if op.name == Prim.BROADCAST_IN_DIM or isinstance(op, ops.Broadcast):
        axes = list(op.param("broadcast_dimensions") or ())
        size = step.inputs[0].size
        return size == 1 or (size == result.size and axes == sorted(axes))
    return op.name == Prim.SQUEEZE


def with_quick_erf_inv(value: Value, max_steps: int = 16) -> Value:
    """Swaps in the quicker `erf_inv`, if `value` is a large normal draw in float32.

    The two may differ in the last bit. So the swap is made only if the draw is then
    just shifted, scaled or clipped, which doesn't magnify the difference.
    """
    is_large = value.size > SMALL_SIZE and value.dtype == "float32"
    if value.step is None or not is_large or max_steps == 0:
        return value
    op, inputs = value.step.op, value.step.inputs
    if op.name == Prim.ERF_INV:
        quick = ops.FunctionOp(ops.quick_erf_inv, name=op.name)
        return computed(quick, inputs, value.shape, value.dtype)
    arrays = [operand for operand in inputs if operand.shape]
    if op.name not in primitives.SCALING or len(arrays) != 1:
        return value
    new_inputs = [with_quick_erf_inv(operand, max_steps - 1) for operand in inputs]
    if new_inputs == list(inputs):
        return value
    return computed(op, new_inputs, value.shape, value.dtype)
