"""The truncated normal, exact for any bounds.

A uniform variate goes through the inverse of the distribution function. Near the mean
that is `sqrt(2) * erfinv(u)`, for u between `erf(lower / sqrt(2))` and
`erf(upper / sqrt(2))`, as in JAX. Far in a tail both ends round to 1, and the formula
breaks down. There we solve for the quantile in terms of `log P(Z > z)`, which keeps its
precision however far out z is.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jinit._core.distributions import broadcast_moments
from jinit._core.draws import Draw, Moments, Slot, draw_type, static
from jinit._core.errors import Scalar
from jinit._jax.tracers import is_traced
from jinit._random import sampling
from jinit._random.precision import clip_rounding, next_towards

# The std of a standard normal that is cut at ±2.
STD_WITHIN_TWO_SIGMA = 0.8796256610342398

# Past this many sigmas, erf is too close to 1 to tell the interval's points apart.
_TAIL = 2.5


@functools.cache
def _quadrature() -> tuple[np.ndarray, np.ndarray]:
    """Gauss-Legendre nodes and weights on [-1, 1]."""
    return np.polynomial.legendre.leggauss(96)


def standard_moments(lower: Scalar, upper: Scalar) -> tuple[Any, Any]:
    """The mean and std of a standard normal that is cut to (lower, upper).

    The closed forms subtract nearly equal numbers in the tails, so this integrates
    numerically, in offsets from the interval's densest point.
    """
    xp: Any = jnp if is_traced(lower, upper) else np
    # The new last axis runs over the quadrature's nodes.
    lower = xp.asarray(lower, float)[..., None]
    upper = xp.asarray(upper, float)[..., None]
    nodes, weights = xp.asarray(_quadrature(), lower.dtype)
    mode = xp.clip(0.0, lower, upper)
    # This far from the mode, the density has fallen by a factor of exp(40) or more.
    reach = 40 / xp.maximum(abs(mode), 4.0)
    start = xp.maximum(lower - mode, -reach)
    stop = xp.minimum(upper - mode, reach)
    offset = start + (stop - start) * (nodes + 1) / 2
    # The density at mode + offset, divided by that at the mode.
    density = weights * xp.exp(-offset * (mode + offset / 2))
    density = density / density.sum(-1, keepdims=True)
    mean_offset = (density * offset).sum(-1, keepdims=True)
    variance = (density * (offset - mean_offset) ** 2).sum(-1)
    return (mode + mean_offset)[..., 0], xp.sqrt(variance)


def _mills_ratio(z: jax.Array) -> jax.Array:
    """P(Z > z) over the density at z, by Laplace's continued fraction."""
    depth = 16 if z.dtype == np.float32 else 72  # enough for any z past _TAIL
    denominator = z
    for term in range(depth, 0, -1):
        denominator = z + term / denominator
    return 1 / denominator


def _invert_tail(unit: jax.Array, near: jax.Array, far: jax.Array) -> jax.Array:
    """The quantiles `unit` of a standard normal on [near, far], in the upper tail.

    Newton's method finds the offset from `near` at which `log_survival` meets its
    target. The derivative of `log_survival` is -1 over the Mills ratio.
    """

    def log_survival(offset: jax.Array, mills: jax.Array) -> jax.Array:
        """log P(Z > near + offset | Z > near), given the Mills ratio there."""
        return jnp.log(mills / _mills_ratio(near)) - offset * (near + offset / 2)

    width = jnp.minimum(far - near, 20)  # no mass lies further out
    mass = -jnp.expm1(log_survival(width, _mills_ratio(near + width)))
    target = jnp.log1p(-unit * mass)

    def newton_step(_: Any, offset: jax.Array) -> jax.Array:
        mills = _mills_ratio(near + offset)
        return offset + (log_survival(offset, mills) - target) * mills

    # The solution if the Mills ratio were constant.
    guess = -2 * target / (near + jnp.sqrt(near * near - 2 * target))
    offset: jax.Array = lax.fori_loop(0, 4, newton_step, guess)
    return near + offset


