"""Any pytree as a flat list of arrays that knows its parameters, ties and modules.

`jax.tree.flatten` is not enough. A tied array must be one leaf with several paths, a
path must leave out wrappers such as Linen's "params", and running statistics are no
parameters. So a visitor walks the tree, and asks each library's adapter about that
library's nodes. It leaves a `Skeleton`, which builds the tree again around new values.
"""

import copy
import dataclasses
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax

from jinit._frameworks.conventions import special_children
from jinit._frameworks.registry import adapter_of, adapters
from jinit._frameworks.walk import (
    OTHER,
    PARAMETER,
    STATISTIC,
    Builder,
    ChildKind,
    Keys,
    LeafValues,
    NodePosition,
    Partitioning,
    Purpose,
    is_array,
)
from jinit._params.paths import key_name, path_of
from jinit._random.precision import kind_of


@dataclasses.dataclass(eq=False)
class Leaf:
    """One array of a tree. A tied one has several addresses, names and paths."""

    value: Any
    purpose: Purpose
    partitioning: Partitioning | None
    addresses: list[Keys] = dataclasses.field(default_factory=list)  # keys, as stored
    names: list[Keys] = dataclasses.field(default_factory=list)  # without wrappers
    paths: list[str] = dataclasses.field(default_factory=list)  # joined, and sorted
    start: float | None = None  # a statistic's first value, if its layer has told
    is_quantized: bool = False  # integers in a parameter's place, such as a kernel
    is_transient: bool = False  # a random stream, a cache or an optimizer's state

    @property
    def path(self) -> str:
        return self.paths[0]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.value.shape)

    @property
    def dtype(self) -> Any:
        """The dtype that JAX makes of it: NumPy's float64 is usually float32."""
        return jax.dtypes.canonicalize_dtype(
            self.value.dtype, allow_extended_dtype=True
        )


class ModuleInTree(NamedTuple):
    """A module that holds its parameters, and where it sits."""

    path: str
    module: Any
    parent: Any


@dataclasses.dataclass(eq=False)
class Skeleton:
    """A tree's structure, without its arrays."""

    _builder: Builder

    def fill(self, values: Sequence[Any]) -> Any:
        """A new tree of the same type, with one value for each leaf."""
        return self._builder(LeafValues(values))

    def overlay(self, values: Sequence[Any], default: Any) -> Any:
        """A tree of plain values, shaped as an optimizer sees the parameters.

        An NNX module becomes a `State` of its parameters. What is no array becomes
        `default`.
        """
        return self._builder(LeafValues(values, is_overlay=True, default=default))


class Tree:
    """A tree's leaves and modules, and its skeleton.

    Args:
        root: Any pytree or model.
        libraries: Those that were seen to make it, as a `LayerRecord` lists them.
        may_clash: Lets two parameters have one path. Whoever relies on the paths must
            then call `check_paths` first.
    """

    def __init__(
        self, root: Any, libraries: Collection[str] = (), *, may_clash: bool = False
    ) -> None:
        collector = _LeafCollector(libraries)
        self.skeleton = Skeleton(collector.visit(root, NodePosition()))
        collector.name_statistics()
        self.leaves = collector.leaves
        self.modules = collector.modules
        self.python_leaves = collector.python_leaves  # addresses of what is no array
        self._assign_paths()
        self._clashes = self._number_clashing_paths()
        if not may_clash:
            self.check_paths()

    @property
    def parameters(self) -> list[Leaf]:
        return [leaf for leaf in self.leaves if leaf.purpose == PARAMETER]

    @property
    def numbered_parameters(self) -> list[tuple[int, Leaf]]:
        """The parameters, each with its place in `leaves`."""
        numbered = enumerate(self.leaves)
        return [(n, leaf) for n, leaf in numbered if leaf.purpose == PARAMETER]

    def without_values(self) -> "Tree":
        """A copy that holds no array and no module, but only shapes and dtypes."""
        outline = copy.copy(self)
        outline.leaves, outline.modules = [], []
        for leaf in self.leaves:
            shape = jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)
            outline.leaves.append(dataclasses.replace(leaf, value=shape))
        return outline

    def check_paths(self) -> None:
        """Raises if two parameters have one path."""
        if self._clashes:
            raise ValueError(
                f"Two parameters have the path {self._clashes[0]!r}, so they would get "
                "one key and rules could not tell them apart. Rename one of them."
            )

    def _assign_paths(self) -> None:
        """Gives each leaf its paths: short ones, except where two would be equal."""
        counts = Counter(
            path_of(names) for leaf in self.parameters for names in leaf.names
        )
        for leaf in self.leaves:
            names_by_path = {path_of(names): names for names in leaf.names}
            # Haiku may hold both "mlp/~/linear" and "mlp/linear": those keep their "~".
            leaf.paths = sorted(
                "/".join(names) if counts[path] > 1 else path
                for path, names in names_by_path.items()
            )
        # Linen's collections may repeat a path. Then the state's keep their collection.
        counts = Counter(leaf.path for leaf in self.leaves)
        for leaf in self.leaves:
            if leaf.purpose != PARAMETER and counts[leaf.path] > 1:
                leaf.paths = sorted(map(path_of, leaf.addresses))

    def _number_clashing_paths(self) -> list[str]:
        """Makes paths that several parameters share unique. Returns what they were."""
        counts = Counter(path for leaf in self.parameters for path in leaf.paths)
        for number, leaf in enumerate(self.parameters):
            leaf.paths = [
                f"{path}#{number}" if counts[path] > 1 else path for path in leaf.paths
            ]
        return [path for path, count in counts.items() if count > 1]


