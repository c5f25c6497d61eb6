"""Uniformly random (Haar) orthogonal matrices, built without a factorization.

The usual way is to take Q from the QR factorization of a Gaussian matrix. Q is a
product of Householder reflections, one for each column. Each reflection is made from a
vector that is again Gaussian, and independent of the earlier ones. So we draw those
vectors directly and only multiply the reflections, which skips half the work
(Stewart, 1980).
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jinit._core.axes import Axes, Axis, Layout, locate
from jinit._core.distributions import Normal
from jinit._core.draws import Draw, Moments, Slot, Traits, draw_type, static
from jinit._core.errors import Scalar, check_number, is_integer
from jinit._core.factory import factory
from jinit._core.geometry import Geometry, Shape
from jinit._core.scheme import Resolver
from jinit._random.precision import DType
from jinit._schemes.arranged import by_window, flax_shape, in_flax_layout


def _haar(key: jax.Array, rows: int, columns: int, dtype: DType) -> jax.Array:
    """A random matrix with orthonormal columns, or rows if those are fewer."""
    if rows < columns:
        return _haar(key, columns, rows, dtype).T
    # One vector per row: that is the column-major order in which LAPACK wants them.
    shape = (columns, rows)
    gaussian = Normal(0.0, 1.0).sample(key, Slot(shape, dtype))
    # Vector k is zero before entry k. That entry is its head.
    vectors = jnp.triu(gaussian)
    head = jnp.diagonal(vectors)
    norm = jnp.linalg.norm(vectors, axis=1).astype(dtype)
    # Reflection k maps vector k to `target` on axis k. With the sign opposite to the
    # head's, `head - target` can't cancel.
    sign = jnp.where(head.real < 0, 1, -1).astype(dtype)
    target = sign * norm
    # LAPACK writes a reflection as I - tau v v*, where v has a head of 1.
    reflectors = vectors / (head - target)[:, None]
    taus = (target - head) / target
    product = lax.linalg.householder_product(reflectors.T, taus)
    # Q is uniform only if R's diagonal, which is `target`, is made positive.
    return product * sign[None, :]


@draw_type
class Orthogonal(Draw):
    """An orthogonal matrix for each group of a kernel (*spatial, inputs, outputs).

    With a `centre`, that tap holds the matrix and the others are zero. Without, the
    matrix has a row for each input of each tap.
    """

    own_traits = Traits("fc", couples_elements=True)
    scale: Scalar
    shape: Shape = static()
    groups: int = static()
    centre: Shape | None = static()

    def _matrix_shape(self) -> tuple[int, int]:
        """The rows and columns of one group's matrix."""
        rows = math.prod(self.shape[:-1]) if self.centre is None else self.shape[-2]
        return rows, self.shape[-1] // self.groups

    def sample(self, key: jax.Array, slot: Slot) -> jax.Array:
        def one_group(key: jax.Array) -> jax.Array:
            # A TPU multiplies in bfloat16 by default, which would spoil the result.
            with jax.default_matmul_precision("highest"):
                return _haar(key, *self._matrix_shape(), slot.working)

        if self.groups == 1:
            matrix = one_group(key)
        else:
            matrix = jax.vmap(one_group, out_axes=1)(jax.random.split(key, self.groups))
        matrix = slot.times(matrix, self.scale)
        if self.centre is None:
            return slot.finish(matrix.reshape(slot.shape))
        kernel = jnp.zeros(slot.shape, slot.working)
        return slot.finish(kernel.at[self.centre].set(matrix.reshape(slot.shape[-2:])))

    def moments(self) -> Moments:
        sum_of_squares = self.groups * min(self._matrix_shape())
        root_mean_square = math.sqrt(sum_of_squares / math.prod(self.shape))
        return Moments(0.0, abs(float(self.scale)) * root_mean_square)


def _apply_axes(axes: Axes, weight: Geometry) -> Geometry:
    """As `axes.apply`, but the default axes are the last two beside the batch axes."""
    if axes.batch_axis is not None and not axes.overrides and not weight.has_axes:
        axes = dataclasses.replace(axes, layout="flax")
    return axes.apply(weight)