@draw_type
class Truncated(Draw):
    """`mean + scale * z`, with z a standard normal between `lower` and `upper`."""

    is_shapeless = True
    mean: Scalar
    scale: Scalar
    lower: Scalar
    upper: Scalar
    # Where the interval lies: "central" within ±2, "tail" wholly past ±_TAIL, and
    # "body" otherwise. "any" is for traced or array bounds, and computes both ways.
    regime: str = static()

    def sample(self, key: jax.Array, slot: Slot) -> jax.Array:
        lower, upper = slot.number(self.lower), slot.number(self.upper)
        mean, scale = slot.number(self.mean), slot.number(self.scale)
        if self.regime == "tail":
            z = self._sample_tail(key, slot, lower, upper)
        else:
            z = self._sample_body(key, slot, lower, upper)
        if self.regime == "any":
            in_tail = (lower > _TAIL) | (upper < -_TAIL)
            z = jnp.where(in_tail, self._sample_tail(key, slot, lower, upper), z)
        # Finite stand-ins for infinite bounds, which a zero scale would turn to NaN.
        lower = jnp.maximum(lower, jnp.minimum(upper, 0) - 100)
        upper = jnp.minimum(upper, jnp.maximum(lower, 0) + 100)
        z = clip_rounding(z, next_towards(lower, upper), next_towards(upper, lower))
        return slot.finish(z * scale + mean, lower * scale + mean, upper * scale + mean)

    def _sample_body(
        self, key: jax.Array, slot: Slot, lower: Any, upper: Any
    ) -> jax.Array:
        """Draws z by the inverse error function."""
        limit = sampling.almost_one(slot.real)
        low = jnp.maximum(lax.erf(lower / sampling.SQRT2), -limit)
        high = lax.erf(upper / sampling.SQRT2)
        uniform = sampling.uniform_between(key, slot.shape, slot.real, low, high)
        if self.regime == "central":
            return sampling.SQRT2 * sampling.erf_inv(uniform, central=True)
        # The limit keeps the variate off ±1, where the inverse is infinite.
        return sampling.SQRT2 * sampling.erf_inv(jnp.minimum(uniform, limit))

    def _sample_tail(
        self, key: jax.Array, slot: Slot, lower: Any, upper: Any
    ) -> jax.Array:
        """Draws z in a tail. The lower tail is the mirror image of the upper one."""
        unit = sampling.unit_uniform(key, slot.shape, slot.real)
        mirrored = upper < 0
        near = jnp.maximum(jnp.where(mirrored, -upper, lower), _TAIL)
        far = jnp.maximum(jnp.where(mirrored, -lower, upper), near)
        # Mirroring the variate too keeps the order of JAX's values for the key.
        unit = jnp.where(mirrored, sampling.almost_one(slot.real) - unit, unit)
        z = _invert_tail(unit, near, far)
        return jnp.where(mirrored, -z, z)

    def moments(self) -> Moments:
        # The usual bounds need no integration.
        if self.regime == "central" and -self.lower == self.upper == 2:
            return broadcast_moments(self.mean, self.scale * STD_WITHIN_TWO_SIGMA)
        shift, std = standard_moments(self.lower, self.upper)
        return broadcast_moments(self.mean + self.scale * shift, self.scale * std)


def truncated(mean: Scalar, scale: Scalar, lower: Scalar, upper: Scalar) -> Truncated:
    """A `Truncated` draw, in the cheapest regime that its bounds allow."""
    if is_traced(lower, upper) or np.ndim(lower) or np.ndim(upper):
        regime = "any"
    elif lower > _TAIL or upper < -_TAIL:
        regime = "tail"
    elif max(abs(float(lower)), abs(float(upper))) <= sampling.CENTRAL_LIMIT:
        regime = "central"
    else:
        regime = "body"
    return Truncated(mean, scale, lower, upper, regime)
