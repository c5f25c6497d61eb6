"""Deriving keys and counters on the host, so that nothing is compiled for them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jinit._engine.ops import Primitive
from jinit._engine.values import Value
from jinit._random.keys import is_key_dtype, to_host
from jinit._random.precision import kind_of
from jinit._random.threefry import fold_in_on_host, is_threefry

_LARGEST = 2**16


def _split(op: Primitive, out: Any, keys: np.ndarray) -> Any:
    counts = np.arange(math.prod(op.param("shape")), dtype=np.uint32)
    return fold_in_on_host(keys[..., None, :], counts).reshape((*out.shape, 2))


def _slice(op: Primitive, out: Any, x: np.ndarray) -> Any:
    steps = op.param("strides") or (1,) * len(out.shape)
    return x[
        tuple(map(slice, op.param("start_indices"), op.param("limit_indices"), steps))
    ]


def _reshape(op: Primitive, out: Any, x: np.ndarray) -> Any:
    if op.name == "reshape" and op.param("dimensions") is not None:
        return None
    return x.reshape((*out.shape, *x.shape[-1:] * is_key_dtype(out.dtype)))


def _broadcast(op: Primitive, out: Any, x: np.ndarray) -> Any:
    kept = op.param("broadcast_dimensions")
    words = x.shape[len(kept) :]
    sizes = dict(zip(kept, x.shape, strict=False))
    aligned = x.reshape(
        (*(sizes.get(axis, 1) for axis in range(len(out.shape))), *words)
    )
    return np.broadcast_to(aligned, (*out.shape, *words))


def _convert(op: Primitive, out: Any, x: np.ndarray) -> Any:
    # NumPy and XLA differ on floats that an integer can't hold.
    is_alike = kind_of(x.dtype) == "i" or kind_of(x.dtype) == kind_of(out.dtype)
    return x.astype(out.dtype) if is_alike else None


_ON_HOST: dict[str, Callable[..., Any]] = {
    "add": lambda op, out, x, y: np.add(x, y),
    "broadcast_in_dim": _broadcast,
    "convert_element_type": _convert,
    "random_unwrap": lambda op, out, keys: keys,
    "random_wrap": lambda op, out, words: words,
    "reshape": _reshape,
    "slice": _slice,
    "squeeze": _reshape,
    "unstack": lambda op, out, x: np.moveaxis(x, op.param("axis"), 0),
}
_THREEFRY: dict[str, Callable[..., Any]] = {
    "random_fold_in": lambda op, out, keys, data: fold_in_on_host(keys, data),
    "random_split": _split,
}


def on_device(value: Value) -> Any:
    if is_key_dtype(value.dtype):
        return jax.random.wrap_key_data(value.data, dtype=value.dtype)
    return value.data


def fold(
    op: Primitive, inputs: Sequence[Value], avals: Sequence[Any]
) -> list[Any] | None:
    """The results of `op`, if they are keys, small integers or scalars from knowns."""
    if not avals or any(
        value.data is None or value.size > _LARGEST for value in inputs
    ):
        return None
    out = avals[0]
    is_key, size = is_key_dtype(out.dtype), math.prod(out.shape)
    if size > (_LARGEST if is_key or kind_of(out.dtype) == "i" else 1):
        return None
    rule = _ON_HOST.get(op.name)
    if op.partitionable and is_threefry(out.dtype):
        rule = _THREEFRY.get(op.name, rule)
    if rule is not None:
        with np.errstate(all="ignore"):
            result = rule(op, out, *(np.asarray(value.data) for value in inputs))
        if result is not None:
            return list(result) if op.primitive.multiple_results else [result]
    if is_key:
        return [to_host(each) for each in op(*map(on_device, inputs))]
    return None
