"""Schemes with a pattern: identity, bilinear, unit ball and sparse.

The draws here see a kernel in Flax's layout, (*spatial, inputs, outputs), and
`in_flax_layout` moves the result into the weight's own. A *tap* is one position of a
convolution's window. A matrix has a single tap.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jinit._core.axes import Axes, Layout
from jinit._core.distributions import Normal
from jinit._core.draws import (
    DETERMINISTIC,
    Draw,
    Moments,
    Slot,
    Traits,
    draw_type,
    static,
)
from jinit._core.errors import Scalar, check_number
from jinit._core.factory import factory
from jinit._core.geometry import Geometry, Shape
from jinit._core.scheme import Resolver
from jinit._jax.tracers import is_traced
from jinit._random import sampling
from jinit._random.precision import DType
from jinit._schemes.arranged import by_window, flax_shape, in_flax_layout
from jinit._schemes.basic import constant_draw


@draw_type
class Diagonal(Draw):
    """Connects input i to output i of each group, with the weights `taps`."""

    own_traits = DETERMINISTIC
    taps: Any
    shape: Shape = static()
    groups: int = static()

    def sample(self, key: jax.Array, slot: Slot) -> jax.Array:
        rank = len(slot.shape)
        source = lax.broadcasted_iota(np.int32, slot.shape, rank - 2)
        target = lax.broadcasted_iota(np.int32, slot.shape, rank - 1)
        outputs_per_group = np.int32(slot.shape[-1] // self.groups)
        on_diagonal = source == lax.rem(target, outputs_per_group)
        taps = jnp.asarray(self.taps).astype(slot.working)[..., None, None]
        return slot.finish(jnp.where(on_diagonal, taps, jnp.zeros_like(taps)))

    def moments(self) -> Moments:
        *_, inputs, outputs = self.shape
        # The share of all pairs of input and output that lie on a diagonal.
        share = self.groups * min(inputs, outputs // self.groups) / (inputs * outputs)
        taps = np.real(self.taps).astype(float)
        mean = share * float(taps.mean())
        return Moments(mean, math.sqrt(max(share * np.mean(taps**2) - mean**2, 0)))


def diagonal(taps: Any, kernel: Geometry) -> Draw:
    """A draw that filters each channel of `kernel` on its own, with `taps`."""
    shape = flax_shape(kernel)
    # A shape alone can't show groups, but one input channel nearly always means them.
    looks_depthwise = bool(kernel.spatial_axes) and shape[-2] == 1
    groups = kernel.groups or (max(shape[-1], 1) if looks_depthwise else 1)
    return in_flax_layout(Diagonal(taps, shape, groups), kernel)


def impulse(kernel: Geometry, centre: Shape, scale: Scalar, dtype: DType) -> Any:
    """Taps for the window of `kernel`: `scale` at `centre`, and zero elsewhere."""
    taps_by_axis = zip(kernel.own_taps, centre, kernel.centre, strict=False)
    for own_tap, tap, best_tap in taps_by_axis:
        if own_tap not in (None, tap):
            advice = "Pad before the input by a multiple of the dilation."
            if own_tap == best_tap:
                advice = f"Use jinit.identity(), which takes tap {best_tap}."
            raise ValueError(
                "The layer would shift its input: with its padding and dilation, tap "
                f"{tap} does not read the output's own position. {advice}"
            )
    taps = np.zeros(flax_shape(kernel)[:-2], np.float32)
    if taps.size:
        taps[centre] = 1
    if is_traced(scale):
        return taps * scale
    return constant_draw(taps.astype(float) * scale, dtype).value


@factory
def identity(
    scale: Scalar = 1.0,
    dtype: DTypeLike | None = None,
    *,
    groups: int | None = None,
    layout: Layout | None = None,
) -> Resolver:
    """A layer whose output is `scale` times its input: eye, or Dirac for a convolution.

    Outputs beyond the number of inputs are zero. Where `groups` is not known, a
    convolution kernel with one input channel counts as depthwise. As a rule, it
    follows the layer's padding and dilation, and raises if no tap suits them.

    Args:
        scale: The value on the diagonal.
        dtype: The dtype for calls that name none.
        groups: A convolution's groups. Each gets its own diagonal.
        layout: Whose order of axes to read the shape in, if not Flax's.

    Returns:
        The initializer.

    Examples:
        >>> jinit.identity()(key, (2, 3))
        Array([[1., 0., 0.],
               [0., 1., 0.]], dtype=float32)
    """
    check_number("scale", scale)
    axes = Axes(layout=layout, groups=groups)

    def resolver(weight: Geometry, dtype: DType) -> Draw:
        def dirac(kernel: Geometry) -> Draw:
            return diagonal(impulse(kernel, kernel.centre, scale, dtype), kernel)

        return by_window(axes.apply(weight), dirac)

    return resolver


def bilinear_taps(sizes: Shape) -> np.ndarray:
    """Taps that interpolate linearly: the product of a triangle along each axis."""
    taps = np.ones(())
    for size in sizes:
        factor = max(math.ceil(size / 2), 1)
        triangle = 1 - np.abs(np.arange(size) - (size - 1) / 2) / factor
        taps = np.multiply.outer(taps, triangle)
    return taps


@factory
def bilinear(
    dtype: DTypeLike | None = None, *, layout: Layout | None = None
) -> Resolver:
    """Linear interpolation in 1 to 3 dimensions, for a transposed convolution.

    Each channel is interpolated on its own. A kernel of size 2f or 2f - 1 upsamples
    by f. Where groups are not known, one input channel counts as depthwise.

    Args:
        dtype: The dtype for calls that name none.
        layout: Whose order of axes to read the shape in, if not Flax's.

    Returns:
        The initializer.

    Examples:
        >>> jinit.bilinear()(key, (4, 1, 1)).ravel()
        Array([0.25, 0.75, 0.75, 0.25], dtype=float32)
    """
    axes = Axes(layout=layout)

    def resolver(weight: Geometry, dtype: DType) -> Draw:
        kernel = axes.apply(weight)
        if not 1 <= len(kernel.spatial_axes) <= 3:
            raise ValueError(
                f"Shape {weight.shape} is not a convolution kernel with 1 to 3 spatial "
                "axes, such as (4, 4, channels, channels)."
            )
        taps = constant_draw(bilinear_taps(flax_shape(kernel)[:-2]), dtype).value
        return diagonal(taps, kernel)

    return resolver


@draw_type
class UnitBall(Draw):
    """Positive weights that sum to 1 over `axes`, which hold `inputs` of them."""

    own_traits = Traits(couples_elements=True)
    inputs: int = static()
    axes: Shape = static()

    def sample(self, key: jax.Array, slot: Slot) -> jax.Array:
        positive = 1 - sampling.unit_uniform(key, slot.shape, slot.real)
        total = positive.sum(self.axes, keepdims=True)
        return slot.finish(positive / total)

    def moments(self) -> Moments:
        """The moments of u / S, where S is the sum of n uniforms and u is one of them.

        The mean is 1 / n. The mean square has no closed form. But 1 / S² is the
        integral of t exp(-tS) over t > 0, and exp(-tS) splits into independent factors:

            E[(u / S)²] = ∫ t E[u² exp(-tu)] E[exp(-tu)]^(n - 1) dt
        """
        if self.inputs == 1:
            return Moments(1.0, 0.0)
        # The outer integral is a sum over even steps of log t, so dt is t * step.
        step = 0.1
        t = np.exp(np.arange(-12, 12, step)) / self.inputs
        # The first expectation, by quadrature up to where exp(-tu) has vanished.
        nodes, weights = np.polynomial.legendre.leggauss(48)
        top = np.minimum(1, 40 / t)[:, None]
        u = top * (nodes + 1) / 2
        this_input = (top / 2 * weights * u**2 * np.exp(-t[:, None] * u)).sum(1)
        other_inputs = (-np.expm1(-t) / t) ** (self.inputs - 1)
        mean_square = step * np.sum(t**2 * this_input * other_inputs)
        return Moments(1 / self.inputs, math.sqrt(mean_square - self.inputs**-2))


@factory
def positive_unitball(
    dtype: DTypeLike | None = None, *, layout: Layout | None = None
) -> Resolver:
    """Uniform weights, scaled so that each output unit's are positive and sum to 1.

    Args:
        dtype: The dtype for calls that name none.
        layout: Whose order of axes to read the shape in, if not Flax's.

    Returns:
        The initializer.

    Examples:
        >>> jinit.positive_unitball()(key, (5, 2)).sum(0).round(5)
        Array([1., 1.], dtype=float32)
    """
    axes = Axes(layout=layout)

    def resolver(weight: Geometry, dtype: DType) -> Draw:
        kernel = axes.apply(weight)
        inputs = flax_shape(kernel)[:-1]
        draw = UnitBall(math.prod(inputs), tuple(range(len(inputs))))
        return in_flax_layout(draw, kernel)

    return resolver


@draw_type
class Sparse(Draw):
    """A normal, in which `zeros` of each output's `inputs` weights are zero."""

    own_traits = Traits(couples_elements=True)
    std: Scalar
    zeros: Scalar
    inputs: int = static()

    def sample(self, key: jax.Array, slot: Slot) -> jax.Array:
        value_key, order_key = jax.random.split(key)
        values = Normal(0.0, self.std).sample(value_key, slot.widened())
        # Sorting random bits gives each output a random permutation of its inputs.
        bits = sampling.random_bits(order_key, (slot.shape[-1], self.inputs))
        place = jnp.argsort(bits, axis=1).T.reshape(slot.shape)
        is_zero = place < jnp.asarray(self.zeros).astype(place.dtype)
        return slot.finish(jnp.where(is_zero, 0, values))

    def moments(self) -> Moments:
        return Moments(0.0, float(self.std) * math.sqrt(1 - self.zeros / self.inputs))


