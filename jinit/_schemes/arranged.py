"""Draws that work on a kernel in one fixed layout, whichever way it is stored.

A scheme with a pattern, such as `identity`, is written once, for Flax's layout:
(*spatial, inputs, outputs). `in_flax_layout` wraps its draw so that the result is
reshaped and transposed into the layout of the actual weight.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jinit._core.draws import DETERMINISTIC, Draw, Moments, Slot, draw_type, static
from jinit._core.geometry import Geometry, Shape


@draw_type
class Arranged(Draw):
    """Draws `inner` at `shape`, once for each batch entry, and moves it into place."""

    own_traits = DETERMINISTIC
    inner: Draw
    shape: Shape = static()
    order: Shape = static()  # the stored axes, in the order in which they are drawn

    def sample(self, key: jax.Array, slot: Slot) -> jax.Array:
        inner_slot = dataclasses.replace(slot, shape=self.shape)
        sample_one = functools.partial(self.inner.sample, slot=inner_slot)
        count = math.prod(slot.shape) // math.prod(self.shape)
        if count == 1:
            values = sample_one(key)
        elif self.inner.traits.is_random:
            values = map_draws(self.inner, sample_one, jax.random.split(key, count))
        else:
            values = jnp.broadcast_to(sample_one(key), (count, *self.shape))
        values = values.reshape([slot.shape[axis] for axis in self.order])
        return values.transpose(np.argsort(self.order).tolist())

    def moments(self) -> Moments | None:
        return self.inner.moments() if math.prod(self.shape) else None


def map_draws(
    draw: Draw, function: Callable[[Any], jax.Array], batch: Any
) -> jax.Array:
    """Maps `function`, which samples `draw`, over the first axis of `batch`.

    An elementwise draw is vectorized. One that needs whole matrices runs in a loop, so
    that only one matrix's scratch memory is in use at a time.
    """
    if draw.traits.couples_elements:
        mapped: jax.Array = jax.lax.map(function, batch)
        return mapped
    return jax.vmap(function)(batch)


def flax_shape(weight: Geometry) -> Shape:
    """(*spatial, inputs, outputs), as a Flax layer shows it to `kernel_init`."""
    if len(weight.flax_order) > len(weight.shape):
        raise ValueError(
            f"The input, output and batch axes of shape {weight.shape} overlap. "
            "Keep batch_axis apart from the other two."
        )
    spatial = (weight.shape[axis] for axis in weight.spatial_axes)
    return (*spatial, weight.size_of(weight.in_axes), weight.size_of(weight.out_axes))


def in_flax_layout(inner: Draw, weight: Geometry) -> Arranged:
    """Samples `inner` in Flax's layout, and moves the axes to those of `weight`."""
    return Arranged(inner, flax_shape(weight), weight.flax_order)


def by_window(kernel: Geometry, draw: Callable[[Geometry], Draw]) -> Draw:
    """`draw(kernel)`, also for the kernel of a locally connected layer.

    Such a layer has a kernel for each position, with the window folded into the input
    axis. Each is drawn as a convolution's kernel of shape (inputs, *window, outputs).
    """
    if not kernel.window:
        return draw(kernel)
    *_, folded, outputs = kernel.shape
    shape = (folded // math.prod(kernel.window), *kernel.window, outputs)
    unfolded = Geometry(
        shape, (0,), (len(shape) - 1,), groups=1, own_taps=kernel.own_taps
    )
    return Arranged(draw(unfolded), shape, kernel.flax_order)
