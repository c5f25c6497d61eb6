"""Computes keys and counters at once, so that no program has to.

An init derives a key for each layer. Left in the graph, those steps would make every
leaf's program different. So a step whose inputs are all known is folded: NumPy computes
its result, which then reaches the program as an argument.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jinit._core.geometry import Shape
from jinit._engine.graph import Value, to_numpy
from jinit._engine.ops import Primitive
from jinit._jax.primitives import Prim
from jinit._random.keys import from_host, is_key_dtype, to_host
from jinit._random.precision import kind_of
from jinit._random.threefry import fold_in_on_host, is_threefry

_MOST_ELEMENTS = 2**16

# Each rule takes the op, the type of its result, and its operands as NumPy arrays. A
# key is its raw words, on an extra last axis. A rule returns None to decline.


def _word_axis(result: Any, array: np.ndarray) -> Shape:
    """The extra last axis that an array of keys has, or else no axis."""
    return array.shape[-1:] if is_key_dtype(result.dtype) else ()


def _split(op: Primitive, result: Any, keys: np.ndarray) -> Any:
    """`jax.random.split`, whose new key number i is the old one with i folded in."""
    counters = np.arange(math.prod(op.param("shape")), dtype=np.uint32)
    return fold_in_on_host(keys[..., None, :], counters).reshape((*result.shape, 2))


def _slice(op: Primitive, result: Any, array: np.ndarray) -> Any:
    starts, stops = op.param("start_indices"), op.param("limit_indices")
    strides = op.param("strides") or (1,) * len(starts)
    return array[tuple(map(slice, starts, stops, strides))]


def _reshape(op: Primitive, result: Any, array: np.ndarray) -> Any:
    if op.name == Prim.RESHAPE and op.param("dimensions") is not None:
        return None  # it also transposes
    return array.reshape((*result.shape, *_word_axis(result, array)))


def _broadcast(op: Primitive, result: Any, array: np.ndarray) -> Any:
    """`lax.broadcast_in_dim`, which says where in the result each axis goes."""
    sizes = dict(zip(op.param("broadcast_dimensions"), array.shape, strict=False))
    aligned = [sizes.get(axis, 1) for axis in range(len(result.shape))]
    words = _word_axis(result, array)
    return np.broadcast_to(array.reshape((*aligned, *words)), (*result.shape, *words))


def _convert(op: Primitive, result: Any, array: np.ndarray) -> Any:
    """A cast from integers, or within one kind of number. It declines any other."""
    # NumPy and XLA differ on floats that an integer can't hold.
    is_safe = kind_of(array.dtype) in ("i", kind_of(result.dtype))
    return array.astype(result.dtype) if is_safe else None


_RULES: dict[str, Callable[..., Any]] = {
    Prim.ADD: lambda op, result, left, right: np.add(left, right),
    Prim.BROADCAST_IN_DIM: _broadcast,
    Prim.CONVERT_ELEMENT_TYPE: _convert,
    Prim.RANDOM_UNWRAP: lambda op, result, keys: keys,
    Prim.RANDOM_WRAP: lambda op, result, words: words,
    Prim.RESHAPE: _reshape,
    Prim.SLICE: _slice,
    Prim.SQUEEZE: _reshape,
    Prim.UNSTACK: lambda op, result, array: np.moveaxis(array, op.param("axis"), 0),
}
_THREEFRY_RULES: dict[str, Callable[..., Any]] = {
    Prim.RANDOM_FOLD_IN: lambda op, result, keys, data: fold_in_on_host(keys, data),
    Prim.RANDOM_SPLIT: _split,
}


def fold(op: Primitive, inputs: Sequence[Value], result: Any) -> list[Any] | None:
    """The results of `op` on known inputs, or None if it is left to a program.

    Only keys, small arrays of integers, and scalars are folded. `result` has the shape
    and dtype of the op's first result.
    """
    if any(value.data is None or value.size > _MOST_ELEMENTS for value in inputs):
        return None
    is_key = is_key_dtype(result.dtype)
    most_elements = _MOST_ELEMENTS if is_key or kind_of(result.dtype) == "i" else 1
    if math.prod(result.shape) > most_elements:
        return None
    rule = _RULES.get(op.name)
    if op.partitionable and is_threefry(result.dtype):
        rule = _THREEFRY_RULES.get(op.name, rule)
    if rule is not None:
        with np.errstate(all="ignore"):
            folded = rule(op, result, *(to_numpy(value.data) for value in inputs))
        if folded is not None:
            return list(folded) if op.primitive.multiple_results else [folded]
    # JAX derives any other key. A `shard_map` can't run here, away from its mesh.
    if is_key and op.name != Prim.SHARD_MAP:
        operands = [from_host(value.data, value.dtype) for value in inputs]
        return [to_host(array) for array in op(*operands)]
    return None
