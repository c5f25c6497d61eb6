"""Zeroing what an optimizer remembers of the entries that a plan changes."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jinit._apply import placement
from jinit._apply.regions import changed_entries
from jinit._core.errors import bullets
from jinit._core.sharding import in_device_memory, is_offloaded
from jinit._display.warnings import warn
from jinit._frameworks.optax import MomentSearch
from jinit._frameworks.walk import PARAMETER, Keys
from jinit._jax.tracers import is_tracing
from jinit._model.tree import Tree
from jinit._rules.planned import PlannedLeaf


def namings_of(tree: Tree) -> list[dict[Keys, int]]:
    """The ways in which an optimizer's state may name the leaves, with their numbers.

    It may leave out keys that wrap all parameters, or wrap them in "params".
    """
    numbers = {
        keys: number
        for number, leaf in enumerate(tree.leaves)
        for keys in leaf.addresses
    }
    parameters = [
        keys for keys, n in numbers.items() if tree.leaves[n].purpose == PARAMETER
    ]
    levels = zip(*(keys[:-1] for keys in parameters), strict=False)
    common = itertools.takewhile(lambda names: len(set(names)) == 1, levels)
    shared = tuple(names[0] for names in common)
    unwrapped = [
        {keys[n:]: number for keys, number in numbers.items() if keys[:n] == shared[:n]}
        for n in range(1, len(shared) + 1)
    ]
    wrapped = {("params", *keys): number for keys, number in numbers.items()}
    return [numbers, *unwrapped, wrapped]


def _cleared(value: jax.Array, mask: np.ndarray) -> jax.Array:
    """A JAX array with zeros where `mask` is True, in the same kind of memory."""
    # With a constant mask, XLA would make plain zeros and forget their sharding.
    hidden, present = lax.optimization_barrier(mask), in_device_memory(value)
    result = jnp.where(hidden, jnp.zeros_like(present), present)
    if is_offloaded(value):
        return jax.device_put(result, jax.memory.Space.Host)  # type: ignore[no-any-return]
    return result


@functools.lru_cache(maxsize=64)
def _clearing(sharding: Any) -> Any:
    """`_cleared`, compiled to give this sharding."""
    return jax.jit(_cleared, out_shardings=sharding)


def _zeroed(value: Any, mask: np.ndarray) -> Any:
    """Any leaf with zeros where `mask` is True, placed as it was."""
    if isinstance(value, jax.ShapeDtypeStruct) or not mask.any():
        return value
    if not isinstance(value, jax.Array):
        return np.where(mask, np.zeros((), value.dtype), value)
    if is_tracing(value):
        return _cleared(value, mask)
    return _clearing(placement.own_sharding(value))(value, mask)


def _warn(message: str, places: Sequence[Keys]) -> None:
    if places:
        paths = ["/".join(keys) for keys in places]
        warn(f"plan.reset {message}:{bullets(paths, 5)}")


def reset_moments(
    state: Any, plans: Mapping[int, PlannedLeaf], namings: Sequence[Mapping[Keys, int]]
) -> Any:
    """`state` with zeroed moments for `plans`: the changing parameters, by number."""
    search = MomentSearch(state, namings)
    if not search.moments and (search.has_arrays or search.unplaced):
        raise ValueError(
            f"This state holds no copy of the parameters. It has arrays such as "
            f"{'/'.join(next(iter(search.unplaced), ()))!r}, and the plan's tree such "
            f"as {'/'.join(next(iter(namings[0])))!r}. Plan on the whole tree that the "
            "optimizer was made for. A state that is flattened can't be reset."
        )
    values, structure = jax.tree.flatten(state)
    masks = {number: changed_entries(planned) for number, planned in plans.items()}
    unknown, weights = list(search.unplaced), []
    for moment in search.moments:
        if moment.parameter not in plans:
            continue
        position, keys, value = moment.entry
        axes = moment.summarized_axes(plans[moment.parameter].param.shape)
        if not moment.starts_at_zero:
            weights.append(keys)
        elif axes is None:
            unknown.append(keys)
        else:
            # A number that also stands for entries which stay is still of use to those.
            values[position] = _zeroed(value, masks[moment.parameter].all(axes))
    _warn("leaves these alone, as it can't tell what they are moments of", unknown)
    _warn(
        "leaves these alone, as they hold weights or rates, and no moments. "
        "plan.apply with the same key refreshes a copy of the weights",
        weights,
    )
    return jax.tree.unflatten(structure, values)