def _check_column_axis(column_axis: object, layout: Layout | None) -> None:
    """Requires one axis number or None, and no layout beside a number."""
    if column_axis is not None and not is_integer(column_axis):
        raise TypeError(f"column_axis={column_axis!r} must be one axis number.")
    if column_axis is not None and layout is not None:
        raise ValueError("A layout already fixes column_axis. Give only one of them.")


@factory
def orthogonal(
    scale: Scalar = 1.0,
    column_axis: int | None = None,
    dtype: DTypeLike | None = None,
    *,
    batch_axis: Axis = None,
    layout: Layout | None = None,
) -> Resolver:
    """A uniformly random matrix whose singular values all equal `scale`.

    `column_axis` holds the columns, by default the last axis or in a tree the
    outputs. The other axes are flattened into rows, except that each entry along
    `batch_axis` is a matrix of its own. In a tree, so is each group of a convolution.

    Reference: Saxe, McClelland and Ganguli, 2014.

    Args:
        scale: The singular values.
        column_axis: The axis that holds the columns.
        dtype: The dtype for calls that name none.
        batch_axis: Axes that hold independent weights.
        layout: Whose order of axes to read the shape in, if not Flax's.

    Returns:
        The initializer.

    Examples:
        >>> w = jinit.orthogonal()(key, (8, 4))
        >>> bool(jnp.allclose(w.T @ w, jnp.eye(4), atol=1e-5))
        True
    """
    check_number("scale", scale)
    _check_column_axis(column_axis, layout)
    # With the columns given, no axis is singled out as the input: all others are rows.
    in_axis = None if column_axis is None else ()
    axes = Axes(in_axis, column_axis, batch_axis, layout)

    def resolver(weight: Geometry, dtype: DType) -> Draw:
        if column_axis is not None and not weight.stack_axes:
            # Only a check, so that the error names the argument that the user gave.
            locate("column_axis", column_axis, weight.shape)
        weight = _apply_axes(axes, weight)
        if len(weight.shape) - len(weight.batch_axes) < 2:
            raise ValueError(f"Shape {weight.shape} is no matrix: it needs two axes.")
        draw = Orthogonal(scale * 1.0, flax_shape(weight), weight.groups or 1, None)
        return in_flax_layout(draw, weight)

    return resolver


@factory
def delta_orthogonal(
    scale: Scalar = 1.0,
    column_axis: int | None = None,
    dtype: DTypeLike | None = None,
    *,
    batch_axis: Axis = None,
    layout: Layout | None = None,
) -> Resolver:
    """A convolution kernel that is orthogonal at its centre tap and zero elsewhere.

    Any numbers of input and output channels work. `column_axis` is accepted as in
    JAX, where it picks an axis of the centre matrix and changes no distribution.

    Reference: Xiao, Bahri, Sohl-Dickstein, Schoenholz and Pennington, 2018.

    Args:
        scale: The singular values of the centre tap.
        column_axis: An axis of the centre matrix.
        dtype: The dtype for calls that name none.
        batch_axis: Axes that hold independent weights.
        layout: Whose order of axes to read the shape in, if not Flax's.

    Returns:
        The initializer.

    Examples:
        >>> w = jinit.delta_orthogonal()(key, (3, 3, 4, 4))
        >>> bool(jnp.allclose(w[1, 1].T @ w[1, 1], jnp.eye(4), atol=1e-5))
        True
        >>> bool(w[0].any())
        False
    """
    check_number("scale", scale)
    _check_column_axis(column_axis, layout)
    if column_axis not in (None, -2, -1, 0, 1):
        raise ValueError(
            f"column_axis={column_axis} is not an axis of the centre matrix. "
            "For channels that come first, write layout='torch'."
        )
    axes = Axes(batch_axis=batch_axis, layout=layout)

    def at_centre(kernel: Geometry) -> Draw:
        shape, groups = flax_shape(kernel), kernel.groups or 1
        draw = Orthogonal(scale * 1.0, shape, groups, kernel.centre)
        return in_flax_layout(draw, kernel)

    def resolver(weight: Geometry, dtype: DType) -> Draw:
        kernel = _apply_axes(axes, weight)
        if not kernel.spatial_axes and not weight.in_tree:
            raise ValueError(
                f"Shape {weight.shape} has no spatial axes. "
                "Use orthogonal() for a matrix."
            )
        return by_window(kernel, at_centre)

    return resolver