class _LeafCollector:
    """The `TreeVisitor` that adapters are given."""

    def __init__(self, libraries: Collection[str]) -> None:
        self.leaves: list[Leaf] = []
        self.modules: list[ModuleInTree] = []
        self.python_leaves: set[Keys] = set()
        self._libraries = libraries
        self._adapters = adapters()
        self._numbers_by_tie: dict[object, int] = {}
        # By a token's id: the token, held so that its id is not reused, and its array.
        self._tokens: dict[int, tuple[Any, Any]] = {}
        # By marker: statistics' names and starts, and the addresses that hold them.
        self._expected: dict[object, list[tuple[Keys, float]]] = defaultdict(list)
        self._supplied: dict[object, list[Keys]] = defaultdict(list)

    def visit(self, node: Any, position: NodePosition) -> Builder:
        """Visits any node, and returns the function that builds it again."""
        if is_array(node):
            if position.boxes_parameters:
                position = position._replace(purpose=OTHER)
            if id(node) in self._tokens:
                _, array = self._tokens[id(node)]
                return self.add_leaf(array, position, tie=id(node))
            return self.add_leaf(node, position)
        adapter = adapter_of(node, self._adapters)
        if adapter is not None:
            return adapter.visit(self, node, position)
        return self.visit_children(node, position, by_convention=True)

    def visit_children(
        self,
        node: Any,
        position: NodePosition,
        kind: ChildKind | None = None,
        by_convention: bool = False,
    ) -> Builder:
        """Visits a node's children, as all of one `kind` or as their names suggest."""
        entries, structure = jax.tree.flatten_with_path(
            node, is_leaf=lambda child: child is not node
        )
        if entries and not entries[0][0]:  # The node is a leaf itself, but no array.
            self.python_leaves.add(position.address)
            return lambda leaves: leaves.default if leaves.is_overlay else node

        children = [(key_name(path[0]), child) for path, child in entries]
        usual_kind = kind or ChildKind(position.purpose)
        special_kinds = {}
        if by_convention:
            special_kinds = special_children(
                node, dict(children), position.purpose, self._libraries
            )
        builders = []
        for name, child in children:
            child_kind = special_kinds.get(name, usual_kind)
            builders.append(self.visit(child, _position_of(name, child_kind, position)))
        return lambda leaves: jax.tree.unflatten(
            structure, [build(leaves) for build in builders]
        )

    def enter_module(self, module: Any, position: NodePosition) -> NodePosition:
        """Notes a module that holds its parameters. Returns the position inside it."""
        path = path_of(position.names)
        self.modules.append(ModuleInTree(path, module, parent=position.module))
        return position._replace(module=module)

    def add_leaf(
        self, array: Any, position: NodePosition, tie: object = None
    ) -> Builder:
        """Notes an array as a new leaf, or as the earlier one with an equal `tie`."""
        number = len(self.leaves)
        if tie is not None:
            number = self._numbers_by_tie.setdefault(tie, number)
        if number == len(self.leaves):
            self.leaves.append(_new_leaf(array, position))
        self.leaves[number].addresses.append(position.address)
        self.leaves[number].names.append(position.names)
        return lambda leaves: leaves.values[number]

    def tie_token(self, value: Any) -> Any:
        """A stand-in for an array, which is one leaf wherever it is then visited."""
        if not is_array(value) or id(value) in self._tokens:
            return value
        token = jax.ShapeDtypeStruct(value.shape, value.dtype)
        self._tokens[id(token)] = (token, value)
        return token

    def expect_statistic(self, marker: object, names: Keys, start: float) -> None:
        """Notes the names and the start of a statistic that is stored elsewhere."""
        self._expected[marker].append((names, start))

    def supply_statistic(self, marker: object, address: Keys) -> None:
        """Notes where the statistic is stored that is expected under `marker`."""
        self._supplied[marker].append(address)

    def name_statistics(self) -> None:
        """Gives statistics that are stored apart the names that their layers expect."""
        stored = {leaf.addresses[0]: leaf for leaf in self.leaves}
        for marker, addresses in self._supplied.items():
            leaves = [stored[address] for address in addresses if address in stored]
            expected = self._expected[marker]
            # Models of one class have equal markers, so each must bring its own state.
            if len(expected) == len(leaves):
                for leaf, (names, start) in zip(leaves, expected, strict=True):
                    leaf.purpose, leaf.names, leaf.start = STATISTIC, [names], start


def _position_of(name: str, kind: ChildKind, parent: NodePosition) -> NodePosition:
    """The position of a container's child."""
    address = (*parent.address, name) if kind.is_addressed else parent.address
    names = (*parent.names, name) if kind.is_named else parent.names
    is_transient = parent.is_transient or kind.is_transient
    return parent._replace(
        address=address, names=names, purpose=kind.purpose, is_transient=is_transient
    )


def _new_leaf(array: Any, position: NodePosition) -> Leaf:
    """A parameter, unless its position says otherwise or it holds no floats."""
    purpose, kind = position.purpose or PARAMETER, kind_of(array.dtype)
    if position.is_transient:
        return Leaf(array, OTHER, position.partitioning, is_transient=True)
    if purpose != PARAMETER or kind in ("f", "c"):
        return Leaf(array, purpose, position.partitioning)
    # Narrow integers, or a matrix of packed ones, are no counter, key or mask.
    is_integer = kind == "i" and array.dtype != bool
    is_quantized = is_integer and (array.dtype.itemsize == 1 or len(array.shape) > 1)
    return Leaf(array, OTHER, position.partitioning, is_quantized=is_quantized)
