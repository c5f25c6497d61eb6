"""Kernels that cancel part of an activation, for `auto` to choose from."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import ParamSpec

import jax
import jax.numpy as jnp

from jinit._core.draws import Draw, Moments, Slot, Traits, draw_type, static
from jinit._core.factory import factory
from jinit._core.geometry import Geometry, Shape
from jinit._core.scheme import Resolver, Scheme, resolve
from jinit._random.precision import DType
from jinit._schemes.arranged import flax_shape, in_flax_layout

_INPUTS, _OUTPUTS = -2, -1
_P = ParamSpec("_P")


def _in_flax_order(weight: Geometry, inputs: int, outputs: int) -> Geometry:
    """A kernel with the weight's window, of shape (*spatial, inputs, outputs)."""
    shape = (*flax_shape(weight)[:-2], inputs, outputs)
    rank = len(shape)
    return dataclasses.replace(
        weight, shape=shape, in_axes=(rank - 2,), out_axes=(rank - 1,), batch_axes=()
    )


def _without_share(draw: Draw, share: float) -> Moments | None:
    """The moments of a draw that is centred, and loses this share of its variance."""
    moments = draw.moments()
    return Moments(0.0, moments.std * math.sqrt(1 - share)) if moments else None


def _factory(build: Callable[_P, Resolver]) -> Callable[_P, Scheme]:
    """Registers a scheme as "auto.name", so that a user's may have the plain name."""
    build.__name__ = f"auto.{build.__name__}"
    return factory(build)


@draw_type
class Mirrored(Draw):
    """Along `axes`, each entry of `inner` and then its negative."""

    own_traits = Traits("fc", is_random=False, couples_elements=True)
    inner: Draw
    half: Shape = static()
    axes: Shape = static()
    shape: Shape = static()

    def sample(self, key: jax.Array, slot: Slot) -> jax.Array:
        values = self.inner.sample(key, Slot(self.half, slot.working))
        for axis in self.axes:
            values = jnp.moveaxis(values, axis, -1)
            values = jnp.stack([values, -values], -1).reshape(*values.shape[:-1], -1)
            values = jnp.moveaxis(values, -1, axis)
        # An output without a partner repeats the first, and is not yet read.
        values = jnp.concatenate([values, values[..., :1]], -1)[..., : self.shape[-1]]
        unread = self.shape[_INPUTS] - values.shape[_INPUTS]
        padding = [(0, 0)] * (values.ndim - 2) + [(0, unread), (0, 0)]
        return slot.finish(jnp.pad(values, padding))

    def moments(self) -> Moments | None:
        inputs = self.shape[_INPUTS]
        unread = inputs % 2 if _INPUTS in self.axes else 0
        return _without_share(self.inner, unread / inputs)


def halved(weight: Geometry, inputs: bool, outputs: bool) -> Geometry:
    """The kernel that `mirrored` draws and then doubles."""
    rows, columns = flax_shape(weight)[-2:]
    rows = rows // 2 if inputs else rows
    return _in_flax_order(weight, rows, columns // 2 if outputs else columns)


@_factory
def mirrored(init: Scheme, inputs: bool = True, outputs: bool = True) -> Resolver:
    """Units in pairs of opposite sign, so that relu(x) - relu(-x) = x passes whole.

    Reference: Balduzzi et al., 2017, who call it "looks linear".
    """
    axes = tuple(itertools.compress((_INPUTS, _OUTPUTS), (inputs, outputs)))

    def resolver(weight: Geometry, dtype: DType) -> Draw:
        half = halved(weight, inputs, outputs)
        draw = Mirrored(
            resolve(init, half, dtype), half.shape, axes, flax_shape(weight)
        )
        return in_flax_layout(draw, weight)

    return resolver


@draw_type
class ZeroSum(Draw):
    """`inner`, less its mean over the inputs."""

    own_traits = Traits("fc", is_random=False, couples_elements=True)
    inner: Draw
    inputs: int = static()

    def sample(self, key: jax.Array, slot: Slot) -> jax.Array:
        values = self.inner.sample(key, slot.widened())
        return slot.finish(values - values.mean(_INPUTS, keepdims=True))

    def moments(self) -> Moments | None:
        return _without_share(self.inner, 1 / self.inputs)


@_factory
def zero_sum(init: Scheme) -> Resolver:
    """Each unit's weights less their mean, so that its inputs' common mean cancels."""

    def resolver(weight: Geometry, dtype: DType) -> Draw:
        inputs, outputs = flax_shape(weight)[-2:]
        inner = resolve(init, _in_flax_order(weight, inputs, outputs), dtype)
        return in_flax_layout(ZeroSum(inner, inputs), weight)

    return resolver
