"""What an optimizer's state holds of each parameter, by Optax's customs.

A state is a tree of records, such as Adam's `(count, mu, nu)`. Some of their fields
are trees like the parameters. The name of such a field says how it starts. Optax is not
imported, so a hand-written or a restored state is read alike.
"""

import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from jinit._core.geometry import Shape, without_axes
from jinit._frameworks.registry import is_box
from jinit._frameworks.walk import Keys, is_array
from jinit._params.paths import children_of
from jinit._random.precision import kind_of

# Maps the keys by which a state may know an array of the model to that array's number.
Naming: TypeAlias = Mapping[Keys, int]
# "fresh" is what only a new state can tell, and "weights" are the new parameters.
Restart: TypeAlias = Literal["zero", "usually zero", "typical", "fresh", "weights"]

_RESTARTS: dict[Restart, str] = {
    "zero": "mu m m1 m2 trace momentum velocity exp_avg ema g e_g e_x acc_grads "
    "avg_grad prev_updates previous_gradient",
    # These are corrected by a step count that all entries share, and that goes on.
    "typical": "nu nu_max v v_row v_col n exp_avg_sq grad_sum_sq",
    "weights": "z init_params params0 x0 init_particles cache",
}
_RESTART_BY_FIELD = {
    field: restart for restart, fields in _RESTARTS.items() for field in fields.split()
}
# What an optimizer has learned of all parameters together: a step size, a model of the
# loss, or a subspace. It is no longer true after a part is redrawn.
_SHARED_FIELDS = {
    "estim_lr",
    "estim_sq_dist",
    "max_dist",
    "barf",
    "weights_memory",
    "projector",
    "grad",
}
# A "b1" among hyperparameters is no bias, and Muon's coefficients are constants.
_SETTINGS = {"hyperparams", "hyperparams_states", "ns_coeffs"}
_MODEL_FIELDS = ("params", "model")


def is_rectified(tx: Any) -> bool:
    """Whether an optimizer has RAdam in it, whose state looks just like Adam's.

    An optimizer is a pair of functions, which close over those that it is made of.
    """
    seen_ids, pending = set(), [tx]
    while pending:
        piece = pending.pop()
        if id(piece) in seen_ids:
            continue
        seen_ids.add(id(piece))
        if isinstance(piece, tuple | list):
            pending += piece
        elif isinstance(piece, dict):
            pending += piece.values()
        elif inspect.ismethod(piece):
            pending.append(piece.__self__)
        elif type(piece).__name__ == "MultiSteps":
            pending.append(vars(piece))
        elif inspect.isfunction(piece) and str(piece.__module__).startswith("optax."):
            if piece.__qualname__.partition(".")[0] in ("radam", "scale_by_radam"):
                return True
            pending += inspect.getclosurevars(piece).nonlocals.values()
    return False


class StateArray(NamedTuple):
    """A floating-point array of the state."""

    position: int  # among the state's leaves
    keys: Keys
    value: Any


class StateNode:
    """A node of the state, with its children and all the arrays under it.

    Attributes:
        is_record: Whether it has fields, as a named tuple or an Optax state does.
        holds_optax: Whether it is one of Optax's nodes, or has one under it.
        holds_records: The same, but only for Optax's nodes that hold arrays.
    """

    def __init__(
        self,
        value: Any,
        keys: Keys = (),
        parent: "StateNode | None" = None,
        positions: Iterator[int] | None = None,
    ) -> None:
        positions = positions or itertools.count()
        self.value, self.keys, self.parent = value, keys, parent
        self.is_optax = type(value).__module__.partition(".")[0] == "optax"
        self.is_record = self.is_optax or hasattr(value, "_fields")
        self.children: list[StateNode] = []
        self.arrays: list[StateArray] = []
        children = children_of(value)
        if children is None:
            position = next(positions)
            if is_array(value) and kind_of(value.dtype) in ("f", "c"):
                self.arrays.append(StateArray(position, keys, value))
        # A box around one array adds nothing to its keys.
        is_wrapper = len(children or ()) == 1 and is_box(value)
        for name, child in children or ():
            child_keys = keys if is_wrapper else (*keys, name)
            self.children.append(StateNode(child, child_keys, self, positions))
            self.arrays += self.children[-1].arrays
        self.holds_optax: bool = self.is_optax or any(
            child.holds_optax for child in self.children
        )
        # Optax puts empty nodes into a field, in place of what a mask leaves out.
        self.holds_records: bool = (self.is_optax and bool(self.arrays)) or any(
            child.holds_records for child in self.children
        )

    @property
    def name(self) -> str:
        return self.keys[-1] if self.keys else ""

    @property
    def siblings(self) -> dict[str, "StateNode"]:
        """The fields of the record that this is a field of, itself included."""
        fields = self.parent.children if self.parent else []
        return {field.name: field for field in fields}


