"""The variants of Burn's `Initializer`."""

from jinit._core.axes import Axes, Layout
from jinit._core.errors import Scalar, check_flag, check_number
from jinit._core.factory import factory
from jinit._core.scheme import Resolver, Scheme
from jinit._schemes import basic
from jinit._schemes.scaling import Mode, by_gain


@factory
def constant(value: Scalar) -> Scheme:
    """Fills with `value`.

    Args:
        value: A number.

    Returns:
        The initializer.

    Examples:
        >>> init = jinit.compat.burn.constant(0.5)
        >>> init(key, (2,))
        Array([0.5, 0.5], dtype=float32)
    """
    check_number("value", value, infinite=True)
    return basic.constant(value)


@factory
def ones() -> Scheme:
    """Fills with ones.

    Returns:
        The initializer.

    Examples:
        >>> init = jinit.compat.burn.ones()
        >>> init(key, (2,))
        Array([1., 1.], dtype=float32)
    """
    return basic.ones


@factory
def zeros() -> Scheme:
    """Fills with zeros.

    Returns:
        The initializer.

    Examples:
        >>> init = jinit.compat.burn.zeros()
        >>> init(key, (2,))
        Array([0., 0.], dtype=float32)
    """
    return basic.zeros


@factory
def uniform(min: Scalar, max: Scalar) -> Scheme:
    """Uniform on [min, max).

    Args:
        min: The lower bound.
        max: The upper bound.

    Returns:
        The initializer.

    Examples:
        >>> init = jinit.compat.burn.uniform(2.0, 3.0)
        >>> round(float(init(key, (400, 400)).mean()), 2)
        2.5
    """
    return basic.uniform(low=min, high=max)


@factory
def normal(mean: Scalar, std: Scalar) -> Scheme:
    """An untruncated normal.

    Args:
        mean: The mean.
        std: The standard deviation.

    Returns:
        The initializer.

    Examples:
        >>> init = jinit.compat.burn.normal(0.0, 0.1)
        >>> round(float(init(key, (400, 400)).std()), 2)
        0.1
    """
    return basic.normal(std, mean=mean)


def _mode(fan_out_only: bool) -> Mode:
    check_flag("fan_out_only", fan_out_only)
    return "fan_out" if fan_out_only else "fan_in"


@factory
def kaiming_uniform(
    gain: Scalar,
    fan_out_only: bool = False,
    fan_in: Scalar | None = None,
    fan_out: Scalar | None = None,
    *,
    layout: Layout | None = None,
) -> Resolver:
    """Uniform with a std of `gain / sqrt(fan)`. There is no built-in sqrt(2).

    Args:
        gain: A factor on the standard deviation.
        fan_out_only: Whether the fan is the fan out instead of the fan in.
        fan_in: Replaces the counted fan in.
        fan_out: Replaces the counted fan out.
        layout: Whose order of axes to read the shape in, if not Flax's.

    Returns:
        The initializer.

    Examples:
        >>> init = jinit.compat.burn.kaiming_uniform(2.0)
        >>> round(float(init(key, (400, 400)).std()), 2)
        0.1
    """
    return by_gain(
        gain, _mode(fan_out_only), "uniform", Axes(layout=layout).fans, fan_in, fan_out
    )


@factory
def kaiming_normal(
    gain: Scalar,
    fan_out_only: bool = False,
    fan_in: Scalar | None = None,
    fan_out: Scalar | None = None,
    *,
    layout: Layout | None = None,
) -> Resolver:
    """An untruncated normal with a std of `gain / sqrt(fan)`.

    Args:
        gain: A factor on the standard deviation.
        fan_out_only: Whether the fan is the fan out instead of the fan in.
        fan_in: Replaces the counted fan in.
        fan_out: Replaces the counted fan out.
        layout: Whose order of axes to read the shape in, if not Flax's.

    Returns:
        The initializer.

    Examples:
        >>> init = jinit.compat.burn.kaiming_normal(2.0)
        >>> round(float(init(key, (400, 400)).std()), 2)
        0.1
    """
    return by_gain(
        gain, _mode(fan_out_only), "normal", Axes(layout=layout).fans, fan_in, fan_out
    )


@factory
def xavier_uniform(
    gain: Scalar,
    fan_in: Scalar | None = None,
    fan_out: Scalar | None = None,
    *,
    layout: Layout | None = None,
) -> Resolver:
    """Uniform with a std of `gain * sqrt(2 / (fan_in + fan_out))`.

    Args:
        gain: A factor on the standard deviation.
        fan_in: Replaces the counted fan in.
        fan_out: Replaces the counted fan out.
        layout: Whose order of axes to read the shape in, if not Flax's.

    Returns:
        The initializer.

    Examples:
        >>> init = jinit.compat.burn.xavier_uniform(2.0)
        >>> round(float(init(key, (400, 400)).std()), 2)
        0.1
    """
    return by_gain(
        gain, "fan_avg", "uniform", Axes(layout=layout).fans, fan_in, fan_out
    )


@factory
def xavier_normal(
    gain: Scalar,
    fan_in: Scalar | None = None,
    fan_out: Scalar | None = None,
    *,
    layout: Layout | None = None,
) -> Resolver:
    """An untruncated normal with a std of `gain * sqrt(2 / (fan_in + fan_out))`.

    Args:
        gain: A factor on the standard deviation.
        fan_in: Replaces the counted fan in.
        fan_out: Replaces the counted fan out.
        layout: Whose order of axes to read the shape in, if not Flax's.

    Returns:
        The initializer.

    Examples:
        >>> init = jinit.compat.burn.xavier_normal(2.0)
        >>> round(float(init(key, (400, 400)).std()), 2)
        0.1
    """
    return by_gain(gain, "fan_avg", "normal", Axes(layout=layout).fans, fan_in, fan_out)
