"""The schemes of `torch.nn.init`, with their arguments and meaning."""

import dataclasses
import math
from typing import Any

from jinit._core.axes import Axes
from jinit._core.draws import Draw
from jinit._core.errors import Scalar, check_choice, check_interval, check_number
from jinit._core.geometry import Geometry
from jinit._core.scheme import Resolver, Scheme, factory, resolve
from jinit._jax.tracers import is_traced
from jinit._random.precision import DType
from jinit._schemes import basic, structured
from jinit._schemes import orthogonal as haar
from jinit._schemes.arranged import flax_shape, in_flax_layout
from jinit._schemes.scaling import by_fans
from jinit.compat._counting import Counting, fused_orthogonal_scale

__all__ = [
    "calculate_gain",
    "constant",
    "dirac",
    "eye",
    "kaiming_normal",
    "kaiming_uniform",
    "normal",
    "ones",
    "orthogonal",
    "sparse",
    "trunc_normal",
    "uniform",
    "xavier_normal",
    "xavier_uniform",
    "zeros",
]

_GAINS = {
    **dict.fromkeys(("linear", "sigmoid"), 1.0),
    **{
        f"{kind}{rank}d": 1.0
        for kind in ("conv", "conv_transpose")
        for rank in (1, 2, 3)
    },
    "tanh": 5 / 3,
    "relu": math.sqrt(2),
    "selu": 3 / 4,
}


def calculate_gain(name: str, param: float | None = None) -> float:
    """PyTorch's table of gains. `param` is the slope of "leaky_relu", 0.01 by default.

    >>> round(jinit.compat.torch.calculate_gain("tanh"), 4)
    1.6667
    """
    check_choice("nonlinearity", name, [*_GAINS, "leaky_relu"])
    if name in _GAINS:
        return _GAINS[name]
    slope = 0.01 if param is None else param
    check_number("the negative slope", slope)
    gain: float = (2 / (1 + slope**2)) ** 0.5
    return gain


@factory
def uniform(a: Scalar = 0.0, b: Scalar = 1.0) -> Scheme:
    """Uniform on [a, b)."""
    return basic.uniform(low=a, high=b)


@factory
def normal(mean: Scalar = 0.0, std: Scalar = 1.0) -> Scheme:
    """An untruncated normal."""
    return basic.normal(std, mean=mean)


@factory
def trunc_normal(
    mean: Scalar = 0.0, std: Scalar = 1.0, a: Scalar = -2.0, b: Scalar = 2.0
) -> Scheme:
    """A normal cut to (a, b). The bounds are absolute: at std=0.02 they cut nothing."""
    check_number("mean", mean)
    check_number("std", std, above=0)
    check_number("a", a, infinite=True)
    check_number("b", b, infinite=True)
    check_interval(a=a, b=b, strict=True)
    return basic.truncated_normal(
        std, None, (a - mean) / std, (b - mean) / std, mean=mean
    )


@factory
def constant(val: Any) -> Scheme:
    """Fills with `val`."""
    return basic.constant(val)


@factory
def ones() -> Scheme:
    """Fills with ones."""
    return basic.ones


@factory
def zeros() -> Scheme:
    """Fills with zeros."""
    return basic.zeros


def _matrix(axes: Axes, weight: Geometry, instead: str) -> Geometry:
    matrix = axes.apply(weight)
    if matrix.spatial_axes:
        raise ValueError(
            f"PyTorch defines this for matrices only, and shape {weight.shape} is not "
            f"one. For a convolution use {instead}."
        )
    return matrix


@factory
def eye(*, layout: str | None = None) -> Resolver:
    """The identity matrix."""
    axes, core = Axes(layout=layout), structured.identity()
    return lambda weight, dtype: resolve(core, _matrix(axes, weight, "dirac()"), dtype)


