"""Standard variates from random bits, with the values that `jax.random` gives."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jinit._core.geometry import Shape
from jinit._core.precision import DType
from jinit._core.threefry import unrolled

SQRT2 = math.sqrt(2)

# Giles, "Approximating the erfinv function": erfinv(x) / x as a polynomial in
# w - 2.5, where w = -log(1 - x²) is below 5. That covers a normal out to 2.9 sigma.
CENTRAL_LIMIT = 2.9
_CENTRAL = (
    1.50140941,
    0.246640727,
    -0.00417768164,
    -0.00125372503,
    0.00021858087,
    -4.39150654e-06,
    -3.5233877e-06,
    3.43273939e-07,
    2.81022636e-08,
)


def random_bits(key: jax.Array, shape: Shape, width: int = 32) -> jax.Array:
    return jax.random.bits(unrolled(key, shape), shape, np.dtype(f"uint{width}"))


def unit_uniform(key: jax.Array, shape: Shape, dtype: DType) -> jax.Array:
    """Uniform on [0, 1): random mantissa bits under the exponent of 1, minus 1."""
    info = np.finfo(dtype)
    bits = random_bits(key, shape, info.bits)
    mantissa = lax.shift_right_logical(bits, bits.dtype.type(info.bits - info.nmant))
    one = np.ones((), dtype)
    floats = lax.bitwise_or(mantissa, one.view(bits.dtype))
    return lax.sub(lax.bitcast_convert_type(floats, dtype), one)


def uniform_between(
    key: jax.Array, shape: Shape, dtype: DType, low: Any, high: Any
) -> jax.Array:
    return jnp.maximum(low, unit_uniform(key, shape, dtype) * (high - low) + low)


def almost_one(dtype: DType) -> Any:
    return np.nextafter(dtype.type(1), dtype.type(0))


def standard_normal(key: jax.Array, shape: Shape, dtype: DType) -> jax.Array:
    uniform = uniform_between(key, shape, dtype, -almost_one(dtype), dtype.type(1))
    return SQRT2 * erf_inv(uniform)


def complex_normal(key: jax.Array, shape: Shape, dtype: DType) -> jax.Array:
    real = np.finfo(dtype).dtype
    parts = [standard_normal(each, shape, real) for each in jax.random.split(key)]
    return lax.complex(parts[0] / SQRT2, parts[1] / SQRT2)


def _polynomial(coefficients: Sequence[float], x: jax.Array) -> Any:
    result: Any = np.float32(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        result = lax.add(lax.mul(result, x), np.float32(coefficient))
    return result


def erf_inv(x: jax.Array, *, central: bool = False) -> jax.Array:
    """The inverse error function. `central` promises |result|·√2 < CENTRAL_LIMIT."""
    if not central or x.dtype != np.float32:
        return lax.erf_inv(x)
    return lax.mul(x, _polynomial(_CENTRAL, -2.5 - lax.log(1 - x * x)))
