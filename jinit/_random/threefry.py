"""Threefry-2x32 as straight-line code over each element's index.

On a CPU, JAX runs the 20 rounds as a loop over whole arrays. Unrolled, they fuse
with whatever consumes the bits: the same values, in one pass and with no scratch.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jinit._jax.optional import optional
from jinit._jax.prng import threefry_with

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_WORD = 2**32
_HOST_OPS = (np.add, np.bitwise_xor, np.bitwise_or, np.left_shift, np.right_shift)
_DEVICE_OPS = (
    lax.add,
    lax.bitwise_xor,
    lax.bitwise_or,
    lax.shift_left,
    lax.shift_right_logical,
)
u32 = np.uint32


def _encrypt(ops: Sequence[Any], k0: Any, k1: Any, x0: Any, x1: Any) -> tuple[Any, Any]:
    add, xor, either, left, right = ops
    schedule = (k0, k1, xor(xor(k0, k1), u32(0x1BD11BDA)))
    x0, x1 = add(x0, k0), add(x1, k1)
    for block in range(5):
        for turn in _ROTATIONS[block % 2]:
            x0 = add(x0, x1)
            x1 = xor(either(left(x1, u32(turn)), right(x1, u32(32 - turn))), x0)
        x0 = add(x0, schedule[(block + 1) % 3])
        x1 = add(x1, add(schedule[(block + 2) % 3], u32(block + 1)))
    return x0, x1


def fold_in_on_host(key_data: np.ndarray, data: np.ndarray) -> np.ndarray:
    """`jax.random.fold_in` on raw key data, broadcasting, with nothing compiled."""
    k0, k1 = key_data[..., 0], key_data[..., 1]
    return np.stack(_encrypt(_HOST_OPS, k0, k1, u32(0), data.astype(u32)), axis=-1)


def _high_word_of_product(x: Any, factor: int) -> Any:
    """`(x * factor) >> 32` from 16-bit halves, since uint64 is usually disabled."""
    half, mask = u32(16), u32(0xFFFF)
    x0, x1 = x & mask, x >> half
    f0, f1 = u32(factor & 0xFFFF), u32(factor >> 16)
    middle = x1 * f0 + ((x0 * f0) >> half)
    return x1 * f1 + (middle >> half) + ((x0 * f1 + (middle & mask)) >> half)


def flat_index(
    shape: Sequence[int],
    block: Sequence[int] | None = None,
    offsets: Sequence[int] = (),
) -> tuple[jax.Array, jax.Array]:
    """Each element's row-major index, as its high and low 32 bits.

    With `block`, the index is that within such a block, which starts at `offsets`.
    """
    block = shape if block is None else block
    high = low = lax.full(shape, 0, u32)
    is_wide = math.prod(block) > _WORD
    for axis in range(len(shape)):
        stride_high, stride_low = divmod(math.prod(block[axis + 1 :]), _WORD)
        position = lax.broadcasted_iota(u32, shape, axis)
        if offsets and offsets[axis]:
            position = lax.sub(position, u32(offsets[axis]))
        term = lax.mul(position, u32(stride_low))
        low = lax.add(low, term)
        if is_wide:
            high += position * u32(stride_high) + (low < term).astype(u32)
            high += _high_word_of_product(position, stride_low)
    return high, low


def bits_at(key_data: Any, width: int, high: Any, low: Any) -> jax.Array:
    """The random words that a key gives at the flat indices `(high, low)`."""
    first, second = _encrypt(_DEVICE_OPS, key_data[0], key_data[1], high, low)
    dtype = np.dtype(f"uint{width}")
    if width == 64:
        upper = lax.shift_left(first.astype(dtype), np.uint64(32))
        return lax.bitwise_or(upper, second.astype(dtype))
    return lax.convert_element_type(lax.bitwise_xor(first, second), dtype)


@optional("schemes draw more slowly on a CPU")
def _unrolled_prng() -> Any:
    return threefry_with(
        lambda key, width, shape: bits_at(key, width, *flat_index(shape)), "unrolled"
    )


def is_threefry(key_dtype: object) -> bool:
    return str(key_dtype) in ("key<fry>", "key<unrolled>")


def is_partitionable() -> bool:
    return bool(jax.config.jax_threefry_partitionable)


def unrolled(key: jax.Array, shape: Sequence[int]) -> jax.Array:
    """A key with the same bits for `shape`, sooner. It must not reach the user."""
    fits = is_threefry(key.dtype) and max(shape, default=0) < _WORD
    if fits and is_partitionable() and (prng := _unrolled_prng()) is not None:
        return jax.random.wrap_key_data(jax.random.key_data(key), impl=prng)
    return key
