"""Restarting what an optimizer remembers of the entries that a plan changes.

A *moment* is any array of an optimizer's state that belongs to one parameter, such as
Adam's `mu` and `nu` for one kernel. `_frameworks.optax` finds them.

Most of a state can simply go back to its first value. The step count can't, as all
entries share it. With an old count Adam no longer corrects a second moment that starts
at zero, and its steps would be several times too large. So that moment gets the mean of
its leaf instead.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jinit._apply import placement
from jinit._apply.regions import changed_entries
from jinit._core.errors import bullets
from jinit._core.geometry import Shape
from jinit._core.sharding import in_device_memory, is_offloaded
from jinit._frameworks.optax import (
    Moment,
    MomentSearch,
    Naming,
    StateNode,
    is_rectified,
)
from jinit._frameworks.walk import Keys
from jinit._jax.tracers import is_tracing
from jinit._model.tree import Tree
from jinit._rules.masking import is_all_false
from jinit._rules.planned import PlannedLeaf


def reset_moments(
    state: Any, fresh: Any, plans: Mapping[int, PlannedLeaf], model: Tree
) -> Any:
    """`state`, restarted where `plans` change the parameters of `model`.

    `fresh` is a new state of the same optimizer, or None.
    """
    masks = {
        number: changed_entries(planned)
        for number, planned in plans.items()
        if planned.draw is not None and not planned.is_statistic
    }
    search = MomentSearch(state, functools.partial(_namings, model))
    moments = [moment for moment in search.moments if moment.parameter in masks]
    _check_is_state(search, model)
    _check_one_optimizer_each(moments)
    _check_needs_no_warm_up(moments)
    for moment in moments:
        _check_can_restart(moment, model.leaves[moment.parameter].shape)

    starts = _Starts(fresh, model)
    values, structure = jax.tree.flatten(state)
    for moment in moments:
        axes = moment.summarized_axes(model.leaves[moment.parameter].shape)
        # A number that also stands for entries which stay is still of use to those.
        mask = masks[moment.parameter].all(axes)
        values[moment.array.position] = _restarted(moment, mask, starts.of(moment))
    return jax.tree.unflatten(structure, values)


def _namings(model: Tree, state_keys: Keys) -> list[Naming]:
    """The ways in which the optimizer at these keys may name the model's leaves.

    It may wrap them in "params", or leave out first keys that all its parameters share.
    At ("actor", "opt_state"), its parameters may be only those under "actor".
    """
    numbers: dict[Keys, int] = {}
    for number, leaf in enumerate(model.leaves):
        numbers |= dict.fromkeys(leaf.addresses, number)
    wrapped = {("params", *keys): number for keys, number in numbers.items()}
    namings: list[Naming] = [numbers, wrapped]
    for length in range(len(state_keys) + 1):
        shared = _keys_shared_under(model, state_keys[:length])
        for count in range(max(length, 1), len(shared) + 1):
            under = [keys for keys in numbers if keys[:count] == shared[:count]]
            namings.append({keys[count:]: numbers[keys] for keys in under})
    return namings


def _keys_shared_under(model: Tree, prefix: Keys) -> Keys:
    """The first keys that all the parameters under `prefix` have in common."""
    addresses = itertools.chain(*(leaf.addresses for leaf in model.parameters))
    modules = [keys[:-1] for keys in addresses if keys[: len(prefix)] == prefix]
    levels = zip(*modules, strict=False)
    common = itertools.takewhile(lambda names: len(set(names)) == 1, levels)
    return tuple(names[0] for names in common)


class _Starts:
    """Finds what the changed entries of each moment become."""

    def __init__(self, fresh: Any, model: Tree) -> None:
        self._fresh, self._model = fresh, model
        self._new_arrays: dict[StateNode, dict[Keys, Any]] = {}  # by optimizer

    def of(self, moment: Moment) -> Any:
        """An array or a number. None stands for a typical value of the moment."""
        if moment.restart == "typical":
            return None
        # An `nnx.Optimizer` has its `tx`, but not the weights.
        lacks_weights = moment.restart == "weights" and not hasattr(
            moment.holder, "params"
        )
        can_init = hasattr(moment.holder, "tx") and not lacks_weights
        if moment.restart != "zero" and (can_init or self._fresh is not None):
            return self._in_new_state(moment)
        if moment.restart in ("fresh", "weights"):
            raise ValueError(
                f"Only a new state tells how {'/'.join(moment.array.keys)!r} starts. "
                "Pass fresh=tx.init(params), with the new parameters. If it is no part "
                "of an optimizer, leave it out."
            )
        return np.zeros((), moment.array.value.dtype)

    def _in_new_state(self, moment: Moment) -> Any:
        """The array that a new state has in this moment's place."""
        if moment.optimizer not in self._new_arrays:
            state = StateNode(self._new_state(moment.holder))
            by_keys = {array.keys: array.value for array in state.arrays}
            self._new_arrays[moment.optimizer] = by_keys
        arrays = self._new_arrays[moment.optimizer]
        keys, shape = moment.array.keys, moment.array.value.shape
        # A new state lacks the keys of what holds the old one.
        for start in range(len(moment.field.keys)):
            if keys[start:] in arrays and arrays[keys[start:]].shape == shape:
                return arrays[keys[start:]]
        raise ValueError(
            f"A new state has no array of shape {shape} for {'/'.join(keys)!r}. Pass "
            "fresh=tx.init(params), with this very optimizer and the new parameters."
        )

    def _new_state(self, holder: Any) -> Any:
        """The user's new state, or else `tx.init` of the holder's weights or zeros."""
        if self._fresh is not None:
            return self._fresh
        params = getattr(holder, "params", None)
        if params is None:
            zeros: list[Any] = [None] * len(self._model.leaves)
            for number, leaf in self._model.numbered_parameters:
                zeros[number] = jnp.zeros(leaf.shape, leaf.dtype)
            params = self._model.skeleton.overlay(zeros, None)
        return holder.tx.init(params)


