"""One draw for a whole leaf, from the draws of its parts."""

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
from jinit._core.geometry import Shape, without_axes
from jinit._params.param import Param, spec_of, stack_axes_of, stack_sizes
from jinit._params.spec import Fused, split
from jinit._schemes.arranged import map_draws
from jinit._schemes.combinators import Blocks


@draw_type
class Layers(Draw):
    """The layers of a stack that share a scheme. Their numbers may differ."""

    own_traits = DETERMINISTIC
    draw: Draw
    members: Shape = static()
    varies: bool = static()  # whether the draw's numbers have a leading layer axis

    def children(self) -> tuple[Draw, ...]:
        return (self.draw,)

    def sample_layers(
        self, key: jax.Array, slot: Slot, indices: np.ndarray
    ) -> jax.Array:
        """Draws the layers `indices`. `slot` is for one, but its `old` holds all."""

        def one(inputs: tuple[Any, Any, Any]) -> jax.Array:
            index, numbers, old = inputs
            draw = numbers if self.varies else self.draw
            return sample(
                draw, jax.random.fold_in(key, index), Slot(slot.shape, slot.dtype, old)
            )

        old = slot.old if self.draw.traits.reads_old else None
        if old is not None and len(indices) < len(old):
            old = old[indices]
        return map_draws(
            self.draw,
            one,
            (indices.astype(np.uint32), self.draw if self.varies else None, old),
        )


@draw_type
class Interleaved(Draw):
    """Projections that are drawn one after the other, and stored taking turns."""

    own_traits = DETERMINISTIC
    blocks: Blocks
    fused: Fused = static()

    def children(self) -> tuple[Draw, ...]:
        return (self.blocks,)

    def sample(self, key: jax.Array, slot: Slot) -> jax.Array:
        shares, axis = range(len(self.fused.sizes)), self.fused.axis
        order = np.concatenate([self.fused.indices(share) for share in shares])
        if slot.old is not None:
            slot = dataclasses.replace(slot, old=jnp.take(slot.old, order, axis))
        return jnp.take(self.blocks.sample(key, slot), np.argsort(order), axis)


@draw_type
class Stack(Draw):
    own_traits = DETERMINISTIC
    groups: tuple[Layers, ...]
    axes: Shape = static()

    def children(self) -> tuple[Draw, ...]:
        return self.groups

    def sample(self, key: jax.Array, slot: Slot) -> jax.Array:
        front = tuple(range(len(self.axes)))
        sizes = tuple(slot.shape[axis] for axis in self.axes)
        shape = without_axes(slot.shape, self.axes)
        every = np.arange(math.prod(sizes))
        old = slot.old
        if old is not None:
            old = jnp.moveaxis(old, self.axes, front).reshape((len(every), *shape))
        layer = Slot(shape, slot.dtype, old)
        values = jnp.zeros((len(every), *shape), slot.dtype)
        for group in self.groups:
            if len(self.groups) == 1:
                values = group.sample_layers(key, layer, every)
            elif _draws_members_only(group.draw, group.varies):
                members = np.array(group.members)
                values = values.at[members].set(
                    group.sample_layers(key, layer, members)
                )
            else:
                # Selecting, unlike scattering, stays within each shard.
                chosen = lax.broadcast_in_dim(
                    np.isin(every, group.members), values.shape, (0,)
                )
                values = lax.select(
                    chosen, group.sample_layers(key, layer, every), values
                )
        return jnp.moveaxis(values.reshape((*sizes, *shape)), front, self.axes)


def _draws_members_only(draw: Draw, varies: bool) -> bool:
    holds_arrays = any(np.ndim(leaf) > varies for leaf in jax.tree.leaves(draw))
    return draw.traits.couples_elements or holds_arrays


def structure_of(draw: Draw) -> tuple[Any, ...]:
    """Equal for draws that one program can serve."""
    leaves, structure = jax.tree.flatten(draw)
    return structure, *(
        (np.shape(leaf), getattr(leaf, "dtype", type(leaf))) for leaf in leaves
    )


def _stack_numbers(*numbers: Any) -> Any:
    if isinstance(numbers[0], Lazy):
        return stacked(numbers)
    is_on_device = any(isinstance(each, jax.Array) for each in numbers)
    return jnp.stack(numbers) if is_on_device else np.stack(numbers)


def _stack(draws: Sequence[Draw], axes: Shape) -> Stack:
    members: dict[Any, list[int]] = defaultdict(list)
    for index, draw in enumerate(draws):
        members[structure_of(draw)].append(index)
    groups = []
    for indices in members.values():
        first = draws[indices[0]]
        varies = any(draws[index] is not first for index in indices)
        if varies:
            drawn = indices if _draws_members_only(first, False) else range(len(draws))
            chosen = (draws[index] if index in indices else first for index in drawn)
            first = jax.tree.map(_stack_numbers, *chosen)
        groups.append(Layers(first, tuple(indices), varies))
    return Stack(tuple(groups), axes)


def _one_layer(leaf: Param, draws: Sequence[Draw]) -> Draw:
    spec = spec_of(leaf)
    if len(draws) == 1:
        return draws[0]
    if fused := spec.fused:
        shares = tuple(fused.repeats * size for size in fused.sizes)
        blocks = Blocks(tuple(draws), fused.axis, shares)
        return blocks if fused.repeats == 1 else Interleaved(blocks, fused)
    axis, gates = spec.weight.block_axis, len(spec.gates)
    sizes = (spec.weight.shape[axis] // gates,) * gates
    rows = tuple(
        Blocks(tuple(draws[n : n + gates]), axis, sizes)
        for n in range(0, len(draws), gates)
    )
    if not spec.rows:
        return rows[0]
    assert spec.weight.in_axes
    return Blocks(rows, spec.weight.in_axes[0], tuple(size for _, size in spec.rows))


def assemble(leaf: Param, draws: Sequence[Draw]) -> Draw:
    """Joins one draw for each of `parts(leaf)`.

    A part's key depends only on its place, so a rule for one part changes no other.
    """
    if not stack_sizes(leaf):
        return _one_layer(leaf, draws)
    count = len(split(spec_of(leaf)))
    joined: dict[tuple[Draw, ...], Draw] = {}
    layers = []
    for start in range(0, len(draws), count):
        own = tuple(draws[start : start + count])
        if own not in joined:
            joined[own] = _one_layer(leaf, own)
        layers.append(joined[own])
    return _stack(layers, stack_axes_of(leaf))
