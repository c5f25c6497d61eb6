"""One draw for a whole leaf, from the draws of its parts.

A leaf is a stack of layers or a single one, and a layer may hold several gates or
projections. The draws of one layer are put side by side. The layers of a stack are
grouped by the kind of their draw, and each group is drawn under one `vmap`, so that
the program doesn't grow with the number of layers.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jinit._checkpoints.lazy import Lazy, stacked
from jinit._core.draws import DETERMINISTIC, Draw, Slot, draw_type, sample, static
from jinit._core.geometry import Section, Shape, without_axes
from jinit._params.param import Param, spec_of, stack_sizes
from jinit._params.spec import cuts_of
from jinit._schemes.arranged import map_draws
from jinit._schemes.combinators import Blocks


@draw_type
class Interleaved(Draw):
    """Projections that are drawn one after the other, and stored head by head."""

    own_traits = DETERMINISTIC
    blocks: Blocks
    cut: Section = static()

    def sample(self, key: jax.Array, slot: Slot) -> jax.Array:
        axis = self.cut.axis
        order = np.concatenate([section.indices for section in self.cut.siblings])
        if slot.old is not None:
            slot = dataclasses.replace(slot, old=jnp.take(slot.old, order, axis))
        return jnp.take(self.blocks.sample(key, slot), np.argsort(order), axis)


@draw_type
class LayerGroup(Draw):
    """The layers of a stack whose draws differ in their numbers at most."""

    own_traits = DETERMINISTIC
    draw: Draw
    members: Shape = static()  # their places in the stack
    varies: bool = static()  # whether the draw's numbers have a leading layer axis

    def sample_layers(
        self, key: jax.Array, slot: Slot, indices: np.ndarray
    ) -> jax.Array:
        """Draws the layers `indices`. `slot` is for one, but its `old` holds all."""

        def sample_one(inputs: tuple[Any, Any, Any]) -> jax.Array:
            index, layer_draw, old = inputs
            draw = layer_draw if self.varies else self.draw
            layer_key = jax.random.fold_in(key, index)
            return sample(draw, layer_key, Slot(slot.shape, slot.dtype, old))

        old = slot.old if self.draw.traits.reads_old else None
        if old is not None and len(indices) < len(old):
            old = old[indices]
        layer_draws = self.draw if self.varies else None
        batch = (indices.astype(np.uint32), layer_draws, old)
        return map_draws(self.draw, sample_one, batch)


@draw_type
class Stack(Draw):
    """Layers along `axes`, each drawn by the group that it is in."""

    own_traits = DETERMINISTIC
    groups: tuple[LayerGroup, ...]
    axes: Shape = static()

    def sample(self, key: jax.Array, slot: Slot) -> jax.Array:
        front = tuple(range(len(self.axes)))
        sizes = tuple(slot.shape[axis] for axis in self.axes)
        shape, count = without_axes(slot.shape, self.axes), math.prod(sizes)
        old = slot.old
        if old is not None:
            old = jnp.moveaxis(old, self.axes, front).reshape((count, *shape))
        layers = self._sample_flat(key, Slot(shape, slot.dtype, old), count)
        return jnp.moveaxis(layers.reshape((*sizes, *shape)), front, self.axes)

    def _sample_flat(self, key: jax.Array, layer: Slot, count: int) -> jax.Array:
        """All `count` layers, along one leading axis."""
        indices = np.arange(count)
        if len(self.groups) == 1:
            return self.groups[0].sample_layers(key, layer, indices)
        values = jnp.zeros((count, *layer.shape), layer.dtype)
        for group in self.groups:
            members = np.array(group.members)
            if _is_costly(group.draw, group.varies):
                values = values.at[members].set(
                    group.sample_layers(key, layer, members)
                )
            else:
                # Drawing all layers and selecting needs no traffic between shards.
                mask = lax.broadcast_in_dim(
                    np.isin(indices, members), values.shape, (0,)
                )
                drawn = group.sample_layers(key, layer, indices)
                values = lax.select(mask, drawn, values)
        return values


def _is_costly(draw: Draw, has_layer_axis: bool) -> bool:
    """Whether a draw factorizes or holds arrays, so that spare layers would cost."""
    scalar_rank = 1 if has_layer_axis else 0
    holds_arrays = any(np.ndim(leaf) > scalar_rank for leaf in jax.tree.leaves(draw))
    return draw.traits.couples_elements or holds_arrays


def structure_of(draw: Draw) -> tuple[Any, ...]:
    """Equal for draws that one program can serve."""
    leaves, structure = jax.tree.flatten(draw)
    types = [(np.shape(leaf), getattr(leaf, "dtype", type(leaf))) for leaf in leaves]
    return structure, *types


def _stack_numbers(*numbers: Any) -> Any:
    """One array from the same number of several layers, with nothing read or moved."""
    if isinstance(numbers[0], Lazy):
        return stacked(numbers)
    is_on_device = any(isinstance(number, jax.Array) for number in numbers)
    return jnp.stack(numbers) if is_on_device else np.stack(numbers)


def _group(draws: Sequence[Draw], members: Shape) -> LayerGroup:
    """The group of the layers `members`, given the draws of all layers of the stack."""
    first = draws[members[0]]
    if all(draws[index] is first for index in members):
        return LayerGroup(first, members, varies=False)
    if _is_costly(first, has_layer_axis=False):
        sampled = [draws[index] for index in members]
    else:  # every layer is drawn, so those of other groups need numbers too
        sampled = [draw if n in members else first for n, draw in enumerate(draws)]
    return LayerGroup(jax.tree.map(_stack_numbers, *sampled), members, varies=True)


def _batches(draws: Sequence[Draw], size: int) -> list[tuple[Draw, ...]]:
    """The draws in consecutive groups of `size`."""
    return [tuple(draws[start : start + size]) for start in range(0, len(draws), size)]


def _side_by_side(draws: Sequence[Draw], cuts: Sequence[Section]) -> Draw:
    """One layer's draw from those of its parts, in the order of `split`."""
    if not cuts:
        return draws[0]
    cut, *later_cuts = cuts
    by_section = _batches(draws, len(draws) // len(cut.sizes))
    sections = tuple(_side_by_side(batch, later_cuts) for batch in by_section)
    blocks = Blocks(sections, cut.axis, cut.lengths)
    return blocks if cut.repeats == 1 else Interleaved(blocks, cut)


def assemble(leaf: Param, draws: Sequence[Draw]) -> Draw:
    """Joins one draw for each of `leaf.parts`.

    A part's key depends only on its place, so a rule for one part changes no other.
    """
    cuts = cuts_of(spec_of(leaf))
    if not stack_sizes(leaf):
        return _side_by_side(draws, cuts)
    by_layer = _batches(draws, math.prod(len(cut.sizes) for cut in cuts))
    # Layers whose parts are the same objects become the same object, as `_group` tests.
    joined = {batch: _side_by_side(batch, cuts) for batch in set(by_layer)}
    layers = [joined[batch] for batch in by_layer]

    members: dict[Any, Shape] = defaultdict(tuple)
    for index, layer in enumerate(layers):
        members[structure_of(layer)] += (index,)
    groups = tuple(_group(layers, indices) for indices in members.values())
    return Stack(groups, leaf.stack_axis)
