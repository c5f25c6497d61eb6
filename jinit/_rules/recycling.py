"""The selector and the action behind `recipes.recycle`.

The user gives a mask of units for each hidden kernel. Recycling a unit redraws its
*incoming* weights, restarts its bias and scale *alongside* them, and zeroes its
*outgoing* weights. A layer's `Wiring` says which unit each entry of those parameters
serves, which turns the masks of units into masks of entries, for `masked`.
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

_STARTS = {"bias": 0, "scale": 1}  # what these roles restart at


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


class _Entries(NamedTuple):
    """By path, masks of the entries that serve the recycled units."""

    incoming: dict[str, Any]
    alongside: dict[str, Any]
    outgoing: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class _EntrySurvey:
    """Spreads masks from units to entries. Unlike a closure, it is equal by value."""

    selector: WiredToUnits

    def __call__(self, model: ModelView) -> _Entries:
        entries = _Entries({}, {}, {})
        for path, mask in self.selector.masks.items():
            if is_all_false(mask):
                continue
            wiring = _hidden_layers_at(path, path, model)[path]
            for neighbour in wiring.neighbours:
                _hidden_layers_at(neighbour, path, model)  # raises if it is missing
            _add_masks(entries.incoming, mask, {path: wiring.incoming})
            _add_masks(entries.alongside, mask, wiring.alongside)
            _add_masks(entries.outgoing, mask, wiring.outgoing)
        return entries


def _hidden_layers_at(
    needed: str, kernel: str, model: ModelView
) -> Mapping[str, Wiring]:
    """The wirings, as known to a leaf that recycling the units of `kernel` changes."""
    param = model.leaves.get(needed)
    hidden_layers = None if param is None else hidden_layers_of(param)
    if hidden_layers is None:
        raise ValueError(
            f"Recycling units of {kernel!r} changes {needed!r}, which the tree or "
            "layers= lacks. Pass the whole model, and all that describe returns."
        )
    return hidden_layers


def _add_masks(
    masks: dict[str, Any], unit_mask: Any, units: Mapping[str, np.ndarray]
) -> None:
    """Marks the chosen units' entries in `masks`. `units` has each entry's unit."""
    numpy = jnp if is_traced(unit_mask) else np
    for path, unit_of_entry in units.items():
        # Entries of no unit have the number -1, which picks the appended False.
        chosen = numpy.append(unit_mask, False)[unit_of_entry]
        masks[path] = masks.get(path, False) | chosen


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
