"""Drawing in a wide type and rounding once to a narrow one."""

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

DType: TypeAlias = np.dtype[Any]


def as_dtype(dtype: Any) -> DType:
    """The dtype that JAX would use: `None` is the default float."""
    try:
        result = np.dtype(
            jax.dtypes.canonicalize_dtype(float if dtype is None else dtype)
        )
    except (TypeError, ValueError):
        result = None
    if result is None or not kind_of(result):
        raise TypeError(f"dtype={dtype!r} is not a numeric dtype, such as jnp.float32.")
    return result


def kind_of(dtype: Any) -> str:
    """A letter: "f" for real floats, "c" for complex, "i" for integers and bools."""
    if jnp.issubdtype(dtype, jnp.floating):
        return "f"
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return "c"
    is_whole = jnp.issubdtype(dtype, jnp.integer) or dtype == np.bool_
    return "i" if is_whole else ""


def working_dtype(dtype: DType) -> DType:
    is_narrow = kind_of(dtype) == "f" and dtype.itemsize < 4
    return np.dtype(np.float32) if is_narrow else dtype


def float_info(dtype: DType) -> Any:
    return jnp.finfo(dtype)  # type: ignore[no-untyped-call]


def _floor_to(bound: Any, dtype: DType) -> jax.Array:
    """The largest value of `dtype` that is at most `bound`, as a float32.

    By arithmetic, since XLA may drop a cast to a narrow type and back.
    """
    info = float_info(dtype)
    bound = jnp.clip(jnp.asarray(bound, np.float32), float(info.min), float(info.max))
    exponent = lax.bitcast_convert_type(bound, np.uint32) & np.uint32(0x7F800000)
    binade = lax.bitcast_convert_type(exponent, np.float32)
    finest = max(float(info.smallest_subnormal), float(np.finfo(np.float32).tiny))
    step = jnp.maximum(binade * float(info.eps), finest)
    return jnp.floor(bound / step) * step


def round_once(
    values: jax.Array, dtype: DType, low: Any = None, high: Any = None
) -> jax.Array:
    """Rounds to nearest, but never past the bounds or the type's largest value."""
    if working_dtype(dtype) != dtype:
        largest = float(float_info(dtype).max)
        values = jnp.where(jnp.isinf(values), values, values.clip(-largest, largest))
        if low is not None:
            floor, ceiling = -_floor_to(-low, dtype), _floor_to(high, dtype)
            # An interval too short to hold a value of the type can only be rounded.
            values = jnp.where(floor <= ceiling, values.clip(floor, ceiling), values)
    return lax.convert_element_type(values, dtype)


def check_range(mean: float, std: float, dtype: DType) -> None:
    """Refuses a distribution that `dtype` would turn into zeros or saturate."""
    info = float_info(dtype)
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
