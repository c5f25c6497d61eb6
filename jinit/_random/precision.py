"""Drawing in a wide type and rounding once to a narrow one.

Drawing directly in bfloat16 or float8 loses the tails and shifts the mean. So a draw
works in float32, and only its result is rounded.
"""

import contextlib
import functools
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

DType: TypeAlias = np.dtype[Any]


def as_dtype(dtype: Any) -> DType:
    """The dtype that JAX would use: `None` is the default float."""
    with contextlib.suppress(TypeError, ValueError):
        canonical = np.dtype(
            jax.dtypes.canonicalize_dtype(float if dtype is None else dtype)
        )
        if kind_of(canonical):
            return canonical
    raise TypeError(f"dtype={dtype!r} is not a numeric dtype, such as jnp.float32.")


def kind_of(dtype: Any) -> str:
    """A letter: "f" for real floats, "c" for complex, "i" for integers and bools.

    Any other dtype gives "". NumPy's `dtype.kind` won't do: it doesn't know bfloat16.
    """
    if jnp.issubdtype(dtype, jnp.floating):
        return "f"
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return "c"
    is_whole = jnp.issubdtype(dtype, jnp.integer) or dtype == np.bool_
    return "i" if is_whole else ""


def working_dtype(dtype: DType) -> DType:
    """The dtype to compute in: float32 for a narrower float, or else `dtype`."""
    is_narrow = kind_of(dtype) == "f" and dtype.itemsize < 4
    return np.dtype(np.float32) if is_narrow else dtype


def float_info(dtype: DType) -> Any:
    """`jnp.finfo`, which has no type annotations."""
    return jnp.finfo(dtype)  # type: ignore[no-untyped-call]


@jax.custom_jvp
def next_towards(value: jax.Array, target: jax.Array) -> jax.Array:
    """The float next to `value`, on the side of `target`."""
    return lax.nextafter(*jnp.broadcast_arrays(value, target))


@jax.custom_jvp
def clip_rounding(values: jax.Array, low: Any, high: Any) -> jax.Array:
    """Clips values that only rounding has taken past their bounds."""
    return values.clip(low, high)


def _pass_gradient(
    function: Any, primals: tuple[Any, ...], tangents: tuple[Any, ...]
) -> tuple[jax.Array, jax.Array]:
    """The derivative of a function that only corrects its first argument's rounding."""
    result = function(*primals)
    return result, jnp.broadcast_to(tangents[0], result.shape)


# JAX has no derivative for `nextafter`, and that of `clip` halves at a bound.
next_towards.defjvp(functools.partial(_pass_gradient, next_towards))
clip_rounding.defjvp(functools.partial(_pass_gradient, clip_rounding))


def _floor_to(bound: Any, dtype: DType) -> jax.Array:
    """The largest value of `dtype` that is at most `bound`, as a float32.

    Between two powers of 2, a float type's values are evenly spaced, so this rounds
    down to a multiple of that spacing. A cast and back won't do, as XLA may drop it.
    """
    info = float_info(dtype)
    bound = jnp.clip(jnp.asarray(bound, np.float32), float(info.min), float(info.max))
    # Clearing the sign and the mantissa leaves the power of 2 at or below |bound|.
    exponent = lax.bitcast_convert_type(bound, np.uint32) & np.uint32(0x7F800000)
    power_of_two = lax.bitcast_convert_type(exponent, np.float32)
    finest = max(float(info.smallest_subnormal), float(np.finfo(np.float32).tiny))
    spacing = jnp.maximum(power_of_two * float(info.eps), finest)
    return jnp.floor(bound / spacing) * spacing


def round_once(
    values: jax.Array, dtype: DType, low: Any = None, high: Any = None
) -> jax.Array:
    """Rounds to nearest, but never past the bounds or the type's largest value."""
    if working_dtype(dtype) != dtype:
        largest = float(float_info(dtype).max)
        values = jnp.where(jnp.isinf(values), values, values.clip(-largest, largest))
        if low is not None:
            least, most = -_floor_to(-low, dtype), _floor_to(high, dtype)
            # An interval too short to hold a value of the type can only be rounded.
            clipped = clip_rounding(values, least, most)
            values = jnp.where(least <= most, clipped, values)
    return lax.convert_element_type(values, dtype)


def check_range(mean: float, std: float, dtype: DType) -> None:
    """Refuses a distribution that `dtype` would turn into zeros or saturate."""
    info = float_info(dtype)
    # A uniform reaches sqrt(3) stds from its mean, and a normal seldom passes 4.
    if abs(mean) + 3**0.5 * std > float(info.max) * (1 + 1e-6):
        problem = f"overflow {dtype}, whose largest value is {float(info.max):.3g}"
    elif 0 < abs(mean) + 4 * std < float(info.smallest_subnormal) / 2:
        problem = f"round to zero in {dtype}"
    else:
        return
    raise ValueError(
        f"Values with mean {mean:.3g} and std {std:.3g} would {problem}. "
        "Use a wider dtype, or another scale."
    )
