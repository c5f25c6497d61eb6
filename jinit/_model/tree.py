"""Any pytree as a flat list of arrays that knows its parameters, ties and modules."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from jinit._frameworks.conventions import special_children
from jinit._frameworks.registry import adapter_of, adapters
from jinit._frameworks.walk import (
    OTHER,
    PARAMETER,
    STATISTIC,
    Builder,
    Child,
    Filling,
    Keys,
    Partitioning,
    Place,
    Purpose,
    is_array,
)
from jinit._params.paths import key_name, path_of
from jinit._random.precision import kind_of


@dataclasses.dataclass(eq=False)
class Leaf:
    value: Any
    purpose: Purpose
    partitioning: Partitioning | None
    # One entry for each place that holds the leaf, so several for a tie.
    addresses: list[Keys] = dataclasses.field(default_factory=list)  # as stored
    names: list[Keys] = dataclasses.field(default_factory=list)  # without wrappers
    paths: list[str] = dataclasses.field(default_factory=list)  # sorted
    start: float | None = None  # of a statistic, if its layer has told
    is_quantized: bool = False  # integers in a parameter's place, which follow a copy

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


def _may_be_quantized(array: Any) -> bool:
    """Narrow integers, or a matrix of packed ones, but no counter, key or mask."""
    is_integer = kind_of(array.dtype) == "i" and array.dtype != bool
    return is_integer and (array.dtype.itemsize == 1 or len(array.shape) > 1)


class Skeleton:
    """A tree's structure, without its arrays."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder

    def fill(self, values: Sequence[Any]) -> Any:
        """A new tree of the same type, with one value for each leaf."""
        return self._builder(Filling(values))

    def overlay(self, values: Sequence[Any], default: Any) -> Any:
        """A tree of plain values, shaped as an optimizer sees the parameters.

        An NNX module becomes a `State` of its parameters.
        """
        return self._builder(Filling(values, True, default))


class _Walk:
    """The `Walk` that adapters are given. Its methods are described there."""

    def __init__(self, libraries: Collection[str]) -> None:
        self.leaves: list[Leaf] = []
        self.modules: list[ModuleInTree] = []
        self.python_leaves: set[Keys] = set()
        self._libraries = libraries
        self._adapters = adapters()
        self._ties: dict[object, int] = {}
        self._stand_ins: dict[int, tuple[Any, Any]] = {}
        self._expected: dict[object, list[tuple[Keys, float]]] = defaultdict(list)
        self._supplied: dict[object, list[Keys]] = defaultdict(list)

    def visit(self, node: Any, place: Place) -> Builder:
        if is_array(node):
            if place.boxes_parameters:
                place = place._replace(purpose=OTHER)
            if id(node) in self._stand_ins:
                slot = self.add(self._stand_ins[id(node)][1], place, tie=id(node))
            else:
                slot = self.add(node, place)
            return lambda filling: filling.values[slot]
        if adapter := adapter_of(node, self._adapters):
            return adapter.visit(self, node, place)
        return self.visit_children(node, place, None)

    def visit_children(
        self, node: Any, place: Place, special: Mapping[str, Child] | Child | None
    ) -> Builder:
        entries, structure = jax.tree_util.tree_flatten_with_path(
            node, is_leaf=lambda child: child is not node
        )
        if entries and not entries[0][0]:
            self.python_leaves.add(place.address)
            return lambda f: f.default if f.is_overlay and node is not None else node
        children = [(key_name(path[0]), value) for path, value in entries]
        if special is None:
            named = dict(children)
            special = special_children(node, named, place.purpose, self._libraries)
        elif isinstance(special, Child):
            special = dict.fromkeys(dict(children), special)
        builders = []
        for name, value in children:
            child = special.get(name, Child(place.purpose))
            below = place._replace(purpose=child.purpose)
            if child.is_addressed:
                below = below._replace(address=(*place.address, name))
            if child.is_named:
                below = below._replace(names=(*place.names, name))
            builders.append(self.visit(value, below))
        return lambda filling: jax.tree.unflatten(
            structure, [build(filling) for build in builders]
        )

    def enter(self, module: Any, place: Place) -> Place:
        self.modules.append(ModuleInTree(path_of(place.names), module, place.module))
        return place._replace(module=module)

    def add(self, array: Any, place: Place, tie: object = None) -> int:
        slot = self._ties.get(tie, len(self.leaves))
        if slot == len(self.leaves):
            purpose = place.purpose or PARAMETER
            leaf = Leaf(array, purpose, place.partitioning)
            if purpose == PARAMETER and kind_of(array.dtype) not in ("f", "c"):
                leaf.purpose, leaf.is_quantized = OTHER, _may_be_quantized(array)
            self.leaves.append(leaf)
            if tie is not None:
                self._ties[tie] = slot
        self.leaves[slot].addresses.append(place.address)
        self.leaves[slot].names.append(place.names)
        return slot

    def stand_in(self, value: Any) -> Any:
        if not is_array(value) or id(value) in self._stand_ins:
            return value
        token = jax.ShapeDtypeStruct(value.shape, value.dtype)
        self._stand_ins[id(token)] = (
            token,
            value,
        )  # kept, so that its id stays its own
        return token

    def expect(self, token: object, names: Keys, start: float) -> None:
        self._expected[token].append((names, start))

    def supply(self, token: object, address: Keys) -> None:
        self._supplied[token].append(address)

    def finish(self) -> None:
        stored = {leaf.addresses[0]: leaf for leaf in self.leaves}
        for token, addresses in self._supplied.items():
            leaves = [stored[each] for each in addresses if each in stored]
            # Models of one class have equal tokens, so each must bring its own state.
            if len(expected := self._expected[token]) == len(leaves):
                for leaf, (names, start) in zip(leaves, expected, strict=True):
                    leaf.purpose, leaf.names, leaf.start = STATISTIC, [names], start


class Tree:
    def __init__(
        self, root: Any, libraries: Collection[str] = (), *, may_clash: bool = False
    ) -> None:
        """`libraries` were seen to make `root`, as a `LayerRecord` lists them.

        With `may_clash`, whoever relies on the paths must call `check_paths` first.
        """
        walk = _Walk(libraries)
        self.skeleton = Skeleton(walk.visit(root, Place()))
        walk.finish()
        self.leaves = walk.leaves
        self.modules = walk.modules
        self.python_leaves = walk.python_leaves  # the addresses of what is no array
        self._assign_paths()
        if not may_clash:
            self.check_paths()

    @property
    def parameters(self) -> list[Leaf]:
        return [leaf for leaf in self.leaves if leaf.purpose == PARAMETER]

    def _assign_paths(self) -> None:
        counts = Counter(
            path_of(each) for leaf in self.parameters for each in leaf.names
        )
        for leaf in self.leaves:
            paths = {path_of(names): names for names in leaf.names}
            # Haiku may hold both "mlp/~/linear" and "mlp/linear": those keep their "~".
            leaf.paths = sorted(
                "/".join(names) if counts[path] > 1 else path
                for path, names in paths.items()
            )
        counts = Counter(path for leaf in self.parameters for path in leaf.paths)
        self._clashes = [path for path, count in counts.items() if count > 1]
        for number, leaf in enumerate(self.parameters if self._clashes else ()):
            leaf.paths = [f"{p}#{number}" if counts[p] > 1 else p for p in leaf.paths]

    def check_paths(self) -> None:
        if self._clashes:
            raise ValueError(
                f"Two parameters have the path {self._clashes[0]!r}, so they would get "
                "one key and rules could not tell them apart. Rename one of them."
            )
