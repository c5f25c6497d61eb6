"""Variance scaling: the one formula behind Glorot, He and LeCun.

An output sums `fan_in` products, so weights of variance `1 / fan_in` keep the size of
the signal. Likewise `1 / fan_out` keeps the size of the gradient. The schemes differ in
which fan they divide by, and in a `scale` that makes up for the activation.
"""

from collections.abc import Callable
from typing import Any, Literal, TypeAlias, get_args

import jax.numpy as jnp
from jax.typing import DTypeLike

from jinit._core.axes import Axes, Axis, Layout, UnknownAxesError
from jinit._core.distributions import Disc, Normal, SymmetricUniform
from jinit._core.draws import Draw
from jinit._core.errors import Scalar, check_choice, check_flag, check_number
from jinit._core.factory import factory
from jinit._core.geometry import Fans, Geometry
from jinit._core.scheme import Resolver
from jinit._core.truncation import STD_WITHIN_TWO_SIGMA, truncated
from jinit._jax.tracers import is_traced
from jinit._random.precision import DType

FanCounter: TypeAlias = Callable[[Geometry], Fans]
Mode: TypeAlias = Literal["fan_in", "fan_out", "fan_avg", "fan_geo_avg"]
Distribution: TypeAlias = Literal["truncated_normal", "normal", "uniform"]

_FAN_BY_MODE: dict[str, Callable[[Any, Any], Any]] = {
    "fan_in": lambda fan_in, fan_out: fan_in,
    "fan_out": lambda fan_in, fan_out: fan_out,
    "fan_avg": lambda fan_in, fan_out: (fan_in + fan_out) / 2,
    "fan_geo_avg": lambda fan_in, fan_out: (fan_in * fan_out) ** 0.5,
}


def _draw_with_std(distribution: Distribution, std: Scalar, dtype: DType) -> Draw:
    """A draw from `distribution` with mean 0 and exactly this std."""
    if distribution == "normal":
        return Normal(0.0, std)
    if dtype.kind == "c":
        return Disc(std, truncated=distribution != "uniform")
    if distribution == "uniform":
        return SymmetricUniform(3**0.5 * std)
    return truncated(0.0, std / STD_WITHIN_TWO_SIGMA, -2.0, 2.0)


def by_fans(
    scale: Scalar,
    mode: Mode,
    distribution: Distribution,
    count: FanCounter,
    fan_in: Scalar | None = None,
    fan_out: Scalar | None = None,
    *,
    gain: Scalar = 1.0,
) -> Resolver:
    """A resolver for a std of `gain * sqrt(scale / fan)`.

    `count` gives a weight's fans. It is called only if `mode` needs a fan that the
    caller did not give as `fan_in` or `fan_out`.
    """
    check_number("scale", scale, at_least=0)
    check_choice("mode", mode, _FAN_BY_MODE)
    check_choice("distribution", distribution, get_args(Distribution))
    missing = []
    for name, fan in (("fan_in", fan_in), ("fan_out", fan_out)):
        if fan is not None:
            check_number(name, fan, above=0)
        elif mode in (name, "fan_avg", "fan_geo_avg"):
            missing.append(f"{name}=")

    def resolver(weight: Geometry, dtype: DType) -> Draw:
        try:
            counted_in, counted_out = count(weight) if missing else (None, None)
        except UnknownAxesError as error:
            advice = f"With {' and '.join(missing)}, any shape works."
            raise UnknownAxesError(f"{error} {advice}") from None
        inputs = counted_in if fan_in is None else fan_in
        outputs = counted_out if fan_out is None else fan_out
        fan = _FAN_BY_MODE[mode](inputs, outputs)
        is_empty = not is_traced(fan) and fan == 0
        std = 0.0 if is_empty else gain * (scale / fan) ** 0.5
        return _draw_with_std(distribution, std, dtype).noting_fans(inputs, outputs)

    return resolver


def by_gain(
    gain: Scalar,
    mode: Mode,
    distribution: Distribution,
    count: FanCounter,
    *fans: Scalar | None,
) -> Resolver:
    """`by_fans`, for a std of `gain / sqrt(fan)`."""
    check_number("gain", gain, at_least=0)
    if is_traced(gain):
        # The root of its square would have no gradient at 0.
        return by_fans(1.0, mode, distribution, count, *fans, gain=jnp.abs(gain))
    return by_fans(gain**2, mode, distribution, count, *fans)


def which_normal(truncated: bool) -> Distribution:
    """The distribution that a preset's `truncated` argument stands for."""
    check_flag("truncated", truncated)
    return "truncated_normal" if truncated else "normal"


@factory
def variance_scaling(
    scale: Scalar,
    mode: Mode,
    distribution: Distribution,
    in_axis: Axis = None,
    out_axis: Axis = None,
    batch_axis: Axis = None,
    dtype: DTypeLike | None = None,
    *,
    fan_in: Scalar | None = None,
    fan_out: Scalar | None = None,
    groups: int | None = None,
    layout: Layout | None = None,
) -> Resolver:
    """Zero mean and a variance of `scale / fan`.

    Args:
        scale: The variance at a fan of 1.
        mode: Which fan: in, out, or their arithmetic or geometric mean.
        distribution: "truncated_normal" is cut at ±2 sigma, then stretched to the full
            variance.
        in_axis: The input axes. By default -2, or in a tree the leaf's own.
        out_axis: The output axes. By default -1, or in a tree the leaf's own.
        batch_axis: Axes that hold independent weights.
        dtype: The dtype for calls that name none.
        fan_in: Replaces the counted fan in, so that any rank works.
        fan_out: Replaces the counted fan out.
        groups: A convolution's groups, which divide the fan out.
        layout: Whose order of axes to read the shape in, if not Flax's.

    Returns:
        The initializer.

    Examples:
        >>> init = jinit.variance_scaling(4.0, "fan_in", "normal")
        >>> round(float(init(key, (400, 400)).std()), 2)
        0.1
    """
    axes = Axes(in_axis, out_axis, batch_axis, layout, groups)
    return by_fans(scale, mode, distribution, axes.fans, fan_in, fan_out)
