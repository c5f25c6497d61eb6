"""The schemes of `torch.nn.init`, with their arguments and meaning."""

import dataclasses
import math
from typing import Literal, TypeAlias, cast, get_args

import jax.numpy as jnp

from jinit._core.axes import Axes, Layout
from jinit._core.draws import Draw
from jinit._core.errors import Scalar, check_choice, check_interval, check_number
from jinit._core.factory import factory
from jinit._core.geometry import Geometry
from jinit._core.scheme import Resolver, Scheme, resolve
from jinit._jax.tracers import is_traced
from jinit._random.precision import DType
from jinit._schemes import basic, structured
from jinit._schemes import orthogonal as haar
from jinit._schemes.arranged import flax_shape, in_flax_layout
from jinit._schemes.scaling import Distribution, by_fans, by_gain
from jinit.compat._counting import FrameworkFans, block_scale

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

KaimingMode: TypeAlias = Literal["fan_in", "fan_out"]
Nonlinearity: TypeAlias = Literal[
    "linear", "sigmoid", "conv1d", "conv2d", "conv3d", "conv_transpose1d",
    "conv_transpose2d", "conv_transpose3d", "tanh", "relu", "selu", "leaky_relu",
]  # fmt: skip

_GAINS = {"tanh": 5 / 3, "relu": math.sqrt(2), "selu": 3 / 4}


@factory
def uniform(a: Scalar = 0.0, b: Scalar = 1.0) -> Scheme:
    """Uniform on [a, b).

    Args:
        a: The lower bound.
        b: The upper bound.

    Returns:
        The initializer.

    Examples:
        >>> init = jinit.compat.torch.uniform(2.0, 3.0)
        >>> round(float(init(key, (400, 400)).mean()), 2)
        2.5
    """
    return basic.uniform(low=a, high=b)


@factory
def normal(mean: Scalar = 0.0, std: Scalar = 1.0) -> Scheme:
    """An untruncated normal.

    Args:
        mean: The mean.
        std: The standard deviation.

    Returns:
        The initializer.

    Examples:
        >>> init = jinit.compat.torch.normal(0.0, 0.1)
        >>> round(float(init(key, (400, 400)).std()), 2)
        0.1
    """
    return basic.normal(std, mean=mean)


@factory
def trunc_normal(
    mean: Scalar = 0.0, std: Scalar = 1.0, a: Scalar = -2.0, b: Scalar = 2.0
) -> Scheme:
    """A normal cut to (a, b). The bounds are absolute: at std=0.02 they cut nothing.

    Args:
        mean: The mean before the cut.
        std: The standard deviation before the cut.
        a: The lower bound.
        b: The upper bound.

    Returns:
        The initializer.

    Examples:
        >>> init = jinit.compat.torch.trunc_normal(0.0, 1.0)
        >>> round(float(init(key, (400, 400)).std()), 2)
        0.88
    """
    check_number("mean", mean)
    check_number("std", std, above=0)
    check_number("a", a, infinite=True)
    check_number("b", b, infinite=True)
    check_interval(a=a, b=b, strict=True)
    lower, upper = _in_stds(a, mean, std), _in_stds(b, mean, std)
    return basic.truncated_normal(std, lower=lower, upper=upper, mean=mean)


def _in_stds(bound: Scalar, mean: Scalar, std: Scalar) -> Scalar:
    """How many standard deviations `bound` lies above the mean."""
    if not is_traced(std):
        return (bound - mean) / std
    # Dividing an infinite bound would make the gradient by `std` NaN.
    return (bound - mean) / jnp.where(jnp.isinf(bound), 1, std)


@factory
def constant(val: basic.Fill) -> Scheme:
    """Fills with `val`.

    Args:
        val: A number, or an array that broadcasts.

    Returns:
        The initializer.

    Examples:
        >>> init = jinit.compat.torch.constant(0.5)
        >>> init(key, (2,))
        Array([0.5, 0.5], dtype=float32)
    """
    return basic.constant(val)


@factory
def ones() -> Scheme:
    """Fills with ones.

    Returns:
        The initializer.

    Examples:
        >>> init = jinit.compat.torch.ones()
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
        >>> init = jinit.compat.torch.zeros()
        >>> init(key, (2,))
        Array([0., 0.], dtype=float32)
    """
    return basic.zeros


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
    return by_gain(gain, "fan_avg", "uniform", FrameworkFans("torch", layout))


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
    return by_gain(gain, "fan_avg", "normal", FrameworkFans("torch", layout))


def _kaiming(
    a: Scalar,
    mode: KaimingMode,
    nonlinearity: Nonlinearity,
    distribution: Distribution,
    layout: Layout | None,
) -> Resolver:
    """Variance `gain² / fan`. As in PyTorch, the mode may be in any letter case."""
    mode = cast(KaimingMode, str(mode).lower())
    check_choice("mode", mode, get_args(KaimingMode))
    scale = calculate_gain(nonlinearity, a) ** 2
    return by_fans(scale, mode, distribution, FrameworkFans("torch", layout))


