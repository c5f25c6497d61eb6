"""Restarting what an optimizer remembers of the entries that a plan changes.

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
from jinit._core.sharding import in_device_memory, is_offloaded
from jinit._frameworks.optax import (
    Moment,
    MomentSearch,
    Naming,
    StateNode,
    is_rectified,
)
from jinit._frameworks.walk import PARAMETER, Keys
from jinit._jax.tracers import is_tracing
from jinit._model.tree import Tree
from jinit._rules.masking import is_all_false
from jinit._rules.planned import PlannedLeaf


class ModelOutline:
    """What `plan.reset` needs of the planned tree. It holds none of its arrays."""

    def __init__(self, tree: Tree) -> None:
        self._skeleton = tree.skeleton
        self._types = [(leaf.shape, leaf.dtype, leaf.purpose) for leaf in tree.leaves]
        self._numbers: dict[Keys, int] = {}
        self.parameter_keys: list[Keys] = []
        for number, leaf in enumerate(tree.leaves):
            self._numbers |= dict.fromkeys(leaf.addresses, number)
            if leaf.purpose == PARAMETER:
                self.parameter_keys += leaf.addresses

    def namings_at(self, state_keys: Keys) -> list[Naming]:
        """The ways in which the optimizer at these keys may name the leaves.

        It may wrap them in "params", or leave out keys that all its parameters share.
        Those may be a part of the tree that has the same first keys, such as "actor".
        """
        wrapped = {("params", *keys): n for keys, n in self._numbers.items()}
        namings: list[Naming] = [self._numbers, wrapped]
        for length in range(len(state_keys) + 1):
            shared = self._keys_shared_under(state_keys[:length])
            for count in range(max(length, 1), len(shared) + 1):
                namings.append(self._under(shared[:count]))
        return namings

    def _under(self, prefix: Keys) -> Naming:
        """The numbers of the leaves under `prefix`, by their remaining keys."""
        return {
            keys[len(prefix) :]: number
            for keys, number in self._numbers.items()
            if keys[: len(prefix)] == prefix
        }

    def _keys_shared_under(self, prefix: Keys) -> Keys:
        """The first keys that all the parameters under `prefix` have in common."""
        under = [keys for keys in self.parameter_keys if keys[: len(prefix)] == prefix]
        levels = zip(*(keys[:-1] for keys in under), strict=False)
        common = itertools.takewhile(lambda names: len(set(names)) == 1, levels)
        return tuple(names[0] for names in common)

    def blank_parameters(self) -> Any:
        """Zeros, in the tree that an optimizer of all parameters is given."""
        zeros = [
            jnp.zeros(shape, dtype) if purpose == PARAMETER else None
            for shape, dtype, purpose in self._types
        ]
        return self._skeleton.overlay(zeros, None)


class _FreshStates:
    """What new optimizers hold: the user's `fresh`, or a held `tx.init`."""

    def __init__(self, fresh: Any, model: ModelOutline) -> None:
        self._model = model
        self._given = None if fresh is None else _arrays_by_keys(fresh)
        self._made: dict[StateNode, dict[Keys, Any]] = {}

    def can_tell(self, moment: Moment) -> bool:
        """Whether there is a new state in which to look this moment up."""
        holder = _holder(moment)
        # An `nnx.Optimizer` has its `tx`, but not the weights.
        has_weights = hasattr(holder, "params") or moment.restart != "weights"
        return self._given is not None or (hasattr(holder, "tx") and has_weights)

    def value_of(self, moment: Moment) -> Any:
        """The array that a new state has in this moment's place."""
        arrays = self._init(moment) if self._given is None else self._given
        keys, shape = moment.array.keys, moment.array.value.shape
        # A new state lacks the keys of what holds the old one.
        for start in range(len(moment.field.keys)):
            if keys[start:] in arrays and arrays[keys[start:]].shape == shape:
                return arrays[keys[start:]]
        raise ValueError(
            f"A new state has no array of shape {shape} for {'/'.join(keys)!r}. Pass "
            "fresh=tx.init(params), with this very optimizer and the new parameters."
        )

    def _init(self, moment: Moment) -> dict[Keys, Any]:
        if moment.optimizer not in self._made:
            holder = _holder(moment)
            params = getattr(holder, "params", None)
            if params is None:
                params = self._model.blank_parameters()
            self._made[moment.optimizer] = _arrays_by_keys(holder.tx.init(params))
        return self._made[moment.optimizer]