def count_zeros(wanted: Scalar, sparsity: Scalar, size: int) -> Scalar:
    """`wanted` rounded up, but short of all `size` weights unless `sparsity` is 1."""
    if is_traced(wanted):
        most = jnp.where(sparsity < 1, size - 1.0, float(size))
        return jnp.minimum(jnp.ceil(wanted), most)
    return min(math.ceil(wanted), max(size - 1, 0) if sparsity < 1 else size)


@factory
def sparse(
    sparsity: Scalar,
    stddev: Scalar = 0.01,
    dtype: DTypeLike | None = None,
    *,
    layout: Layout | None = None,
) -> Resolver:
    """A normal in which `ceil(sparsity * inputs)` of each unit's inputs are zero.

    Below a sparsity of 1, each unit keeps at least one input, however few it has.

    Reference: Martens, 2010.

    Args:
        sparsity: The share of zeros, from 0 to 1.
        stddev: The standard deviation of the other weights.
        dtype: The dtype for calls that name none.
        layout: Whose order of axes to read the shape in, if not Flax's.

    Returns:
        The initializer.

    Examples:
        >>> (jinit.sparse(0.3)(key, (10, 4)) == 0).sum(0)
        Array([3, 3, 3, 3], dtype=int32)
    """
    check_number("sparsity", sparsity, at_least=0, at_most=1)
    check_number("stddev", stddev, at_least=0)
    axes = Axes(layout=layout)

    def resolver(weight: Geometry, dtype: DType) -> Draw:
        kernel = axes.apply(weight)
        inputs = math.prod(flax_shape(kernel)[:-1])
        # The margin keeps 0.07 * 100, which is 7.000000000000001, from becoming 8.
        zeros = count_zeros(sparsity * inputs * (1 - 2e-7), sparsity, inputs)
        return in_flax_layout(Sparse(stddev * 1.0, zeros, inputs), kernel)

    return resolver
