"""JAX's common operations in NumPy.

JAX compiles a program for each operation and shape that it runs alone, which takes far
longer than the arithmetic on a small example. Whatever is not here is left to JAX.
Only the search runs these. The final check runs JAX's own, so a fault here can make a
port fail, but can't let a wrong one pass.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jinit._core.geometry import Shape
from jinit._jax.primitives import FUNCTIONS, Operation
from jinit._port.graph import StepFunction

_PLAIN_DTYPES = ("float32", "float64", "int32", "int64", "bool")
# NumPy rounds halves to the even side, its "not" is no operation on bits, and the third
# is listed as a copy although it rounds.
_LEFT_TO_JAX = ("round", "not", "reduce_precision")
_SUMS_BY_SIGNS: dict[tuple[float, ...], Callable[..., Any]] = {
    (1, 1): np.add,
    (1, -1): np.subtract,
    (-1,): np.negative,
}


def in_numpy(operation: Operation, equation: Any) -> StepFunction | None:
    """A function from the equation's operands to its results, if NumPy has one."""
    avals = [var.aval for var in (*equation.invars, *equation.outvars)]
    if not all(str(getattr(aval, "dtype", "")) in _PLAIN_DTYPES for aval in avals):
        return None
    shapes = [tuple(var.aval.shape) for var in equation.outvars]
    if operation.kind == "split":
        return functools.partial(_split, operation, shapes)
    if len(shapes) != 1 or equation.primitive.name in _LEFT_TO_JAX:
        return None
    move = _move(operation, shapes[0])
    if move is not None:
        return lambda operands: [move(*map(np.asarray, operands))]
    arithmetic = _arithmetic(operation, shapes[0], len(equation.invars))
    if arithmetic is None:
        return None
    *dtypes, result_dtype = [aval.dtype for aval in avals]

    @np.errstate(all="ignore")
    def run(operands: Sequence[Any]) -> list[Any]:
        result = arithmetic(*map(np.asarray, operands, dtypes))
        return [np.asarray(result, result_dtype)]

    return run


def is_cast(operation: Operation) -> bool:
    """Whether an operation changes at most the dtype of its operand."""
    moves_entries = operation.flipped or operation.destinations
    return operation.kind in ("copy", "move") and not moves_entries


def _move(operation: Operation, shape: Shape) -> Callable[..., Any] | None:
    """The function for an operation that only rearranges, and so keeps any dtype."""
    match operation.kind:
        case "reshape" if not operation.destinations:  # With them, it transposes first.
            return lambda values: values.reshape(shape)
        case "move" if operation.flipped:
            return lambda values: np.flip(values, operation.flipped)
        case "move" if operation.destinations:
            return functools.partial(_broadcast, operation.destinations[0], shape)
        case "slice":
            strides = operation.strides or (1,) * len(shape)
            spans = zip(operation.starts, shape, strides, strict=True)
            index = tuple(slice(at, at + size * step, step) for at, size, step in spans)
            return lambda values: values[index]
        case "concat" if operation.axis is not None:  # Without an axis, it pads.
            return lambda *pieces: np.concatenate(pieces, operation.axis)
        case "stack":
            return lambda *pieces: np.stack(pieces, operation.axis or 0)
    return None


def _arithmetic(
    operation: Operation, shape: Shape, operand_count: int
) -> Callable[..., Any] | None:
    """The function for an operation that computes. The caller casts its result."""
    match operation.kind:
        case "copy" | "move" if is_cast(operation) and operand_count == 1:
            return np.asarray
        case "constant" if operation.axis is not None:  # iota
            numbers = np.arange(shape[operation.axis])
            return lambda: _broadcast((operation.axis,), shape, numbers)
        case "linear":
            return _SUMS_BY_SIGNS.get(operation.coefficients)
        case "select" if operand_count == 3:
            return lambda which, first, second: np.where(which, second, first)
        case "sum" | "max" if operation.consumed and operand_count == 1:
            return functools.partial(_reduce, operation)
        case "dot" if operand_count == 2:
            return functools.partial(_dot, operation, shape)
        case "elementwise" | "product" if not operation.destinations:
            function = FUNCTIONS[operation.function]
            if operation.exponent is None:
                return function
            return lambda values: function(values, operation.exponent)
    return None


def _reduce(operation: Operation, values: Any) -> Any:
    """A sum, a maximum, or a minimum, which is a "max" with a coefficient of -1."""
    if operation.kind == "sum":
        return values.sum(operation.consumed[0])
    extreme = values.min if operation.coefficients == (-1,) else values.max
    return extreme(operation.consumed[0])


def _broadcast(destinations: Sequence[int | None], shape: Shape, values: Any) -> Any:
    """Moves each axis to its destination in `shape`, and repeats along the others."""
    kept = [axis for axis in destinations if axis is not None]
    dropped = [axis for axis, place in enumerate(destinations) if place is None]
    values = values.squeeze(tuple(dropped))
    values = values.reshape(values.shape + (1,) * (len(shape) - len(kept)))
    return np.broadcast_to(np.moveaxis(values, range(len(kept)), kept), shape)


def _split(
    operation: Operation, shapes: Sequence[Shape], operands: Sequence[Any]
) -> list[Any]:
    """Splits or unstacks the one operand into pieces of these shapes."""
    ends = np.cumsum(operation.sizes or [1] * len(shapes))
    pieces = np.split(np.asarray(operands[0]), ends[:-1], operation.axis or 0)
    return [piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=True)]


def _dot(operation: Operation, shape: Shape, *operands: Any) -> Any:
    """A contraction as one batched product of matrices."""
    shared = set(operation.destinations[0]) & set(operation.destinations[1]) - {None}
    matrices = []
    for side, values in enumerate(operands):
        places, summed = operation.destinations[side], operation.consumed[side]
        kept = sorted(place for place in places if place is not None)
        batch = [places.index(place) for place in kept if place in shared]
        free = [places.index(place) for place in kept if place not in shared]
        groups = (batch, summed, free) if side else (batch, free, summed)
        sizes = [math.prod(map(values.shape.__getitem__, group)) for group in groups]
        order = [*groups[0], *groups[1], *groups[2]]
        matrices.append(values.transpose(order).reshape(sizes))
    return np.matmul(*matrices).reshape(shape)