@factory
def kaiming_uniform(
    a: Scalar = 0.0,
    mode: KaimingMode = "fan_in",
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
    mode: KaimingMode = "fan_in",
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


def _swap_inputs_and_outputs(weight: Geometry) -> Geometry:
    return dataclasses.replace(weight, in_axes=weight.out_axes, out_axes=weight.in_axes)


def _as_matrix(axes: Axes, weight: Geometry, instead: str) -> Geometry:
    """The weight with its axes settled. A convolution's error suggests `instead`."""
    matrix = axes.apply(weight)
    if matrix.spatial_axes:
        raise ValueError(
            f"PyTorch defines this for matrices only, and shape {weight.shape} is not "
            f"one. For a convolution use {instead}."
        )
    return matrix


@factory
def eye(*, layout: Layout | None = None) -> Resolver:
    """The identity matrix.

    Args:
        layout: Whose order of axes to read the shape in, if not Flax's.

    Returns:
        The initializer.

    Examples:
        >>> init = jinit.compat.torch.eye()
        >>> init(key, (2, 2)).tolist()
        [[1.0, 0.0], [0.0, 1.0]]
    """
    axes = Axes(layout=layout)
    return lambda weight, dtype: resolve(
        structured.identity(), _as_matrix(axes, weight, "dirac()"), dtype
    )


@factory
def dirac(groups: int = 1, *, layout: Layout | None = None) -> Resolver:
    """The identity for a convolution. An even kernel has its 1 at size // 2.

    As a rule, it raises if the layer's padding makes that tap shift the input.

    Args:
        groups: A convolution's groups. Each gets its own diagonal.
        layout: Whose order of axes to read the shape in, if not Flax's.

    Returns:
        The initializer.

    Examples:
        >>> init = jinit.compat.torch.dirac()
        >>> init(key, (4, 1, 1)).ravel()
        Array([0., 0., 1., 0.], dtype=float32)
    """
    axes = Axes(layout=layout, groups=groups)

    def resolver(weight: Geometry, dtype: DType) -> Draw:
        kernel = axes.apply(weight)
        if not 1 <= len(kernel.spatial_axes) <= 3:
            raise ValueError(
                f"Shape {weight.shape} is not a convolution kernel with 1 to 3 spatial "
                "axes. For a matrix use eye()."
            )
        window = flax_shape(kernel)[:-2]
        centre = tuple(size // 2 for size in window)
        return structured.diagonal(structured.impulse(kernel, centre, 1, dtype), kernel)

    return resolver


@factory
def orthogonal(gain: Scalar = 1.0, *, layout: Layout | None = None) -> Resolver:
    """One orthogonal matrix across all groups.

    Where PyTorch fuses gates or projections, each is orthogonal on its own, at the
    variance of the fused matrix.

    Args:
        gain: The singular values.
        layout: Whose order of axes to read the shape in, if not Flax's.

    Returns:
        The initializer.

    Examples:
        >>> init = jinit.compat.torch.orthogonal()
        >>> w = init(key, (8, 4))
        >>> bool(jnp.allclose(w.T @ w, jnp.eye(4), atol=1e-5))
        True
    """
    check_number("gain", gain)
    axes = Axes(layout=layout)

    def resolver(weight: Geometry, dtype: DType) -> Draw:
        kernel = dataclasses.replace(axes.apply(weight), groups=1)
        if kernel.transposed_stride is not None:
            kernel = _swap_inputs_and_outputs(kernel)
        rows = kernel.size_of(kernel.in_axes) * kernel.size_of(kernel.spatial_axes)
        columns = kernel.size_of(kernel.out_axes)
        # With layout=, `kernel` has forgotten that it was cut from a fused array.
        fusion = weight if weight.sections else kernel
        scale = block_scale(
            rows, columns, fusion.fused_gates * fusion.fused_projections
        )
        return resolve(haar.orthogonal(gain * scale), kernel, dtype)

    return resolver


@factory
def sparse(
    sparsity: Scalar, std: Scalar = 0.01, *, layout: Layout | None = None
) -> Resolver:
    """A normal with `ceil(sparsity * outputs)` zeros among each input's weights.

    That is the other way round from `jinit.sparse`. Where rounding up leaves no
    weight at all, PyTorch gives zeros, and this raises.

    Args:
        sparsity: The share of zeros, from 0 to 1.
        std: The standard deviation of the other weights.
        layout: Whose order of axes to read the shape in, if not Flax's.

    Returns:
        The initializer.

    Examples:
        >>> init = jinit.compat.torch.sparse(0.3)
        >>> (init(key, (4, 10)) == 0).sum(1)
        Array([3, 3, 3, 3], dtype=int32)
    """
    check_number("sparsity", sparsity, at_least=0, at_most=1)
    check_number("std", std, at_least=0)
    axes = Axes(layout=layout)

    def resolver(weight: Geometry, dtype: DType) -> Draw:
        matrix = _as_matrix(axes, weight, "jinit.sparse()")
        # `Sparse` puts its zeros along the input axis, and PyTorch along the first axis
        # that it stores. That is the output axis, except in an embedding.
        if not matrix.is_lookup:
            matrix = _swap_inputs_and_outputs(matrix)
        rows = matrix.size_of(matrix.in_axes)
        zero_count = structured.count_zeros(sparsity * rows, sparsity, rows)
        if not is_traced(sparsity) and zero_count < sparsity * rows:
            raise ValueError(
                f"sparsity={sparsity} rounds up to all {rows} outputs, so shape "
                f"{weight.shape} would be all zeros. Give {rows - 1}/{rows} or less, "
                "or use jinit.sparse, which keeps a weight for each output."
            )
        return in_flax_layout(structured.Sparse(std * 1.0, zero_count, rows), matrix)

    return resolver
