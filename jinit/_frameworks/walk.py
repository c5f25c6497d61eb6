"""The terms in which an adapter shows what a node of a tree holds."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final, Literal, NamedTuple, Protocol, TypeAlias

import jax
import numpy as np
from jax.sharding import Mesh, Sharding

# Rules set parameters, running statistics follow a copy, and the rest is left alone.
Purpose: TypeAlias = Literal["parameter", "statistic", "other"]
PARAMETER: Final = "parameter"
STATISTIC: Final = "statistic"
OTHER: Final = "other"

Keys: TypeAlias = tuple[str, ...]
# The sharding that a leaf's metadata asks for, given the mesh in force.
Partitioning: TypeAlias = Callable[[Mesh | None], Sharding | None]


def is_array(value: object) -> bool:
    return isinstance(value, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


class Child(NamedTuple):
    """What a container makes of one child."""

    purpose: Purpose | None
    is_named: bool = True  # adds a segment to the path
    is_addressed: bool = True  # is a level in a tree of shardings


class Place(NamedTuple):
    """Where a node is, and what the nodes above it have said."""

    address: Keys = ()  # as stored
    names: Keys = ()  # without wrappers
    purpose: Purpose | None = None  # None: nothing above has decided
    partitioning: Partitioning | None = None
    module: Any = None
    boxes_parameters: bool = False  # so a bare array here is no parameter

    def down(self, key: str) -> "Place":
        return self._replace(address=(*self.address, key), names=(*self.names, key))


@dataclasses.dataclass
class Filling:
    """The values with which a tree is rebuilt, one for each leaf."""

    values: Sequence[Any]
    is_overlay: bool = False  # plain values, shaped as an optimizer sees the tree
    default: Any = None  # an overlay's value for what is no array
    built: dict[int, Any] = dataclasses.field(default_factory=dict)  # shared nodes


Builder: TypeAlias = Callable[[Filling], Any]


class Walk(Protocol):
    """One pass over a tree. Visiting a node gives the function that rebuilds it."""

    def visit(self, node: Any, place: Place) -> Builder:
        """Any node, by its own library's adapter if it has one."""

    def visit_children(
        self, node: Any, place: Place, special: Mapping[str, Child] | Child
    ) -> Builder:
        """A pytree node. `special` holds for the children that it names, or for all."""

    def enter(self, module: Any, place: Place) -> Place:
        """Notes a module that holds its parameters."""

    def add(self, array: Any, place: Place, tie: object = None) -> int:
        """The number of an array's leaf. Arrays with an equal `tie` are one leaf."""

    def stand_in(self, value: Any) -> Any:
        """A token for an array, which is one leaf wherever it is then visited."""

    def expect(self, token: object, names: Keys, start: float) -> None:
        """Names a layer's running statistic, which is stored apart from the layer."""

    def supply(self, token: object, address: Keys) -> None:
        """Says where the statistic is stored that is expected under `token`."""
