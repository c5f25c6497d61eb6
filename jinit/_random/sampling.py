"""Standard variates from random bits, with the values that `jax.random` gives.

A normal variate is `sqrt(2) * erfinv(u)`, for u uniform on (-1, 1). On a CPU the
logarithm inside JAX's `erf_inv` is slow. So in float32 we compute `erfinv(x) / x` as a
ratio of two polynomials, which agrees with JAX to rounding.
"""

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
# Up to this many entries a quicker `erf_inv` saves nothing, so JAX's own is used.
SMALL_SIZE = 2**17

# For normal variates within ±CENTRAL_LIMIT, the polynomials are in 1 - x². They are a
# minimax fit, with a relative error of 7e-8. Coefficients start at the constant term.
CENTRAL_LIMIT = 2.0
_CENTRAL_NUMERATOR = (2.19949077, 93.0078223, 534.237264, 523.393746, 47.9536943)
_CENTRAL_DENOMINATOR = (1.0, 57.4014006, 451.587116, 686.905465, 158.054623)
# For the whole range, they are in the fourth root of 1 - x², with a relative error of
# 3e-8. On a CPU, two square roots are much faster than a logarithm.
_WHOLE_NUMERATOR = (
    5.23066616, 1279.49805, 44939.2812, 301312.625, 220033.766, 66250.0547, -8253.91406
)  # fmt: skip
_WHOLE_DENOMINATOR = (
    1.0, 305.454865, 13382.209, 125186.977, 238201.281, 155174.438, 173624.859
)  # fmt: skip


def random_bits(key: jax.Array, shape: Sequence[int], width: int = 32) -> jax.Array:
    """`jax.random.bits`, as unsigned integers of `width` bits."""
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
    """Uniform from `low` to `high`. Rounding may give `high` itself."""
    return jnp.maximum(low, unit_uniform(key, shape, dtype) * (high - low) + low)


def almost_one(dtype: DType) -> Any:
    """The largest value of `dtype` below 1."""
    return np.nextafter(dtype.type(1), dtype.type(0))


def standard_normal(key: jax.Array, shape: Sequence[int], dtype: DType) -> jax.Array:
    uniform = uniform_between(key, shape, dtype, -almost_one(dtype), dtype.type(1))
    return SQRT2 * erf_inv(uniform)


def complex_normal(key: jax.Array, shape: Sequence[int], dtype: DType) -> jax.Array:
    """A complex normal of variance 1, half of which is in each part."""
    real_key, imaginary_key = jax.random.split(key)
    part_dtype = np.finfo(dtype).dtype
    real = standard_normal(real_key, shape, part_dtype)
    imaginary = standard_normal(imaginary_key, shape, part_dtype)
    return lax.complex(real / SQRT2, imaginary / SQRT2)


def _polynomial(coefficients: Sequence[float], x: jax.Array) -> Any:
    """A polynomial's value at `x`, by Horner's rule."""
    result: Any = np.float32(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        result = lax.add(lax.mul(result, x), np.float32(coefficient))
    return result


def _one_minus_square(x: jax.Array) -> jax.Array:
    """1 - x², rounded as JAX's `erf_inv` does. It shows in the tails' sixth digit."""
    if erf_inv_rounds_the_square():
        # The minimum keeps the product from fusing with the difference, unrounded.
        return 1 - lax.min(x * x, np.float32(2))
    return lax.mul(1 - x, 1 + x)


def erf_inv(x: jax.Array, *, central: bool = False) -> jax.Array:
    """The inverse error function, for |x| < 1.

    With `central`, the caller promises that `sqrt(2) * |result| <= CENTRAL_LIMIT`.
    """
    ours_is_faster = central or (x.size > SMALL_SIZE and jax.default_backend() == "cpu")
    if x.dtype != np.float32 or not ours_is_faster:
        return lax.erf_inv(x)
    if central:
        variable = 1 - x * x
        numerator = lax.mul(x, _polynomial(_CENTRAL_NUMERATOR, variable))
        return lax.div(numerator, _polynomial(_CENTRAL_DENOMINATOR, variable))
    variable = lax.sqrt(lax.sqrt(_one_minus_square(x)))
    numerator = lax.mul(x, _polynomial(_WHOLE_NUMERATOR, variable))
    return lax.div(numerator, _polynomial(_WHOLE_DENOMINATOR, variable))