@factory
def dirac(groups: int = 1, *, layout: str | None = None) -> Resolver:
    """The identity for a convolution. An even kernel has its 1 at size // 2."""
    axes = Axes(layout=layout, groups=groups)

    def resolver(weight: Geometry, dtype: DType) -> Draw:
        kernel = axes.apply(weight)
        if not 1 <= len(kernel.spatial_axes) <= 3:
            raise ValueError(
                f"Shape {weight.shape} is not a convolution kernel with 1 to 3 spatial "
                "axes. For a matrix use eye()."
            )
        centre = tuple(size // 2 for size in flax_shape(kernel)[:-2])
        return structured.diagonal(structured.impulse(kernel, centre, 1, dtype), kernel)

    return resolver


def _xavier(gain: Scalar, distribution: str, layout: str | None) -> Resolver:
    check_number("gain", gain, at_least=0)
    return by_fans(gain**2, "fan_avg", distribution, Counting("torch", layout))


@factory
def xavier_uniform(gain: Scalar = 1.0, *, layout: str | None = None) -> Resolver:
    """Uniform with a std of `gain * sqrt(2 / (fan_in + fan_out))`."""
    return _xavier(gain, "uniform", layout)


@factory
def xavier_normal(gain: Scalar = 1.0, *, layout: str | None = None) -> Resolver:
    """An untruncated normal with a std of `gain * sqrt(2 / (fan_in + fan_out))`."""
    return _xavier(gain, "normal", layout)


def _kaiming(
    a: Scalar, mode: str, nonlinearity: str, distribution: str, layout: str | None
) -> Resolver:
    mode = str(mode).lower()
    check_choice("mode", mode, ("fan_in", "fan_out"))
    scale = calculate_gain(nonlinearity, a) ** 2
    return by_fans(scale, mode, distribution, Counting("torch", layout))


@factory
def kaiming_uniform(
    a: Scalar = 0.0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    *,
    layout: str | None = None,
) -> Resolver:
    """Uniform with a std of `calculate_gain(nonlinearity, a) / sqrt(fan)`."""
    return _kaiming(a, mode, nonlinearity, "uniform", layout)


@factory
def kaiming_normal(
    a: Scalar = 0.0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    *,
    layout: str | None = None,
) -> Resolver:
    """An untruncated normal, with the std of `kaiming_uniform`."""
    return _kaiming(a, mode, nonlinearity, "normal", layout)


@factory
def orthogonal(gain: Scalar = 1.0, *, layout: str | None = None) -> Resolver:
    """One orthogonal matrix across all groups.

    Where PyTorch fuses gates or projections, each is orthogonal on its own, at the
    variance of the fused matrix.
    """
    check_number("gain", gain)
    axes = Axes(layout=layout)

    def resolver(weight: Geometry, dtype: DType) -> Draw:
        kernel = dataclasses.replace(axes.apply(weight), groups=1)
        if kernel.transposed_stride is not None:
            kernel = dataclasses.replace(
                kernel, in_axes=kernel.out_axes, out_axes=kernel.in_axes
            )
        scale = fused_orthogonal_scale(
            kernel, kernel.fused_gates * kernel.fused_projections
        )
        return resolve(haar.orthogonal(gain * scale), kernel, dtype)

    return resolver


@factory
def sparse(
    sparsity: Scalar, std: Scalar = 0.01, *, layout: str | None = None
) -> Resolver:
    """A normal with `ceil(sparsity * outputs)` zeros among each input's weights.

    That is the other way round from `jinit.sparse`.
    """
    check_number("sparsity", sparsity, at_least=0, at_most=1)
    check_number("std", std, at_least=0)
    axes = Axes(layout=layout)

    def resolver(weight: Geometry, dtype: DType) -> Draw:
        matrix = _matrix(axes, weight, "jinit.sparse()")
        if not matrix.is_lookup:
            matrix = dataclasses.replace(
                matrix, in_axes=matrix.out_axes, out_axes=matrix.in_axes
            )
        rows = matrix.size_of(matrix.in_axes)
        wanted = sparsity * rows
        zeros = -(-wanted // 1) if is_traced(wanted) else math.ceil(wanted)
        return in_flax_layout(structured.Sparse(std * 1.0, zeros, rows), matrix)

    return resolver
