"""The terms in which an adapter shows what a node of a tree holds.

A model is taken apart in one pass from its root down. Each array is noted as a leaf,
and visiting any node returns a `Builder`: a function that makes that node again around
new values. The pass hands a library's own nodes to that library's adapter, which calls
back into the `TreeVisitor` for what is inside them.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Final, Literal, NamedTuple, Protocol, TypeAlias

import jax
import numpy as np
from jax.sharding import Mesh, Sharding

# Rules set parameters. The other arrays follow a copy, and statistics can restart.
Purpose: TypeAlias = Literal["parameter", "statistic", "other"]
PARAMETER: Final = "parameter"
STATISTIC: Final = "statistic"
OTHER: Final = "other"

Keys: TypeAlias = tuple[str, ...]
# The sharding that a leaf's metadata asks for, given the mesh in force.
Partitioning: TypeAlias = Callable[[Mesh | None], Sharding | None]


def is_array(value: object) -> bool:
    """Whether this is an array of JAX or NumPy, or the shape and dtype of one."""
    return isinstance(value, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


class ChildKind(NamedTuple):
    """What a container's child is for, and whether its key counts in paths."""

    purpose: Purpose | None
    is_named: bool = True  # its key is in the path, unlike Linen's "params"
    is_addressed: bool = True  # its key is a level in a tree of shardings
    is_transient: bool = False  # as in `NodePosition`


class NodePosition(NamedTuple):
    """Where a node is in its tree, and what the nodes above it have said of it."""

    address: Keys = ()  # the keys that lead to it, as stored
    names: Keys = ()  # those of them that make up its path
    purpose: Purpose | None = None  # None: nothing above has decided
    partitioning: Partitioning | None = None
    module: Any = None  # the nearest one above
    boxes_parameters: bool = False  # as an NNX State does, so a bare array is none
    # No part of what the model has learned: a random stream, a cache, an optimizer.
    is_transient: bool = False

    def child(self, key: str) -> "NodePosition":
        """The position one level down, under `key`."""
        return self._replace(address=(*self.address, key), names=(*self.names, key))


@dataclasses.dataclass
class LeafValues:
    """The values around which a tree is built again, one for each leaf."""

    values: Sequence[Any]
    # An overlay holds plain values, and is shaped as an optimizer sees the tree.
    is_overlay: bool = False
    default: Any = None  # an overlay's value for what is no array
    # A node that the tree holds twice is built once, and kept here by its old id.
    shared_nodes: dict[int, Any] = dataclasses.field(default_factory=dict)


Builder: TypeAlias = Callable[[LeafValues], Any]


class TreeVisitor(Protocol):
    """What an adapter may ask of the pass over a tree."""

    def visit(self, node: Any, position: NodePosition) -> Builder:
        """Visits any node, through its own library's adapter if it has one."""

    def visit_children(
        self, node: Any, position: NodePosition, kind: ChildKind | None = None
    ) -> Builder:
        """Visits the children of a pytree node, which may all be of a special kind."""

    def enter_module(self, module: Any, position: NodePosition) -> NodePosition:
        """Notes a module that holds its parameters. Returns the position inside it."""

    def add_leaf(
        self, array: Any, position: NodePosition, tie: object = None
    ) -> Builder:
        """Notes an array. Arrays with an equal `tie` are one leaf."""

    def tie_token(self, value: Any) -> Any:
        """A stand-in for an array, which is one leaf wherever it is then visited."""

    def expect_statistic(self, marker: object, names: Keys, start: float) -> None:
        """Names a layer's running statistic, which is stored apart from the layer."""

    def supply_statistic(self, marker: object, address: Keys) -> None:
        """Says where the statistic is stored that is expected under `marker`."""