class Moment(NamedTuple):
    """An array of the state that belongs to one parameter."""

    array: StateArray
    parameter: int  # the number of its leaf in the model
    field: StateNode  # the tree like the parameters that it is in
    suffix: Keys  # its place below the parameter's, where there are several
    optimizer: StateNode  # the state that it is in

    @property
    def restart(self) -> Restart:
        """What an entry must become, to go on as under a new optimizer."""
        name, fields = self.field.name, self.field.siblings
        if name == "nu" and "count" not in fields:
            return "usually zero"  # RMSProp has an option to start it elsewhere.
        if name == "v" and "n" in fields:
            return "zero"  # Adan's mean of the gradient's differences
        return _RESTART_BY_FIELD.get(name, "fresh")

    @property
    def holder(self) -> Any:
        """What holds its optimizer's state, such as a `TrainState`. Or None."""
        parent = self.optimizer.parent
        return parent.value if parent else None

    @property
    def shared_fields(self) -> list[str]:
        """The fields beside it that can't restart for some entries alone."""
        return sorted(_SHARED_FIELDS & self.field.siblings.keys())

    @property
    def centre(self) -> Any:
        """For AdaBelief's variance, the mean that it is taken around. Else None."""
        record = self.field.parent
        if record is None or "Belief" not in type(record.value).__name__:
            return None
        place = self.array.position - self.field.arrays[0].position
        return self.field.siblings["mu"].arrays[place].value

    def summarized_axes(self, shape: Shape) -> Shape | None:
        """Which of the parameter's axes this has no entries for. None if unknown."""
        stored, axes = tuple(self.array.value.shape), tuple(range(len(shape)))
        if stored == shape:
            return ()
        if stored in ((), (1,)):  # one number for the leaf, or Adafactor's placeholder
            return axes
        gone = axes
        if self.field.name in ("v_row", "v_col") and len(shape) > 1:
            by_size = np.argsort(shape).tolist()
            gone = (by_size[-1] if self.field.name == "v_row" else by_size[-2],)
        elif len(self.suffix) == 1:  # SM3 has a vector for each axis
            gone = tuple(axis for axis in axes if str(axis) != self.suffix[0])
        return gone if without_axes(shape, gone) == stored else None


class MomentSearch:
    """Finds the moments in a state, or in a tree that holds one or several.

    Args:
        state: Any tree.
        namings_at: For the keys of an optimizer's state, the ways in which it may name
            the arrays of the model.

    Attributes:
        moments: What was found.
        unplaced: The keys of arrays that may be moments, but of no known parameter.
        holds_model: Whether the parameters themselves were found, outside a record.
    """

    def __init__(
        self, state: Any, namings_at: Callable[[Keys], Sequence[Naming]]
    ) -> None:
        self.moments: list[Moment] = []
        self.unplaced: list[Keys] = []
        self.holds_model = False
        for optimizer in self._optimizers(StateNode(state)):
            self._optimizer, self._namings = optimizer, namings_at(optimizer.keys)
            self._visit(optimizer, None)

    def _optimizers(self, node: StateNode) -> Iterator[StateNode]:
        """The optimizers' own states, without the weights that are stored beside."""
        named = [child for child in node.children if child.name == "opt_state"]
        if node.is_optax:
            yield node
        elif named:
            yield from named
        elif node.holds_optax:
            for child in node.children:
                if child.holds_optax or child.name not in _MODEL_FIELDS:
                    yield from self._optimizers(child)
        else:  # a hand-written state
            yield node

    def _visit(self, node: StateNode, record: StateNode | None) -> None:
        """Finds the moments under `node`. `record` is the nearest one above it."""
        if not node.arrays or (record and node.name in _SETTINGS):
            return
        is_field = record is not None and node.parent is record
        is_in_optax = record is not None and record.is_optax
        if not node.holds_records and (is_field or not is_in_optax):
            by_naming = [
                self._match(node, naming, is_field) for naming in self._namings
            ]
            moments = max(by_naming, key=len)
            if len(moments) == len(node.arrays) or (moments and is_field):
                self._add(node, moments, is_in_optax)
                return
        if not node.children:
            self._add(node, [], is_in_optax)
        for child in node.children:
            self._visit(child, node if node.is_record else record)

    def _add(self, node: StateNode, moments: list[Moment], is_in_optax: bool) -> None:
        """Notes a node's moments, and as unplaced its other arrays, but no scalars."""
        if moments and not is_in_optax and node.name in ("", *_MODEL_FIELDS):
            self.holds_model = True
            return
        self.moments += moments
        placed = {moment.array.position for moment in moments}
        for array in node.arrays:
            if array.position not in placed and array.value.shape:
                self.unplaced.append(array.keys)

    def _match(self, node: StateNode, naming: Naming, is_field: bool) -> list[Moment]:
        """The arrays under `node` whose keys from there are those of a parameter."""
        moments = []
        for array in node.arrays:
            keys, suffix = array.keys[len(node.keys) :], array.keys[:0]
            if keys not in naming and is_field and keys and keys[-1].isdigit():
                keys, suffix = keys[:-1], keys[-1:]
            if keys in naming:
                moments.append(
                    Moment(array, naming[keys], node, suffix, self._optimizer)
                )
        return moments
