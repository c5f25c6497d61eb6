"""The initializers of PaddlePaddle."""

from jinit._core.axes import Layout
from jinit._core.errors import Scalar, check_flag
from jinit._core.factory import factory
from jinit._core.scheme import Resolver, Scheme
from jinit._schemes import basic
from jinit._schemes.scaling import Distribution, by_fans
from jinit.compat._counting import FrameworkFans

__all__ = ["constant", "normal", "uniform", "xavier"]


@factory
def constant(value: basic.Fill = 0.0) -> Scheme:
    """Fills with `value`.

    Args:
        value: A number, or an array that broadcasts.

    Returns:
        The initializer.

    Examples:
        >>> init = jinit.compat.paddle.constant(0.5)
        >>> init(key, (2,))
        Array([0.5, 0.5], dtype=float32)
    """
    return basic.constant(value)


@factory
def uniform(low: Scalar = -1.0, high: Scalar = 1.0) -> Scheme:
    """Uniform on [low, high).

    Args:
        low: The lower bound.
        high: The upper bound.

    Returns:
        The initializer.

    Examples:
        >>> init = jinit.compat.paddle.uniform(2.0, 3.0)
        >>> round(float(init(key, (400, 400)).mean()), 2)
        2.5
    """
    return basic.uniform(low=low, high=high)


@factory
def normal(loc: Scalar = 0.0, scale: Scalar = 1.0) -> Scheme:
    """A normal with mean `loc` and std `scale`.

    Args:
        loc: The mean.
        scale: The standard deviation.

    Returns:
        The initializer.

    Examples:
        >>> init = jinit.compat.paddle.normal(0.0, 0.1)
        >>> round(float(init(key, (400, 400)).std()), 2)
        0.1
    """
    return basic.normal(scale, mean=loc)


@factory
def xavier(
    uniform: bool = True,
    fan_in: Scalar | None = None,
    fan_out: Scalar | None = None,
    *,
    layout: Layout | None = None,
) -> Resolver:
    """Variance `2 / (fan_in + fan_out)`. A vector's fans both equal its length.

    In a rule, the fan in is the first axis that Paddle stores: an embedding's rows, or
    the outputs of all of a cell's gates.

    Args:
        uniform: False gives an untruncated normal.
        fan_in: Replaces the counted fan in.
        fan_out: Replaces the counted fan out.
        layout: Whose order of axes to read the shape in, if not Flax's.

    Returns:
        The initializer.

    Examples:
        >>> init = jinit.compat.paddle.xavier(layout="paddle")
        >>> round(float(abs(init(key, (32, 16, 3, 3))).max()), 3)
        0.118
    """
    check_flag("uniform", uniform)
    distribution: Distribution = "uniform" if uniform else "normal"
    return by_fans(
        1.0, "fan_avg", distribution, FrameworkFans("paddle", layout), fan_in, fan_out
    )
