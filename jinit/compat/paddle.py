"""The initializers of PaddlePaddle."""

from typing import Any

from jinit._core.errors import Scalar, check_flag
from jinit._core.scheme import Resolver, Scheme, factory
from jinit._schemes import basic
from jinit._schemes.scaling import by_fans
from jinit.compat._counting import Counting

__all__ = ["constant", "normal", "uniform", "xavier"]


@factory
def constant(value: Any = 0.0) -> Scheme:
    """Fills with `value`."""
    return basic.constant(value)


@factory
def uniform(low: Scalar = -1.0, high: Scalar = 1.0) -> Scheme:
    """Uniform on [low, high)."""
    return basic.uniform(low=low, high=high)


@factory
def normal(loc: Scalar = 0.0, scale: Scalar = 1.0) -> Scheme:
    """A normal with mean `loc` and std `scale`."""
    return basic.normal(scale, mean=loc)


@factory
def xavier(
    uniform: bool = True,
    fan_in: Scalar | None = None,
    fan_out: Scalar | None = None,
    *,
    layout: str | None = None,
) -> Resolver:
    """Variance `2 / (fan_in + fan_out)`. A vector's fans both equal its length.

    >>> init = jinit.compat.paddle.xavier(layout="paddle")
    >>> round(float(abs(init(key, (32, 16, 3, 3))).max()), 3)
    0.118
    """
    check_flag("uniform", uniform)
    distribution = "uniform" if uniform else "normal"
    return by_fans(
        1.0, "fan_avg", distribution, Counting("paddle", layout), fan_in, fan_out
    )
