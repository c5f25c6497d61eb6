"""The truncated normal, exact for any bounds."""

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

STD_WITHIN_TWO_SIGMA = 0.8796256610342398

# Past this many sigmas, erf is too close to 1 to tell the interval's points apart.
_TAIL = 2.5


@functools.cache
def _quadrature() -> tuple[np.ndarray, np.ndarray]:
    return np.polynomial.legendre.leggauss(96)


def standard_moments(lower: Scalar, upper: Scalar) -> tuple[Any, Any]:
    """Mean and std of N(0, 1) on an interval. Closed forms cancel in the tails."""
    xp: Any = jnp if is_traced(lower, upper) else np
    lower, upper = (
        xp.asarray(lower, float)[..., None],
        xp.asarray(upper, float)[..., None],
    )
    nodes, weights = (xp.asarray(each, lower.dtype) for each in _quadrature())
    mode = xp.clip(0.0, lower, upper)
    reach = 40 / xp.maximum(abs(mode), 4.0)
    start, stop = xp.maximum(lower - mode, -reach), xp.minimum(upper - mode, reach)
    offset = start + (stop - start) * (nodes + 1) / 2
    density = weights * xp.exp(-offset * (mode + offset / 2))
    density = density / density.sum(-1, keepdims=True)
    shift = (density * offset).sum(-1, keepdims=True)
    return (mode + shift)[..., 0], xp.sqrt((density * (offset - shift) ** 2).sum(-1))


def _mills_ratio(z: jax.Array) -> jax.Array:
    """P(Z > z) over the density at z, by Laplace's continued fraction."""
    denominator = z
    for term in range(16 if z.dtype == np.float32 else 72, 0, -1):
        denominator = z + term / denominator
    return 1 / denominator


def _invert_tail(unit: jax.Array, near: jax.Array, far: jax.Array) -> jax.Array:
    """Quantiles on [near, far] in the tail, by Newton's method on log P(Z > z)."""

    def log_survival(step: jax.Array, mills: jax.Array) -> jax.Array:
        return jnp.log(mills / _mills_ratio(near)) - step * (near + step / 2)

    width = jnp.minimum(far - near, 20)
    mass = -jnp.expm1(log_survival(width, _mills_ratio(near + width)))
    target = jnp.log1p(-unit * mass)

    def improve(_: Any, step: jax.Array) -> jax.Array:
        mills = _mills_ratio(near + step)
        return step + (log_survival(step, mills) - target) * mills

    guess = -2 * target / (near + jnp.sqrt(near * near - 2 * target))
    step: jax.Array = lax.fori_loop(0, 4, improve, guess)
    return near + step


@draw_type
class Truncated(Draw):
    """`mean + scale * z`, with z a standard normal between `lower` and `upper`."""

    is_shapeless = True
    mean: Scalar
    scale: Scalar
    lower: Scalar
    upper: Scalar
    regime: str = static()  # "central", "body", "tail", or "any" if not known

    def sample(self, key: jax.Array, slot: Slot) -> jax.Array:
        lower, upper = slot.number(self.lower), slot.number(self.upper)
        mean, scale = slot.number(self.mean), slot.number(self.scale)
        if self.regime == "tail":
            z = self._tail(key, slot, lower, upper)
        else:
            z = self._body(key, slot, lower, upper)
        if self.regime == "any":
            in_tail = (lower > _TAIL) | (upper < -_TAIL)
            z = jnp.where(in_tail, self._tail(key, slot, lower, upper), z)
        # Finite stand-ins for infinite bounds, which a zero scale would turn to NaN.
        lower = jnp.maximum(lower, jnp.minimum(upper, 0) - 100)
        upper = jnp.minimum(upper, jnp.maximum(lower, 0) + 100)
        z = z.clip(lax.nextafter(lower, upper), lax.nextafter(upper, lower))
        return slot.finish(z * scale + mean, lower * scale + mean, upper * scale + mean)

    def _body(self, key: jax.Array, slot: Slot, lower: Any, upper: Any) -> jax.Array:
        limit = sampling.almost_one(slot.real)
        low = jnp.maximum(lax.erf(lower / sampling.SQRT2), -limit)
        high = lax.erf(upper / sampling.SQRT2)
        uniform = sampling.uniform_between(key, slot.shape, slot.real, low, high)
        if self.regime == "central":
            return sampling.SQRT2 * sampling.erf_inv(uniform, central=True)
        return sampling.SQRT2 * sampling.erf_inv(jnp.minimum(uniform, limit))

    def _tail(self, key: jax.Array, slot: Slot, lower: Any, upper: Any) -> jax.Array:
        unit = sampling.unit_uniform(key, slot.shape, slot.real)
        mirrored = upper < 0
        near = jnp.maximum(jnp.where(mirrored, -upper, lower), _TAIL)
        far = jnp.maximum(jnp.where(mirrored, -lower, upper), near)
        # Mirroring the variate too keeps the order of JAX's values for the key.
        unit = jnp.where(mirrored, sampling.almost_one(slot.real) - unit, unit)
        z = _invert_tail(unit, near, far)
        return jnp.where(mirrored, -z, z)

    def moments(self) -> Moments:
        if (
            np.ndim(self.lower) == np.ndim(self.upper) == 0
            and -self.lower == self.upper == 2
        ):
            return broadcast_moments(self.mean, self.scale * STD_WITHIN_TWO_SIGMA)
        shift, std = standard_moments(self.lower, self.upper)
        return broadcast_moments(self.mean + self.scale * shift, self.scale * std)


def truncated(mean: Scalar, scale: Scalar, lower: Scalar, upper: Scalar) -> Truncated:
    if is_traced(lower, upper) or np.ndim(lower) or np.ndim(upper):
        regime = "any"
    elif lower > _TAIL or upper < -_TAIL:
        regime = "tail"
    elif max(abs(float(lower)), abs(float(upper))) <= sampling.CENTRAL_LIMIT:
        regime = "central"
    else:
        regime = "body"
    return Truncated(mean, scale, lower, upper, regime)