def _check_is_state(search: MomentSearch, model: Tree) -> None:
    """Raises unless what was searched is an optimizer's state for this model."""
    if search.holds_model and not search.moments:
        raise ValueError(
            "This is the model, or a tree like it. plan.reset takes its optimizer's "
            "state, and plan.apply(key, model) the weights. Give a bare tree of "
            "momenta a name: {'momentum': tree}."
        )
    if search.unplaced:
        paths = ["/".join(keys) for keys in search.unplaced]
        example = next(("/".join(leaf.addresses[0]) for leaf in model.parameters), "")
        raise ValueError(
            f"These arrays fit no parameter, such as {example!r}:{bullets(paths, 5)}\n"
            "Plan on the whole tree that the optimizer was made for. If it is "
            "flattened, or they are its own, start a new state with tx.init(params)."
        )


def _check_one_optimizer_each(moments: Sequence[Moment]) -> None:
    """Raises if two train states fit one parameter, as an actor's and a critic's."""
    owners: dict[int, set[Keys]] = defaultdict(set)
    for moment in moments:
        if moment.optimizer.name == "opt_state":
            owners[moment.parameter].add(moment.optimizer.keys)
    for keys in owners.values():
        if len(keys) > 1:
            names = " and ".join(sorted(map("/".join, keys)))
            raise ValueError(
                f"{names} both fit the planned tree. Pass only the one that is meant, "
                "or plan on the tree that holds them all."
            )


def _check_needs_no_warm_up(moments: Sequence[Moment]) -> None:
    """Raises for RAdam, if the state comes with the `tx` that shows it."""
    holders = {moment.optimizer: moment.holder for moment in moments}
    if any(is_rectified(getattr(holder, "tx", None)) for holder in holders.values()):
        raise ValueError(
            "RAdam warms up by a step count that all entries share, and that can't "
            "restart for some. Start a new state with tx.init(params)."
        )


def _check_can_restart(moment: Moment, shape: Shape) -> None:
    """Raises unless the moment can restart for some entries of its parameter."""
    path = "/".join(moment.array.keys)
    if moment.shared_fields:
        raise ValueError(
            f"This optimizer's {moment.shared_fields[0]!r} is for all entries at once, "
            "and can't restart for some. Start a new state with tx.init(params)."
        )
    if moment.summarized_axes(shape) is None:
        raise ValueError(
            f"{path!r} has the shape {moment.array.value.shape}, which doesn't fit its "
            f"parameter's {shape}. Start a new state with tx.init(params)."
        )
    if moment.field.keys == ("ema",):
        raise ValueError(
            "By itself, optax.ema averages weights, which must not restart at zero. "
            "Give it the new ones: state._replace(ema=plan.apply(key, state.ema))."
        )


def _restarted(moment: Moment, mask: Any, start: Any) -> Any:
    """The moment's array with `start` where `mask` is True, placed as it was."""
    value = moment.array.value
    if isinstance(value, jax.ShapeDtypeStruct) or is_all_false(mask):
        return value
    arguments = (value, mask, start, moment.centre)
    if is_tracing(*arguments):
        return _select(*arguments)
    if not isinstance(value, jax.Array):
        start = _typical(value, moment.centre) if start is None else start
        return np.where(mask, start, value).astype(value.dtype)
    return _compiled_select(placement.own_sharding(value))(*arguments)


def _typical(second_moment: Any, centre: Any) -> Any:
    """The mean of a second moment, taken around zero if it is around a `centre`."""
    if centre is None:
        return second_moment.mean()
    return (second_moment + abs(centre) ** 2).mean()


def _select(value: Any, mask: Any, start: Any, centre: Any) -> Any:
    """`start` where `mask` is True and else `value`, in the same kind of memory."""
    present, start, centre = jax.tree.map(in_device_memory, (value, start, centre))
    if start is None:
        start = _typical(present, centre)
    # With a constant mask, XLA would make plain zeros and forget their sharding.
    hidden = lax.optimization_barrier(mask)
    result = jnp.where(hidden, jnp.asarray(start).astype(present.dtype), present)
    if is_offloaded(value):
        return jax.device_put(result, jax.memory.Space.Host)
    return result


@functools.lru_cache(maxsize=64)
def _compiled_select(sharding: Any) -> Any:
    """`_select`, compiled to give this sharding."""
    return jax.jit(_select, out_shardings=sharding)
