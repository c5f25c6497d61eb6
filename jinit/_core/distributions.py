"""The elementwise distributions that schemes are made of."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jinit._core.draws import (
    DETERMINISTIC,
    Draw,
    Moments,
    Slot,
    Traits,
    draw_type,
    mixture,
    static,
)
from jinit._core.errors import Scalar
from jinit._random import sampling
from jinit._random.precision import clip_rounding, next_towards


def broadcast_moments(mean: Any, std: Any) -> Moments:
    """The moments over all entries, where each may have its own mean and std."""
    if np.ndim(mean) == 0 and np.ndim(std) == 0:
        return Moments(float(np.real(mean)), float(std))
    variance = np.var(mean) + np.mean(np.square(std))
    return Moments(float(np.mean(mean).real), math.sqrt(variance))


@draw_type
class Constant(Draw):
    """A number, or an array that broadcasts."""

    own_traits = DETERMINISTIC
    value: Any

    def sample(self, key: jax.Array, slot: Slot) -> jax.Array:
        return slot.finish(self.value)

    def moments(self) -> Moments | None:
        value = np.asarray(self.value)
        if not value.size or not np.isfinite(value).all():
            return None
        wide_dtype = complex if value.dtype.kind == "c" else float
        return broadcast_moments(value.astype(wide_dtype), 0)


@draw_type
class Uniform(Draw):
    """Uniform on [low, high)."""

    is_shapeless = True
    low: Scalar
    high: Scalar

    def sample(self, key: jax.Array, slot: Slot) -> jax.Array:
        low, high = slot.number(self.low), slot.number(self.high)
        # Rounding could give `high` itself, so stop at the float just below it.
        top = next_towards(high, low)
        values = sampling.unit_uniform(key, slot.shape, slot.real) * (high - low) + low
        return slot.finish(clip_rounding(values, low, top), low, top)

    def moments(self) -> Moments:
        width = self.high - self.low
        return broadcast_moments(self.low + width / 2, width / math.sqrt(12))


@draw_type
class SymmetricUniform(Draw):
    """Uniform on ±bound. Scaling last keeps the small values' relative precision."""

    is_shapeless = True
    bound: Scalar

    def sample(self, key: jax.Array, slot: Slot) -> jax.Array:
        bound = slot.number(self.bound)
        unit = sampling.unit_uniform(key, slot.shape, slot.real)
        return slot.finish((unit * 2 - 1) * bound, -bound, bound)

    def moments(self) -> Moments:
        return Moments(0.0, float(self.bound) / math.sqrt(3))


@draw_type
class Normal(Draw):
    """A normal. A complex one has half its variance in each part."""

    own_traits = Traits("fc")
    is_shapeless = True
    mean: Scalar
    std: Scalar

    def sample(self, key: jax.Array, slot: Slot) -> jax.Array:
        is_complex = slot.working.kind == "c"
        standard = sampling.complex_normal if is_complex else sampling.standard_normal
        values = slot.times(standard(key, slot.shape, slot.working), self.std)
        return slot.finish(values + jnp.asarray(self.mean, slot.working))

    def moments(self) -> Moments:
        return broadcast_moments(self.mean, self.std)


@draw_type
class Disc(Draw):
    """Complex values on a disc: uniform, or a normal cut at a modulus of 2.

    The angle is uniform. The radius comes from inverting the distribution of its
    square, which is uniform on a uniform disc and exponential for a complex normal.
    """

    own_traits = Traits("c")
    std: Scalar
    truncated: bool = static()

    def sample(self, key: jax.Array, slot: Slot) -> jax.Array:
        radius_key, angle_key = jax.random.split(key)
        quantile = sampling.unit_uniform(radius_key, slot.shape, slot.real)
        angle = 2 * math.pi * sampling.unit_uniform(angle_key, slot.shape, slot.real)
        if self.truncated:
            # The mass and the mean of a unit exponential below 2² = 4.
            mass = -math.expm1(-4)
            mean_square = 1 - 4 * math.exp(-4) / mass
            radius = jnp.sqrt(-jnp.log1p(-mass * quantile) / mean_square)
        else:
            radius = jnp.sqrt(2 * quantile)
        radius *= slot.number(self.std)
        return slot.finish(
            lax.complex(radius * jnp.cos(angle), radius * jnp.sin(angle))
        )

    def moments(self) -> Moments:
        return Moments(0.0, float(self.std))


@draw_type
class Dropped(Draw):
    """`inner`, with each entry kept with some probability and zero otherwise."""

    inner: Draw
    probability: Scalar

    def sample(self, key: jax.Array, slot: Slot) -> jax.Array:
        value_key, mask_key = jax.random.split(key)
        values = self.inner.sample(value_key, slot.widened())
        unit = sampling.unit_uniform(mask_key, slot.shape, slot.real)
        return slot.finish(jnp.where(unit < slot.number(self.probability), values, 0))

    def moments(self) -> Moments | None:
        kept = float(self.probability)
        return mixture([(kept, self.inner.moments()), (1 - kept, Moments(0.0, 0.0))])


@draw_type
class Keep(Draw):
    """The parameter's present values."""

    own_traits = Traits("fci", is_random=False, reads_old=True)

    def sample(self, key: jax.Array, slot: Slot) -> jax.Array:
        return slot.finish(slot.old)
