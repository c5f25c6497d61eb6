"""PyTorch's schemes with a pattern."""

import dataclasses
import math

from jinit._core.axes import Axes, Layout
from jinit._core.draws import Draw
from jinit._core.errors import Scalar, check_number
from jinit._core.factory import factory
from jinit._core.geometry import Geometry
from jinit._core.scheme import Resolver, resolve
from jinit._display.warnings import warn
from jinit._jax.tracers import is_traced
from jinit._random.precision import DType
from jinit._schemes import orthogonal as haar
from jinit._schemes import structured
from jinit._schemes.arranged import flax_shape, in_flax_layout
from jinit.compat._counting import fused_orthogonal_scale


def _matrix(axes: Axes, weight: Geometry, instead: str) -> Geometry:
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
    axes, core = Axes(layout=layout), structured.identity()
    return lambda weight, dtype: resolve(core, _matrix(axes, weight, "dirac()"), dtype)


@factory
def dirac(groups: int = 1, *, layout: Layout | None = None) -> Resolver:
    """The identity for a convolution. An even kernel has its 1 at size // 2.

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
        centre = tuple(size // 2 for size in flax_shape(kernel)[:-2])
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
    sparsity: Scalar, std: Scalar = 0.01, *, layout: Layout | None = None
) -> Resolver:
    """A normal with `ceil(sparsity * outputs)` zeros among each input's weights.

    That is the other way round from `jinit.sparse`. Where rounding up leaves no
    weight at all, the result is all zeros, as in PyTorch, with a warning.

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
        matrix = _matrix(axes, weight, "jinit.sparse()")
        if not matrix.is_lookup:
            matrix = dataclasses.replace(
                matrix, in_axes=matrix.out_axes, out_axes=matrix.in_axes
            )
        rows = matrix.size_of(matrix.in_axes)
        wanted = sparsity * rows
        zeros = -(-wanted // 1) if is_traced(wanted) else math.ceil(wanted)
        if not is_traced(wanted) and wanted < zeros == rows:
            warn(
                f"sparsity={sparsity} rounds up to all {rows} outputs, so shape "
                f"{weight.shape} is all zeros. Lower it, or use jinit.sparse."
            )
        return in_flax_layout(structured.Sparse(std * 1.0, zeros, rows), matrix)

    return resolver
