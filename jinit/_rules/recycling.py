"""The selector and the action behind `recipes.recycle`.

The user's masks are for units. A layer's `Wiring` says which unit each entry of each
parameter serves, which turns them into masks for `masked`.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jinit._core.arguments import fingerprint
from jinit._core.errors import bullets
from jinit._jax.tracers import is_traced
from jinit._params.param import Param, hidden_layers_of
from jinit._params.wiring import Wiring
from jinit._rules.actions import ActionLike, ModelView, PerParam, effective, keep
from jinit._rules.masking import is_all_false, masked, masked_over
from jinit._rules.selectors import Selector
from jinit._schemes.basic import zeros

_STARTS = {"bias": 0, "scale": 1}  # by role


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class WiredToUnits(Selector):
    """Selects the kernels that have masks, and all that serves their units."""

    masks: Mapping[str, Any]

    def __call__(self, param: Param) -> bool:
        hidden_layers = hidden_layers_of(param)
        if hidden_layers is not None:
            # Here a misspelt path is noticed too, though it would select nothing.
            _check_masks(self.masks, hidden_layers)
            if any(param.path in hidden_layers[path].neighbours for path in self.masks):
                return True
        return param.path in self.masks

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, WiredToUnits):
            return NotImplemented
        if is_traced(*self.masks.values(), *other.masks.values()):
            return self is other
        return fingerprint(dict(self.masks)) == fingerprint(dict(other.masks))

    def __hash__(self) -> int:
        return hash(frozenset(self.masks))

    def __repr__(self) -> str:
        return "<wired to the units>"


def _check_masks(masks: Mapping[str, Any], hidden_layers: Mapping[str, Wiring]) -> None:
    """Raises unless each mask fits a hidden layer whose units can be followed."""
    obstacles = []
    for path, mask in masks.items():
        if path not in hidden_layers:
            raise ValueError(
                f"recipes.recycle has a mask for {path!r}, which is not the kernel of "
                "a hidden dense or convolutional layer. Those are, as jinit.activity "
                "gives them:" + bullets(list(hidden_layers), 10)
            )
        wiring = hidden_layers[path]
        if mask.shape != wiring.shape:
            raise ValueError(
                f"The mask for {path!r} has the shape {mask.shape}, but its units "
                f"have the shape {wiring.shape}."
            )
        if wiring.obstacle and not is_all_false(mask):
            obstacles.append(f"Those of {path!r} {wiring.obstacle}.")
    if obstacles:
        raise ValueError(
            "recipes.recycle can't follow some units to the layers that read them, so "
            "it would change what the model computes. Give masks only where "
            "layers[path].recyclable is true." + bullets(obstacles, 10)
        )


def recycling_action(selector: WiredToUnits, init: ActionLike) -> PerParam:
    """The action for the parts that `selector` selects."""
    return PerParam(_recycled, "recycled units", (init,), _EntrySurvey(selector))


@dataclasses.dataclass(frozen=True)
class _EntrySurvey:
    """Calls `_entries_to_change`. Unlike a closure, it is equal by value."""

    selector: WiredToUnits

    def __call__(self, model: ModelView) -> "_Entries":
        return _entries_to_change(self.selector.masks, model)


class _Entries(NamedTuple):
    """By path, masks of the entries that serve the recycled units."""

    incoming: dict[str, Any]
    alongside: dict[str, Any]
    outgoing: dict[str, Any]


def _entries_to_change(masks: Mapping[str, Any], model: ModelView) -> _Entries:
    """Spreads the masks from the units to the entries of the parameters."""
    entries = _Entries({}, {}, {})
    for path, mask in masks.items():
        if is_all_false(mask):
            continue
        wiring = _wiring_of(path, model)
        entries.incoming[path] = _of_entries(mask, wiring.incoming)
        for other, units in wiring.alongside.items():
            earlier = entries.alongside.get(other, False)
            entries.alongside[other] = earlier | _of_entries(mask, units)
        for other, units in wiring.outgoing.items():
            earlier = entries.outgoing.get(other, False)
            entries.outgoing[other] = earlier | _of_entries(mask, units)
    return entries


def _wiring_of(path: str, model: ModelView) -> Wiring:
    """A kernel's wiring, or an error if the plan can't reach all that it names."""

    def hidden_layers_at(needed: str) -> Mapping[str, Wiring]:
        param = model.leaves.get(needed)
        hidden_layers = None if param is None else hidden_layers_of(param)
        if hidden_layers is None:
            raise ValueError(
                f"Recycling units of {path!r} changes {needed!r}, which the tree or "
                "layers= lacks. Pass the whole model, and all that describe returns."
            )
        return hidden_layers

    wiring = hidden_layers_at(path)[path]
    for neighbour in wiring.neighbours:
        hidden_layers_at(neighbour)
    return wiring


def _of_entries(mask: Any, units: np.ndarray) -> Any:
    """A mask of entries, from a mask of units and the unit of each entry."""
    numpy = jnp if is_traced(mask) else np
    # Entries of no unit have the number -1, which picks the appended False.
    return numpy.append(mask, False)[units]


def _recycled(part: Param, init: ActionLike, entries: _Entries) -> ActionLike:
    """The action for one part. A weight between two recycled units becomes 0."""
    path = part.path
    if path in entries.alongside and part.role in _STARTS:
        return masked(effective(part, _STARTS[part.role]), entries.alongside[path])
    if path in entries.incoming and path in entries.outgoing:
        redrawn = masked(init, entries.incoming[path])
        return masked_over(zeros, entries.outgoing[path], redrawn)
    if path in entries.incoming:
        return masked(init, entries.incoming[path])
    if path in entries.outgoing:
        return masked(zeros, entries.outgoing[path])
    return keep
