"""PyTorch's schemes that count fans, and its gains."""

import math
from typing import Literal, TypeAlias, cast, get_args

from jinit._core.axes import Layout
from jinit._core.errors import Scalar, check_choice, check_number
from jinit._core.factory import factory
from jinit._core.scheme import Resolver
from jinit._schemes.scaling import Distribution, by_fans, by_gain
from jinit.compat._counting import Counting

Mode: TypeAlias = Literal["fan_in", "fan_out"]
Nonlinearity: TypeAlias = Literal[
    "linear", "sigmoid", "conv1d", "conv2d", "conv3d", "conv_transpose1d",
    "conv_transpose2d", "conv_transpose3d", "tanh", "relu", "selu", "leaky_relu",
]  # fmt: skip

_GAINS = {"tanh": 5 / 3, "relu": math.sqrt(2), "selu": 3 / 4}


def calculate_gain(name: Nonlinearity, param: Scalar | None = None) -> float:
    """PyTorch's table of gains.

    It has 5/3 for "tanh", sqrt(2) for "relu", 3/4 for "selu",
    `sqrt(2 / (1 + param²))` for "leaky_relu", and 1 for the rest.

    Args:
        name: An activation, or a kind of linear layer.
        param: The negative slope of "leaky_relu", 0.01 by default.

    Returns:
        The gain.

    Examples:
        >>> round(jinit.compat.torch.calculate_gain("tanh"), 4)
        1.6667
    """
    check_choice("nonlinearity", name, get_args(Nonlinearity))
    if name != "leaky_relu":
        return _GAINS.get(name, 1.0)
    slope = 0.01 if param is None else param
    check_number("the negative slope", slope)
    return cast(float, (2 / (1 + slope**2)) ** 0.5)


@factory
def xavier_uniform(gain: Scalar = 1.0, *, layout: Layout | None = None) -> Resolver:
    """Uniform with a std of `gain * sqrt(2 / (fan_in + fan_out))`.

    Args:
        gain: A factor on the standard deviation.
        layout: Whose order of axes to read the shape in, if not Flax's.

    Returns:
        The initializer.

    Examples:
        >>> init = jinit.compat.torch.xavier_uniform()
        >>> round(float(init(key, (400, 400)).std()), 2)
        0.05
    """
    return by_gain(gain, "fan_avg", "uniform", Counting("torch", layout))


@factory
def xavier_normal(gain: Scalar = 1.0, *, layout: Layout | None = None) -> Resolver:
    """An untruncated normal with a std of `gain * sqrt(2 / (fan_in + fan_out))`.

    Args:
        gain: A factor on the standard deviation.
        layout: Whose order of axes to read the shape in, if not Flax's.

    Returns:
        The initializer.

    Examples:
        >>> init = jinit.compat.torch.xavier_normal()
        >>> round(float(init(key, (400, 400)).std()), 2)
        0.05
    """
    return by_gain(gain, "fan_avg", "normal", Counting("torch", layout))


def _kaiming(
    a: Scalar,
    mode: Mode,
    nonlinearity: Nonlinearity,
    distribution: Distribution,
    layout: Layout | None,
) -> Resolver:
    mode = cast(Mode, str(mode).lower())
    check_choice("mode", mode, get_args(Mode))
    scale = calculate_gain(nonlinearity, a) ** 2
    return by_fans(scale, mode, distribution, Counting("torch", layout))


@factory
def kaiming_uniform(
    a: Scalar = 0.0,
    mode: Mode = "fan_in",
    nonlinearity: Nonlinearity = "leaky_relu",
    *,
    layout: Layout | None = None,
) -> Resolver:
    """Uniform with a std of `calculate_gain(nonlinearity, a) / sqrt(fan)`.

    Args:
        a: The negative slope, for "leaky_relu".
        mode: Which fan.
        nonlinearity: The activation after the layer.
        layout: Whose order of axes to read the shape in, if not Flax's.

    Returns:
        The initializer.

    Examples:
        >>> init = jinit.compat.torch.kaiming_uniform()
        >>> round(float(init(key, (200, 400)).std()), 2)
        0.1
    """
    return _kaiming(a, mode, nonlinearity, "uniform", layout)


@factory
def kaiming_normal(
    a: Scalar = 0.0,
    mode: Mode = "fan_in",
    nonlinearity: Nonlinearity = "leaky_relu",
    *,
    layout: Layout | None = None,
) -> Resolver:
    """A normal with a std of `calculate_gain(nonlinearity, a) / sqrt(fan)`.

    Args:
        a: The negative slope, for "leaky_relu".
        mode: Which fan.
        nonlinearity: The activation after the layer.
        layout: Whose order of axes to read the shape in, if not Flax's.

    Returns:
        The initializer.

    Examples:
        >>> init = jinit.compat.torch.kaiming_normal()
        >>> round(float(init(key, (200, 400)).std()), 2)
        0.1
    """
    return _kaiming(a, mode, nonlinearity, "normal", layout)
