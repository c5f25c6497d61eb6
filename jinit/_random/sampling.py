"""Standard variates from random bits, with the values that `jax.random` gives."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jinit._jax.xla import erf_inv_rounds_the_square
from jinit._random.precision import DType
from jinit._random.threefry import unrolled

SQRT2 = math.sqrt(2)
# Up to so many entries a quicker `erf_inv` saves nothing, so JAX's last bits are kept.
SMALL_SIZE = 2**17

# Within this many sigmas, erfinv(x) / x is a ratio of these polynomials in 1 - x², so
# it needs neither a logarithm nor a tail branch. They are a minimax fit of the
# relative error, which is 7e-8.
CENTRAL_LIMIT = 2.0
_NUMERATOR = (2.19949077, 93.0078223, 534.237264, 523.393746, 47.9536943)
_DENOMINATOR = (1.0, 57.4014006, 451.587116, 686.905465, 158.054623)
# For every float32 within ±1, it is a ratio of these in the fourth root of 1 - x², with
# a relative error of 3e-8. A CPU takes two square roots far sooner than a logarithm.
_WHOLE_NUMERATOR = (
    5.23066616, 1279.49805, 44939.2812, 301312.625, 220033.766, 66250.0547, -8253.91406
)  # fmt: skip
_WHOLE_DENOMINATOR = (
    1.0, 305.454865, 13382.209, 125186.977, 238201.281, 155174.438, 173624.859
)  # fmt: skip


def random_bits(key: jax.Array, shape: Sequence[int], width: int = 32) -> jax.Array:
    return jax.random.bits(unrolled(key, shape), shape, np.dtype(f"uint{width}"))


def unit_uniform(key: jax.Array, shape: Sequence[int], dtype: DType) -> jax.Array:
    """Uniform on [0, 1): random mantissa bits under the exponent of 1, minus 1."""
    info = np.finfo(dtype)
    bits = random_bits(key, shape, info.bits)
    mantissa = lax.shift_right_logical(bits, bits.dtype.type(info.bits - info.nmant))
    one = np.ones((), dtype)
    floats = lax.bitwise_or(mantissa, one.view(bits.dtype))
    return lax.sub(lax.bitcast_convert_type(floats, dtype), one)


def uniform_between(
    key: jax.Array, shape: Sequence[int], dtype: DType, low: Any, high: Any
) -> jax.Array:
    return jnp.maximum(low, unit_uniform(key, shape, dtype) * (high - low) + low)


def almost_one(dtype: DType) -> Any:
    return np.nextafter(dtype.type(1), dtype.type(0))


def standard_normal(key: jax.Array, shape: Sequence[int], dtype: DType) -> jax.Array:
    uniform = uniform_between(key, shape, dtype, -almost_one(dtype), dtype.type(1))
    return SQRT2 * erf_inv(uniform)


def complex_normal(key: jax.Array, shape: Sequence[int], dtype: DType) -> jax.Array:
    real = np.finfo(dtype).dtype
    parts = [standard_normal(each, shape, real) for each in jax.random.split(key)]
    return lax.complex(parts[0] / SQRT2, parts[1] / SQRT2)


def _polynomial(coefficients: Sequence[float], x: jax.Array) -> Any:
    result: Any = np.float32(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        result = lax.add(lax.mul(result, x), np.float32(coefficient))
    return result


def _ratio(
    x: jax.Array, above: Sequence[float], below: Sequence[float], t: Any
) -> jax.Array:
    return lax.div(lax.mul(x, _polynomial(above, t)), _polynomial(below, t))


def _one_minus_square(x: jax.Array) -> jax.Array:
    """As JAX's `erf_inv` rounds it, which shows in the sixth digit of the tails."""
    if erf_inv_rounds_the_square():
        # The minimum keeps the product from fusing with the difference, unrounded.
        return 1 - lax.min(x * x, np.float32(2))
    return lax.mul(1 - x, 1 + x)


def erf_inv(x: jax.Array, *, central: bool = False) -> jax.Array:
    """The inverse error function, for |x| < 1.

    `central` promises |result|·√2 ≤ CENTRAL_LIMIT.
    """
    gains = central or (x.size > SMALL_SIZE and jax.default_backend() == "cpu")
    if x.dtype != np.float32 or not gains:
        return lax.erf_inv(x)
    if central:
        return _ratio(x, _NUMERATOR, _DENOMINATOR, 1 - x * x)
    root = lax.sqrt(lax.sqrt(_one_minus_square(x)))
    return _ratio(x, _WHOLE_NUMERATOR, _WHOLE_DENOMINATOR, root)
