"""Threefry-2x32, JAX's default random generator, as straight-line code.

Threefry is a block cipher (Salmon et al., 2011). The random bits of an array's element
are its flat index, encrypted with the key. So any part of an array can be drawn alone.

On a CPU, JAX runs the cipher's 20 rounds as a loop over whole arrays. Unrolled, they
fuse with whatever consumes the bits: the same values, in one pass and with no scratch.
"""

import math
import types
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jinit._jax.optional import optional, threefry_with

u32 = np.uint32
_WORD = 2**32
# The cipher's constants: the rotations of alternate groups of four rounds, and the
# word from which it makes a third key word.
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_KEY_PARITY = u32(0x1BD11BDA)
# NumPy's operations under the names that `lax` has for them.
_NUMPY_OPS = types.SimpleNamespace(
    add=np.add,
    bitwise_xor=np.bitwise_xor,
    bitwise_or=np.bitwise_or,
    shift_left=np.left_shift,
    shift_right_logical=np.right_shift,
)


def _encrypt(ops: Any, key0: Any, key1: Any, word0: Any, word1: Any) -> tuple[Any, Any]:
    """Encrypts two 32-bit words with a two-word key. `ops` is `lax` or `_NUMPY_OPS`."""
    keys = (key0, key1, ops.bitwise_xor(ops.bitwise_xor(key0, key1), _KEY_PARITY))
    word0 = ops.add(word0, key0)
    word1 = ops.add(word1, key1)
    for group in range(5):
        # A round adds, rotates and xors. After four of them, the key is added again.
        for distance in _ROTATIONS[group % 2]:
            word0 = ops.add(word0, word1)
            rotated = ops.bitwise_or(
                ops.shift_left(word1, u32(distance)),
                ops.shift_right_logical(word1, u32(32 - distance)),
            )
            word1 = ops.bitwise_xor(rotated, word0)
        word0 = ops.add(word0, keys[(group + 1) % 3])
        word1 = ops.add(word1, ops.add(keys[(group + 2) % 3], u32(group + 1)))
    return word0, word1


def fold_in_on_host(key_data: np.ndarray, data: np.ndarray) -> np.ndarray:
    """`jax.random.fold_in` on raw key data, broadcasting, with nothing compiled."""
    key0, key1 = key_data[..., 0], key_data[..., 1]
    return np.stack(_encrypt(_NUMPY_OPS, key0, key1, u32(0), data.astype(u32)), axis=-1)


def fold_in_unrolled(key: Any, data: Any) -> jax.Array:
    """`jax.random.fold_in`, broadcasting. It compiles far sooner than JAX's."""
    words = jax.random.key_data(key)
    data = lax.convert_element_type(data, u32)
    key0, key1, data = jnp.broadcast_arrays(words[..., 0], words[..., 1], data)
    folded = jnp.stack(_encrypt(lax, key0, key1, u32(0), data), axis=-1)
    # The barrier keeps XLA from repeating these steps inside all that reads the key.
    keys: jax.Array = jax.random.wrap_key_data(
        lax.optimization_barrier(folded), dtype=key.dtype
    )
    return keys


def _high_word_of_product(word: Any, factor: int) -> Any:
    """`(word * factor) >> 32`, by long multiplication, as uint64 is usually off."""
    half, mask = u32(16), u32(0xFFFF)
    word_low, word_high = word & mask, word >> half
    factor_low, factor_high = u32(factor & 0xFFFF), u32(factor >> 16)
    first_cross = word_high * factor_low + ((word_low * factor_low) >> half)
    second_cross = word_low * factor_high + (first_cross & mask)
    return word_high * factor_high + (first_cross >> half) + (second_cross >> half)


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
    needs_high_word = math.prod(block) > _WORD
    for axis in range(len(shape)):
        stride_high, stride_low = divmod(math.prod(block[axis + 1 :]), _WORD)
        position = lax.broadcasted_iota(u32, shape, axis)
        if offsets and offsets[axis]:
            position = lax.sub(position, u32(offsets[axis]))
        term = lax.mul(position, u32(stride_low))
        low = lax.add(low, term)
        if needs_high_word:
            carry = (low < term).astype(u32)  # 1 where the low word wrapped around
            high += position * u32(stride_high) + carry
            high += _high_word_of_product(position, stride_low)
    return high, low


def bits_at(key_data: Any, width: int, high: Any, low: Any) -> jax.Array:
    """The random words that a key gives at the flat indices `(high, low)`."""
    first, second = _encrypt(lax, key_data[0], key_data[1], high, low)
    dtype = np.dtype(f"uint{width}")
    if width == 64:
        upper = lax.shift_left(first.astype(dtype), np.uint64(32))
        return lax.bitwise_or(upper, second.astype(dtype))
    return lax.convert_element_type(lax.bitwise_xor(first, second), dtype)


@optional("schemes draw more slowly on a CPU")
def _unrolled_prng() -> Any:
    """JAX's Threefry generator, with its bits computed by `bits_at`."""
    return threefry_with(
        lambda key, width, shape: bits_at(key, width, *flat_index(shape)), "unrolled"
    )


def is_threefry(key_dtype: object) -> bool:
    """Whether keys of this dtype are Threefry's, JAX's own or unrolled."""
    return str(key_dtype) in ("key<fry>", "key<unrolled>")


def is_partitionable() -> bool:
    """Whether JAX derives an element's bits from its flat index, as we do."""
    return bool(jax.config.jax_threefry_partitionable)


def unrolled(key: jax.Array, shape: Sequence[int]) -> jax.Array:
    """A key that gives the same bits for `shape` faster, or else `key` itself.

    It has a dtype of its own, so it must not reach the user.
    """
    fits = is_threefry(key.dtype) and max(shape, default=0) < _WORD
    if not fits or not is_partitionable() or _unrolled_prng() is None:
        return key
    return jax.random.wrap_key_data(jax.random.key_data(key), impl=_unrolled_prng())
