"""Standard variates from random bits, with the values that `jax.random` gives."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jinit._random.precision import DType
from jinit._random.threefry import unrolled

SQRT2 = math.sqrt(2)

# Within this many sigmas, erfinv(x) / x is a ratio of these polynomials in 1 - x², so
# it needs neither a logarithm nor a tail branch. They are a minimax fit of the
# relative error, which is 7e-8.
CENTRAL_LIMIT = 2.0
_NUMERATOR = (2.19949077, 93.0078223, 534.237264, 523.393746, 47.9536943)
_DENOMINATOR = (1.0, 57.4014006, 451.587116, 686.905465, 158.054623)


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


def erf_inv(x: jax.Array, *, central: bool = False) -> jax.Array:
    """The inverse error function. `central` promises |result|·√2 ≤ CENTRAL_LIMIT."""
    if not central or x.dtype != np.float32:
        return lax.erf_inv(x)
    t = 1 - x * x
    return lax.div(lax.mul(x, _polynomial(_NUMERATOR, t)), _polynomial(_DENOMINATOR, t))
