"""Schemes that ignore the layer: constants, uniforms and normals."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jinit._core.arguments import freeze
from jinit._core.distributions import Constant, Normal, Uniform
from jinit._core.draws import Draw
from jinit._core.errors import Scalar, check_flag, check_interval, check_number
from jinit._core.factory import bare_with, factory_with
from jinit._core.geometry import Geometry
from jinit._core.scheme import OutSharding, Resolver
from jinit._core.truncation import standard_moments, truncated
from jinit._jax.tracers import is_traced
from jinit._random.precision import DType, float_info, kind_of

Fill: TypeAlias = ArrayLike | Sequence["Fill"]

_DEFAULT_SCALE = 0.01


def _as_array(value: Any) -> Any:
    """A list of numbers, which arrives here as a tuple, as an array."""
    if not isinstance(value, tuple):
        return value
    return jnp.asarray(value) if is_traced(*value) else freeze(np.asarray(value))


def _entries_for(weight: Geometry, name: str, value: Any) -> Any:
    """The argument `name`, checked to broadcast to the weight.

    An array that spans all gates or projections of a leaf is cut to the weight's own.
    """
    given_shape = np.shape(value)
    for section in weight.sections:
        axis = section.axis - len(weight.shape)  # arrays broadcast from the last axis
        if len(given_shape) >= -axis and given_shape[axis] == sum(section.lengths):
            value = value.take(section.indices, axis)
    sizes = zip(np.shape(value)[::-1], weight.shape[::-1], strict=False)
    fits = all(size in (1, wanted) for size, wanted in sizes)
    if len(given_shape) > len(weight.shape) or not fits:
        raise ValueError(
            f"{name} has shape {given_shape}, which does not broadcast to "
            f"{weight.shape}. Give a scalar, or an array that matches the trailing "
            "axes."
        )
    return value


def _elementwise(distribution: Callable[..., Draw], **arguments: Any) -> Resolver:
    """Resolves to `distribution(*arguments)`. Each is a number or an array."""

    def resolver(weight: Geometry, dtype: DType) -> Draw:
        values = [_entries_for(weight, *argument) for argument in arguments.items()]
        # Whole numbers become floats, so that they need no program of their own.
        return distribution(*(value * 1.0 for value in values))

    return resolver


def _floats_fit(values: np.ndarray, dtype: DType) -> bool:
    """Whether `dtype` has the range for these values, and their infinities and NaNs."""
    is_finite = np.isfinite(values)
    if np.any(np.abs(values[is_finite]) > float(float_info(dtype).max)):
        return False
    special = values[~is_finite]
    stored = special.astype(dtype).astype(values.dtype)
    return np.array_equal(stored, special, equal_nan=True)


def constant_draw(value: Any, dtype: DType) -> Constant:
    """A constant, unless `dtype` would silently change it."""
    if is_traced(value):
        return Constant(value)
    given, kind = np.asarray(value), kind_of(dtype)
    if given.dtype.kind == "c" and kind != "c":
        raise TypeError(
            f"The value is complex, but dtype={dtype}. Use a complex dtype."
        )
    if kind == "i":
        with np.errstate(invalid="ignore"):
            stored = given.astype(dtype)
        fits = np.array_equal(stored, given)
    else:
        stored = given.astype(complex if kind == "c" else float)
        fits = _floats_fit(stored, dtype)
    if not fits:
        raise ValueError(
            f"{dtype} cannot hold the value {value!r}. Use a wider or a floating-point "
            "dtype, or another value."
        )
    return Constant(stored)


@factory_with(value=_as_array)
def constant(value: Fill, dtype: DTypeLike | None = None) -> Resolver:
    """Fills with `value`, a number or an array that broadcasts.

    A value that the dtype cannot hold, such as 0.5 as an integer, is an error.

    Args:
        value: A number, or an array that broadcasts.
        dtype: The dtype for calls that name none.

    Returns:
        The initializer.

    Examples:
        >>> jinit.constant(0.5)(key, (2,))
        Array([0.5, 0.5], dtype=float32)
    """
    if not is_traced(value) and not kind_of(np.asarray(value).dtype):
        raise TypeError(f"value={value!r} must be a number or an array of numbers.")

    def resolver(weight: Geometry, dtype: DType) -> Draw:
        return constant_draw(_entries_for(weight, "value", value), dtype)

    return resolver


@bare_with(lambda weight, dtype: constant_draw(0, dtype))
def zeros(  # type: ignore[empty-body]
    key: ArrayLike | None,
    shape: Sequence[int],
    dtype: DTypeLike | None = None,
    out_sharding: OutSharding = None,
) -> jax.Array:
    """Fills with zeros. `zeros` and `zeros()` are the same initializer.

    Args:
        key: Not used, and may be None.
        shape: The array's shape.
        dtype: The array's dtype. By default JAX's float.
        out_sharding: Where to place the array.

    Returns:
        An array of zeros.

    Examples:
        >>> jinit.zeros(key, (2,))
        Array([0., 0.], dtype=float32)
    """


@bare_with(lambda weight, dtype: constant_draw(1, dtype))
def ones(  # type: ignore[empty-body]
    key: ArrayLike | None,
    shape: Sequence[int],
    dtype: DTypeLike | None = None,
    out_sharding: OutSharding = None,
) -> jax.Array:
    """Fills with ones. `ones` and `ones()` are the same initializer.

    Args:
        key: Not used, and may be None.
        shape: The array's shape.
        dtype: The array's dtype. By default JAX's float.
        out_sharding: Where to place the array.

    Returns:
        An array of ones.

    Examples:
        >>> jinit.ones(key, (2,))
        Array([1., 1.], dtype=float32)
    """


@factory_with(
    "For an interval, write uniform(low=-1, high=1).",
    scale=_as_array,
    low=_as_array,
    high=_as_array,
)
def uniform(
    scale: Scalar = _DEFAULT_SCALE,
    dtype: DTypeLike | None = None,
    *,
    low: Scalar | None = None,
    high: Scalar | None = None,
) -> Resolver:
    """Uniform on [0, scale), or on [low, high).

    Args:
        scale: The upper bound, where the lower is 0.
        dtype: The dtype for calls that name none.
        low: The lower bound. Give it with `high`, in place of `scale`.
        high: The upper bound.

    Returns:
        The initializer.

    Examples:
        >>> w = jinit.uniform(low=-1, high=1)(key, (1000,))
        >>> bool(-1 <= w.min() < w.max() < 1)
        True
    """
    if low is None and high is None:
        check_number("scale", scale, at_least=0, arrays=True)
        return _elementwise(Uniform, low=0.0, scale=scale)
    has_scale = is_traced(scale) or np.any(scale != _DEFAULT_SCALE)
    if low is None or high is None or has_scale:
        raise ValueError(
            "Give either scale, or low and high together: uniform(low=-1, high=1)."
        )
    check_number("low", low, arrays=True)
    check_number("high", high, arrays=True)
    check_interval(low=low, high=high)
    return _elementwise(Uniform, low=low, high=high)


@factory_with(
    "For a mean and a std, write normal(0.02, mean=0).",
    stddev=_as_array,
    mean=_as_array,
)
def normal(
    stddev: Scalar = _DEFAULT_SCALE,
    dtype: DTypeLike | None = None,
    *,
    mean: Scalar = 0.0,
) -> Resolver:
    """An untruncated normal.

    Args:
        stddev: The standard deviation.
        dtype: The dtype for calls that name none.
        mean: The mean.

    Returns:
        The initializer.

    Examples:
        >>> round(float(jinit.normal(0.02)(key, (512, 512)).std()), 3)
        0.02
    """
    check_number("stddev", stddev, at_least=0, arrays=True)
    check_number("mean", mean, arrays=True)
    return _elementwise(Normal, mean=mean, stddev=stddev)


@factory_with(
    "Write truncated_normal(0.02, mean=0, lower=-2, upper=2).",
    stddev=_as_array,
    mean=_as_array,
    lower=_as_array,
    upper=_as_array,
)
def truncated_normal(
    stddev: Scalar = _DEFAULT_SCALE,
    dtype: DTypeLike | None = None,
    lower: Scalar = -2.0,
    upper: Scalar = 2.0,
    *,
    mean: Scalar = 0.0,
    corrected: bool = False,
) -> Resolver:
    """`mean + stddev * z`, with z a standard normal cut to (lower, upper).

    The bounds count standard deviations, and may be infinite or far in a tail.
    Cutting narrows the result, to 0.88 of `stddev` at ±2. `corrected=True` stretches
    the draw, bounds included, so that its std is `stddev`.

    Args:
        stddev: The standard deviation before the cut.
        dtype: The dtype for calls that name none.
        lower: The lower bound of z.
        upper: The upper bound of z.
        mean: The mean before the cut.
        corrected: Whether `stddev` holds after the cut.

    Returns:
        The initializer.

    Examples:
        >>> w = jinit.truncated_normal(1.0, corrected=True)(key, (512, 512))
        >>> round(float(w.std()), 2)
        1.0
    """
    check_number("stddev", stddev, at_least=0, arrays=True)
    check_number("mean", mean, arrays=True)
    check_number("lower", lower, infinite=True, arrays=True)
    check_number("upper", upper, infinite=True, arrays=True)
    check_interval(lower=lower, upper=upper, strict=True)
    check_flag("corrected", corrected)
    if corrected:
        _, std_after_cut = standard_moments(lower, upper)
        stddev = stddev / std_after_cut
    return _elementwise(truncated, mean=mean, stddev=stddev, lower=lower, upper=upper)