def _holder(moment: Moment) -> Any:
    """What holds the moment's optimizer state, such as a `TrainState`. Or None."""
    parent = moment.optimizer.parent
    return parent.value if parent else None


def _arrays_by_keys(state: Any) -> dict[Keys, Any]:
    return {array.keys: array.value for array in StateNode(state).arrays}


def reset_moments(
    state: Any, fresh: Any, plans: Mapping[int, PlannedLeaf], model: ModelOutline
) -> Any:
    """`state`, restarted for `plans`: the changing parameters, by their numbers."""
    search = MomentSearch(state, model.namings_at)
    moments = [moment for moment in search.moments if moment.parameter in plans]
    fresh_states = _FreshStates(fresh, model)
    _check_is_state(search, model)
    _check_one_optimizer_each(moments)
    _check_needs_no_warm_up(moments)
    for moment in moments:
        _check_can_restart(moment, plans[moment.parameter], fresh_states)
    starts = [_start_of(moment, fresh_states) for moment in moments]

    values, structure = jax.tree.flatten(state)
    masks = {number: changed_entries(planned) for number, planned in plans.items()}
    for moment, start in zip(moments, starts, strict=True):
        axes = moment.summarized_axes(plans[moment.parameter].param.shape)
        # A number that also stands for entries which stay is still of use to those.
        mask = masks[moment.parameter].all(axes)
        values[moment.array.position] = _restarted(moment, mask, start)
    return jax.tree.unflatten(structure, values)


def _check_is_state(search: MomentSearch, model: ModelOutline) -> None:
    """Raises unless what was searched is an optimizer's state for this model."""
    if search.holds_model and not search.moments:
        raise ValueError(
            "This is the model, or a tree like it. plan.reset takes its optimizer's "
            "state, and plan.apply(key, model) the weights. Give a bare tree of "
            "momenta a name: {'momentum': tree}."
        )
    if search.unplaced:
        paths = ["/".join(keys) for keys in search.unplaced]
        example = "/".join(next(iter(model.parameter_keys), ()))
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
    holders = {moment.optimizer: _holder(moment) for moment in moments}
    if any(is_rectified(getattr(holder, "tx", None)) for holder in holders.values()):
        raise ValueError(
            "RAdam warms up by a step count that all entries share, and that can't "
            "restart for some. Start a new state with tx.init(params)."
        )


def _check_can_restart(moment: Moment, plan: PlannedLeaf, fresh: _FreshStates) -> None:
    path = "/".join(moment.array.keys)
    if moment.shared_fields:
        raise ValueError(
            f"This optimizer's {moment.shared_fields[0]!r} is for all entries at once, "
            "and can't restart for some. Start a new state with tx.init(params)."
        )
    if moment.summarized_axes(plan.param.shape) is None:
        raise ValueError(
            f"{path!r} has the shape {moment.array.value.shape}, which doesn't fit its "
            f"parameter's {plan.param.shape}. Start a new state with tx.init(params)."
        )
    if moment.field.keys == ("ema",):
        raise ValueError(
            "By itself, optax.ema averages weights, which must not restart at zero. "
            "Give it the new ones: state._replace(ema=plan.apply(key, state.ema))."
        )
    if moment.restart in ("fresh", "weights") and not fresh.can_tell(moment):
        raise ValueError(
            f"Only a new state tells how {path!r} starts. Pass fresh=tx.init(params), "
            "with the new parameters. If it is no part of an optimizer, leave it out."
        )


def _start_of(moment: Moment, fresh: _FreshStates) -> Any:
    """What the changed entries become. None stands for a typical value of the leaf."""
    if moment.restart == "typical":
        return None
    if moment.restart != "zero" and fresh.can_tell(moment):
        return fresh.value_of(moment)
    return np.zeros((), moment.array.value.dtype)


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
