"""Checking keys, and deriving one for each parameter.

A parameter's key is the user's key with a hash of the parameter's path folded in. So
its values don't depend on which other parameters there are, or on their order.
"""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jinit._random.threefry import fold_in_on_host, is_threefry


def is_key_dtype(dtype: Any) -> bool:
    """Whether this is the dtype of a typed key, as from `jax.random.key`."""
    return bool(jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key))


def looks_like_key(value: Any) -> bool:
    """Whether this is a typed key, or has the dtype and shape of a raw one."""
    if not isinstance(value, jax.Array | np.ndarray):
        return False
    is_raw = value.dtype == np.uint32 and value.shape[-1:] in ((1,), (2,), (4,))
    return is_raw or is_key_dtype(value.dtype)


def as_key(key: Any) -> jax.Array:
    """One typed key, from a typed or a raw one."""
    if not looks_like_key(key):
        given = repr(key) if isinstance(key, int | None) else type(key).__name__
        raise TypeError(
            f"The first argument must be a PRNG key, but it is {given}. "
            "Write jax.random.key(seed), or rngs.params() for an nnx.Rngs."
        )
    try:
        typed: jax.Array = (
            key if is_key_dtype(key.dtype) else jax.random.wrap_key_data(key)
        )
    except TypeError:
        raise TypeError(
            f"A raw key of shape {key.shape} is not of JAX's default PRNG, and doesn't "
            "say which it is of. Write jax.random.wrap_key_data(key, impl='rbg')."
        ) from None
    if typed.shape:
        raise ValueError(
            f"Expected one key, but got a batch of keys of shape {typed.shape}. "
            "Pick one, or map the call over them with jax.vmap."
        )
    return typed


def params_key(key: Any) -> jax.Array:
    """The key that rules use: of a dict of keys, the one named "params"."""
    if isinstance(key, Mapping):
        if "params" not in key:
            raise ValueError(
                f"Rules draw from the key named 'params', but the dict has {list(key)}."
                " Add that entry, or pass a single key as the first argument."
            )
        key = key["params"]
    return as_key(key)


def to_host(array: jax.Array) -> np.ndarray:
    """An array's value, or a key's raw data, also if replicated over processes."""
    if is_key_dtype(array.dtype):
        array = jax.random.key_data(array)
    return np.asarray(array)


def from_host(data: Any, dtype: Any) -> Any:
    """Undoes `to_host`: raw data becomes a key again, if `dtype` is a key's."""
    return jax.random.wrap_key_data(data, dtype=dtype) if is_key_dtype(dtype) else data


def _digest(path: str) -> np.ndarray:
    """The first two 32-bit words of the path's SHA-256. All drawn values rest on it."""
    first_bytes = hashlib.sha256(path.encode()).digest()[:8]
    return np.frombuffer(first_bytes, ">u4").astype("u4")


def path_key(key: jax.Array, path: str) -> jax.Array:
    """The key of the parameter at `path`."""
    first, second = _digest(path)
    return jax.random.fold_in(jax.random.fold_in(key, first), second)


def path_keys_on_host(key: jax.Array, paths: Sequence[str]) -> list[np.ndarray]:
    """The raw data of `path_key` for many paths. Threefry keys compile nothing."""
    if not paths or not is_threefry(key.dtype):
        return [to_host(path_key(key, path)) for path in paths]
    first, second = np.stack([_digest(path) for path in paths], axis=1)
    return list(fold_in_on_host(fold_in_on_host(to_host(key), first), second))
