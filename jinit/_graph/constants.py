"""Evaluating the arrays that depend on no input and on no parameter."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jinit._graph.nodes import ENTRYWISE, UNMIXING, Node, in_order, upstream
from jinit._jax.jaxprs import bind
from jinit._jax.primitives import compute

_MOST_ENTRIES = 2**22  # of an array that is worth computing
_QUANTILES = 256
_UNIFORM = 1 + (np.arange(10_000) + 0.5) / 10_000


def uniform_value(node: Node) -> float | None:
    """The number that fills a fixed node, where no large array is needed to tell."""
    values = [operand.value for operand in node.inputs]
    is_joined = node.kind == "concat" and len(set(values)) == 1
    if values and None not in values and (node.kind in UNMIXING or is_joined):
        return float(_in_dtype(compute(node.op, values), node))
    array = array_of(node) if node.size == 1 else None
    return None if array is None else float(array.item())


def _steps_to(node: Node) -> list[Node]:
    """All that it takes to compute a node from known numbers, in running order."""
    return in_order(upstream([node], until=lambda step: step.value is not None))


def array_of(node: Node) -> np.ndarray | None:
    """A fixed node's values. None if they are complex, or too many to compute."""
    if not node.is_fixed:
        return None
    arrays: dict[Node, np.ndarray] = {}
    for step in _steps_to(node):
        if step.value is not None:
            array = np.asarray(step.value)
        elif step.array is not None:
            array = np.asarray(step.array)
        elif step.size <= _MOST_ENTRIES:
            array = _evaluate(step, [arrays[operand] for operand in step.inputs])
        else:
            return None
        if array is None or np.iscomplexobj(array):
            return None
        arrays[step] = np.broadcast_to(array, step.shape)
    return arrays[node]


def _in_dtype(values: Any, node: Node) -> Any:
    """All is computed in floats, so a division of integers must be rounded."""
    return values if node.is_float else np.trunc(values)


def _evaluate(node: Node, operands: Sequence[np.ndarray]) -> Any:
    """A node's values, or None. NumPy does the common kinds, as JAX would compile."""
    op = node.op
    if node.kind in ENTRYWISE or node.kind == "move":
        aligned = [
            placed(np.asarray(array, float), node.destinations(side), len(node.shape))
            for side, array in enumerate(operands)
        ]
        return np.flip(_in_dtype(compute(op, aligned), node), op.flipped)
    if node.kind == "reshape":
        return operands[0].reshape(node.shape)
    if node.kind == "concat" and op.axis is not None:
        return np.concatenate(operands, op.axis)
    if node.kind == "slice" and op.entries == 1:
        strides = op.strides or (1,) * len(node.shape)
        spans = zip(op.starts, node.shape, strides, strict=True)
        index = [slice(start, start + size * step, step) for start, size, step in spans]
        return operands[0][tuple(index)]
    if node.equation is None:
        return None
    pairs = zip(operands, node.equation.invars, strict=True)
    typed = [array.astype(var.aval.dtype) for array, var in pairs]
    with jax.ensure_compile_time_eval():
        (result,) = bind(node.equation.primitive, node.equation.params, typed)
    return np.asarray(result)


def placed(
    array: np.ndarray, destinations: Sequence[int | None], rank: int
) -> np.ndarray:
    """An array of this rank, with each dimension at its destination or squeezed."""
    shape = [1] * rank
    for size, destination in zip(array.shape, destinations, strict=True):
        if destination is not None:
            shape[destination] = size
    order = sorted(range(array.ndim), key=lambda dim: destinations[dim] or 0)
    return array.transpose(order).reshape(shape)


def samples_of(node: Node) -> np.ndarray | None:
    """Values that are spread as the entries of a fixed or a random node are."""
    if not node.from_key:
        return array_of(node)
    samples: dict[Node, Any] = {}
    for step in _steps_to(node):
        if step.value is not None:
            samples[step] = step.value
        elif step.kind == "uniform":
            samples[step] = _UNIFORM
        elif step.kind in UNMIXING:
            samples[step] = compute(
                step.op, [samples[source] for source in step.inputs]
            )
        else:
            return None
    # Two draws would need samples that are independent of each other.
    draws = [step for step in samples if step.kind == "uniform"]
    return np.asarray(samples[node]) if len(draws) == 1 else None


def quantiles(array: np.ndarray | None) -> tuple[float, ...]:
    """A few numbers that stand for an array: one if all are equal, none if unknown."""
    if array is None or not array.size:
        return ()
    first = array.flat[0]
    if first == array.flat[-1] and (array == first).all():
        return (float(first),)
    # An odd step doesn't keep to a few columns of a table whose width is a power of 2.
    step = array.size // (64 * _QUANTILES) | 1
    ordered = np.sort(array.flat[::step].astype(float))
    middles = (np.arange(_QUANTILES) + 0.5) * len(ordered) / _QUANTILES
    picked = ordered[middles.astype(int)]
    if picked[0] == picked[-1]:  # the other values are rare, as in a large identity
        picked[0], picked[-1] = array.min(), array.max()
    return tuple(picked.tolist())
