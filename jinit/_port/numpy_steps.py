"""The common operations in NumPy.

JAX compiles a program for each operation and shape that it runs alone, which takes far
longer than the arithmetic on a small example. Whatever is not here is left to JAX.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from jinit._core.geometry import Shape
from jinit._jax.primitives import FUNCTIONS, Operation

StepFunction: TypeAlias = Callable[[Sequence[Any]], Sequence[Any]]

_PLAIN_DTYPES = ("float32", "float64", "int32", "int64", "bool")
# NumPy rounds halves to the even side, and its "not" is no operation on bits.
_DIFFERENT_IN_NUMPY = ("round", "not")


def in_numpy(operation: Operation, equation: Any) -> StepFunction | None:
    """A function from the equation's operands to its results, if NumPy has one."""
    avals = [var.aval for var in (*equation.invars, *equation.outvars)]
    if not all(str(getattr(aval, "dtype", "")) in _PLAIN_DTYPES for aval in avals):
        return None
    shapes = [tuple(var.aval.shape) for var in equation.outvars]
    if operation.kind == "split":
        return functools.partial(_split, operation, shapes)
    if len(shapes) != 1:
        return None
    move = _move(operation, shapes[0])
    if move is not None:
        return lambda operands: [move(*map(np.asarray, operands))]
    arithmetic = _arithmetic(operation, shapes[0], len(equation.invars))
    if arithmetic is None:
        return None
    *dtypes, result_dtype = [aval.dtype for aval in avals]

    def run(operands: Sequence[Any]) -> list[Any]:
        with np.errstate(all="ignore"):
            result = arithmetic(*map(np.asarray, operands, dtypes))
            return [np.asarray(result, result_dtype)]

    return run


def _is_cast(operation: Operation) -> bool:
    is_plain_move = operation.kind == "move" and not operation.flipped
    return operation.kind == "copy" or (is_plain_move and not operation.destinations)


def _move(operation: Operation, shape: Shape) -> Callable[..., Any] | None:
    """An operation that only rearranges, and so keeps any dtype."""
    if operation.kind == "reshape":
        return lambda values: values.reshape(shape)
    if operation.kind == "move" and operation.flipped:
        return lambda values: np.flip(values, operation.flipped)
    if operation.kind == "move" and operation.destinations:
        return functools.partial(_placed, operation.destinations[0], shape)
    if operation.kind == "slice":
        strides = operation.strides or (1,) * len(shape)
        spans = zip(operation.starts, shape, strides, strict=True)
        index = tuple(slice(at, at + size * step, step) for at, size, step in spans)
        return lambda values: values[index]
    if operation.kind == "concat" and operation.axis is not None:
        return lambda *pieces: np.concatenate(pieces, operation.axis)
    if operation.kind == "stack" and operation.axis is not None:
        return lambda *pieces: np.stack(pieces, operation.axis or 0)
    return None


def _arithmetic(
    operation: Operation, shape: Shape, count: int
) -> Callable[..., Any] | None:
    if _is_cast(operation):
        return np.asarray if count == 1 else None
    if operation.kind == "constant" and operation.axis is not None:
        numbers = np.arange(shape[operation.axis])
        return lambda: _placed((operation.axis,), shape, numbers)
    if operation.kind == "linear":
        by_signs = {(1, 1): np.add, (1, -1): np.subtract, (-1,): np.negative}
        return by_signs.get(tuple(map(int, operation.coefficients)))
    if operation.kind == "select" and count == 3:
        return lambda which, first, second: np.where(which, second, first)
    if operation.kind in ("sum", "max") and operation.consumed and count == 1:
        reduce: Any = np.sum if operation.kind == "sum" else np.max
        return functools.partial(reduce, axis=operation.consumed[0])
    if operation.kind == "dot" and count == 2:
        return functools.partial(_dot, operation, shape)
    is_entrywise = operation.kind in ("elementwise", "product")
    if is_entrywise and not operation.destinations:
        if operation.function in _DIFFERENT_IN_NUMPY:
            return None
        function = FUNCTIONS[operation.function]
        if operation.exponent is None:
            return function
        return lambda values: function(values, operation.exponent)
    return None


def _placed(destinations: Sequence[int | None], shape: Shape, values: Any) -> Any:
    """Each axis at its destination, and repeated along the new ones."""
    kept = [axis for axis in destinations if axis is not None]
    dropped = [axis for axis, place in enumerate(destinations) if place is None]
    values = values.squeeze(tuple(dropped))
    values = values.reshape(values.shape + (1,) * (len(shape) - len(kept)))
    return np.broadcast_to(np.moveaxis(values, range(len(kept)), kept), shape)


def _split(
    operation: Operation, shapes: Sequence[Shape], operands: Sequence[Any]
) -> list[Any]:
    ends = np.cumsum(operation.sizes or [1] * len(shapes))
    pieces = np.split(np.asarray(operands[0]), ends[:-1], operation.axis or 0)
    return [piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=True)]


def _dot(operation: Operation, shape: Shape, *operands: Any) -> Any:
    """A contraction as one batched product of matrices."""
    shared = set(operation.destinations[0]) & set(operation.destinations[1]) - {None}
    matrices = []
    for side, values in enumerate(operands):
        places, summed = operation.destinations[side], operation.consumed[side]
        axis_at = {
            place: axis for axis, place in enumerate(places) if place is not None
        }
        batch = [axis_at[place] for place in sorted(axis_at) if place in shared]
        free = [axis_at[place] for place in sorted(axis_at) if place not in shared]
        groups = (batch, summed, free) if side else (batch, free, summed)
        sizes = [math.prod(values.shape[axis] for axis in group) for group in groups]
        order = [axis for group in groups for axis in group]
        matrices.append(values.transpose(order).reshape(sizes))
    return np.matmul(*matrices).reshape(shape)
