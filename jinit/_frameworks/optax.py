"""Where an optimizer's state holds copies of the parameters, by Optax's customs.

Optax is not imported, so a hand-written or a restored state is read alike.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jinit._core.geometry import Shape, without_axes
from jinit._frameworks.registry import is_box
from jinit._frameworks.walk import Keys, is_array
from jinit._params.paths import key_name
from jinit._random.precision import kind_of

# Schedule-free, DoG, Prodigy, MADGRAD, Mechanic, COCOB and SAM keep weights in these,
# and Rprop its rates. Zeros there would undo the new values, or freeze them.
_NO_MOMENTS = {
    "z",
    "init_params",
    "params0",
    "x0",
    "init_particles",
    "cache",
    "step_sizes",
}
# A "b1" among hyperparameters is no bias, and Muon's coefficients are constants.
_SETTINGS = {"hyperparams", "hyperparams_states", "ns_coeffs"}


class StateArray(NamedTuple):
    """An array of the state."""

    position: int  # among the state's leaves
    keys: Keys
    value: Any


class Moment(NamedTuple):
    """An array of the state that belongs to one parameter."""

    entry: StateArray
    parameter: int
    field: str  # the name of the copy that it is in
    suffix: Keys  # its place below the parameter's, where there are several

    @property
    def starts_at_zero(self) -> bool:
        return self.field not in _NO_MOMENTS

    def summarized_axes(self, shape: Shape) -> Shape | None:
        """Which of the parameter's axes this has no entries for. None if unknown."""
        stored, axes = tuple(self.entry.value.shape), tuple(range(len(shape)))
        if stored[len(stored) - len(shape) :] == shape:  # perhaps after a history axis
            return ()
        if stored in ((), (1,)):  # one number for the leaf, or Adafactor's placeholder
            return axes
        gone = axes
        if self.field in ("v_row", "v_col") and len(shape) > 1:
            gone = (int(np.argsort(shape)[-1 if self.field == "v_row" else -2]),)
        elif len(self.suffix) == 1:  # SM3 has a vector for each axis
            gone = tuple(axis for axis in axes if str(axis) != self.suffix[0])
        return gone if without_axes(shape, gone) == stored else None


class _StateNode:
    """A node of the state, with what is below it."""

    def __init__(self, value: Any, keys: Keys, positions: Iterator[int]) -> None:
        self.keys, self.children = keys, []
        self.is_optax = type(value).__module__.partition(".")[0] == "optax"
        self.is_record = self.is_optax or hasattr(value, "_fields")
        self.entries: list[StateArray] = []
        below = jax.tree.leaves_with_path(value, lambda child: child is not value)
        for path, child in below:
            if not path:
                position = next(positions)
                if is_array(value) and kind_of(value.dtype) in ("f", "c"):
                    self.entries.append(StateArray(position, keys, value))
                continue
            is_wrapper = is_box(value) and len(below) == 1
            node = _StateNode(
                child, keys if is_wrapper else (*keys, key_name(path[0])), positions
            )
            self.children.append(node)
            self.entries += node.entries
        self.has_state: bool = self.is_optax or any(
            child.has_state for child in self.children
        )
        # Optax puts empty nodes into a copy, in place of what a mask leaves out.
        self.has_moments: bool = (self.is_optax and bool(self.entries)) or any(
            child.has_moments for child in self.children
        )

    @property
    def name(self) -> str:
        return self.keys[-1] if self.keys else ""


class MomentSearch:
    """Finds the moments in a state, or in a tree that holds one.

    Args:
        state: Any tree.
        namings: The ways in which a copy may name the arrays of the model, each from
            an array's keys to its number.
    """

    def __init__(self, state: Any, namings: Sequence[Mapping[Keys, int]]) -> None:
        self._namings = namings
        self.moments: list[Moment] = []
        self.unplaced: list[Keys] = []  # arrays that may be moments, but of what?
        root = _StateNode(state, (), iter(range(len(jax.tree.leaves(state)))))
        self.has_arrays = False  # whether the optimizer holds anything but scalars
        for node in self._states(root):
            self.has_arrays |= any(np.ndim(entry.value) for entry in node.entries)
            self._visit(node, None)

    def _states(
        self, node: _StateNode, is_beside: bool = False
    ) -> Iterator[_StateNode]:
        """The optimizers' own states, without the weights that are stored beside."""
        named = [child for child in node.children if child.name == "opt_state"]
        is_state = not node.has_state and (node.is_record or not is_beside)
        if node.is_optax or (is_state and not named):
            yield node
        elif named:
            yield from named
        elif not node.has_state:
            self.unplaced += [
                entry.keys for entry in node.entries if np.ndim(entry.value)
            ]
        else:
            for child in node.children:
                if child.has_state or child.name not in ("params", "model"):
                    yield from self._states(child, True)

    def _visit(self, node: _StateNode, holder: _StateNode | None) -> None:
        """Finds the copies of the parameters under `node`.

        `holder` is the nearest state above, each of whose fields may be a copy.
        """
        if not node.entries or (holder and node.name in _SETTINGS):
            return
        is_field = holder is not None and node in holder.children
        if not node.has_moments and (is_field or not (holder and holder.is_optax)):
            moments = max(
                (self._match(node, naming, is_field) for naming in self._namings),
                key=len,
            )
            if len(moments) == len(node.entries) or (moments and is_field):
                self.moments += moments
                self._note_unplaced(node, {moment.entry.position for moment in moments})
                return
        if not node.children:
            self._note_unplaced(node, ())
        for child in node.children:
            self._visit(child, node if node.is_record else holder)

    def _note_unplaced(self, node: _StateNode, placed: Collection[int]) -> None:
        """Notes the arrays under `node`, except scalars and the positions `placed`."""
        self.unplaced += [
            entry.keys
            for entry in node.entries
            if entry.position not in placed and np.ndim(entry.value)
        ]

    @staticmethod
    def _match(
        node: _StateNode, naming: Mapping[Keys, int], is_field: bool
    ) -> list[Moment]:
        """The arrays under `node` whose keys from there are those of a parameter."""
        moments = []
        for entry in node.entries:
            keys = entry.keys[len(node.keys) :]
            if keys in naming:
                moments.append(Moment(entry, naming[keys], node.name, ()))
            elif is_field and keys and keys[-1].isdigit() and keys[:-1] in naming:
                moments.append(Moment(entry, naming[keys[:-1]], node.name, keys[-1:]))
        return moments
