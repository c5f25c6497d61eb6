"""Any pytree as a flat list of arrays that knows its parameters, ties and modules."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from jinit._frameworks import kinds
from jinit._frameworks.kinds import OTHER, PARAMETER
from jinit._frameworks.partitioning import Partitioning, partitioning_of
from jinit._params.paths import is_a, key_name, path_of
from jinit._random.precision import kind_of

Keys: TypeAlias = tuple[str, ...]


def is_array(value: object) -> bool:
    return isinstance(value, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


@dataclasses.dataclass(eq=False)
class Leaf:
    value: Any
    kind: str
    partitioning: Partitioning | None
    # One entry for each place that holds the leaf, so several for a tie.
    addresses: list[Keys] = dataclasses.field(default_factory=list)  # as stored
    names: list[Keys] = dataclasses.field(default_factory=list)  # without wrappers
    paths: list[str] = dataclasses.field(default_factory=list)  # sorted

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


class Site(NamedTuple):
    """An NNX or Equinox module, and where it sits."""

    path: str
    module: Any
    parent: Any


class _Place(NamedTuple):
    address: Keys = ()
    names: Keys = ()
    kind: str | None = None  # None: nothing above has decided
    partitioning: Partitioning | None = None
    module: Any = None
    has_variables: bool = False  # in an NNX State, where a bare array is no parameter
    inside: tuple[int, ...] = ()  # the NNX objects above, which a cycle leads back to

    def down(self, key: str) -> "_Place":
        return self._replace(address=(*self.address, key), names=(*self.names, key))


@dataclasses.dataclass
class _Filling:
    values: Sequence[Any]
    is_overlay: bool = False
    default: Any = None
    variables: dict[int, Any] = dataclasses.field(default_factory=dict)


_Builder: TypeAlias = Callable[[_Filling], Any]


class Skeleton:
    """A tree's structure, without its arrays."""

    def __init__(self, builder: _Builder) -> None:
        self._builder = builder

    def fill(self, values: Sequence[Any]) -> Any:
        """A new tree of the same type, with one value for each leaf."""
        return self._builder(_Filling(values))

    def overlay(self, values: Sequence[Any], default: Any) -> Any:
        """A tree of plain values, shaped as an optimizer sees the parameters.

        An NNX module becomes a `State` of its parameters.
        """
        return self._builder(_Filling(values, True, default))


class Tree:
    def __init__(self, root: Any, *, is_haiku: bool = False) -> None:
        self.leaves: list[Leaf] = []
        self.sites: list[Site] = []
        self.python_leaves: set[Keys] = set()  # the addresses of what is no array
        self._is_haiku = is_haiku
        self._shared: dict[object, int] = {}
        self._stand_ins: dict[int, tuple[Any, Any]] = {}
        self.skeleton = Skeleton(self._visit(root, _Place()))
        self._stand_ins.clear()
        self._assign_paths()

    @property
    def parameters(self) -> list[Leaf]:
        return [leaf for leaf in self.leaves if leaf.kind == PARAMETER]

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
        for path, count in counts.items():
            if count > 1:
                raise ValueError(
                    f"Two parameters have the path {path!r}, so they would get one "
                    "key and rules could not tell them apart. Rename one of them."
                )

    def _visit(self, node: Any, place: _Place) -> _Builder:
        if is_array(node):
            token = id(node) if id(node) in self._stand_ins else None
            value = node if token is None else self._stand_ins[token][1]
            if place.has_variables:
                place = place._replace(kind=OTHER)
            slot = self._add(value, place, token)
            return lambda filling: filling.values[slot]
        if is_a(node, "flax.nnx", "Variable"):
            return self._visit_variable(node, place)
        if is_a(node, "flax.nnx", "Pytree"):
            return self._visit_graph(node, place)
        if is_a(node, "equinox.nn", "Shared"):
            return self._visit_shared(node, place)
        return self._visit_container(node, place)

    def _add(self, value: Any, place: _Place, token: object = None) -> int:
        slot = self._shared.get(token, len(self.leaves))
        if slot == len(self.leaves):
            kind = place.kind or PARAMETER
            if kind == PARAMETER and kind_of(value.dtype) not in ("f", "c"):
                kind = OTHER
            self.leaves.append(Leaf(value, kind, place.partitioning))
            if token is not None:
                self._shared[token] = slot
        self.leaves[slot].addresses.append(place.address)
        self.leaves[slot].names.append(place.names)
        return slot

    def _enter(self, module: Any, place: _Place) -> _Place:
        self.sites.append(Site(path_of(place.names), module, place.module))
        return place._replace(module=module)

    def _visit_container(self, node: Any, place: _Place) -> _Builder:
        entries, structure = jax.tree_util.tree_flatten_with_path(
            node, is_leaf=lambda child: child is not node
        )
        if entries and not entries[0][0]:
            is_blank = node is None
            self.python_leaves.add(place.address)
            return lambda f: f.default if f.is_overlay and not is_blank else node
        children = {key_name(path[0]): child for path, child in entries}
        if is_a(node, "flax.core.meta", "AxisMetadata"):
            place = place._replace(partitioning=partitioning_of(node))
        elif is_a(node, "equinox", "Module"):
            place = self._enter(node, place)
        elif is_a(node, "flax.nnx", "State") and not place.has_variables:
            place = place._replace(has_variables=kinds.holds_variables(node))
        roles = kinds.classify(node, children, place.kind, self._is_haiku)
        builders = []
        for path, child in entries:
            name = key_name(path[0])
            role = roles.get(name, kinds.Role(place.kind))
            below = place._replace(kind=role.kind)
            if role.is_addressed:
                below = below._replace(address=(*place.address, name))
            if role.is_named:
                below = below._replace(names=(*place.names, name))
            builders.append(self._visit(child, below))
        return lambda filling: jax.tree.unflatten(
            structure, [build(filling) for build in builders]
        )

    def _visit_shared(self, node: Any, place: _Place) -> _Builder:
        """Equinox's tie: stand-ins show where calling it puts each array."""

        def stand_in(value: Any) -> Any:
            if not is_array(value) or id(value) in self._stand_ins:
                return value
            token = jax.ShapeDtypeStruct(value.shape, value.dtype)
            self._stand_ins[id(token)] = (token, value)
            return token

        marked = jax.tree.map(stand_in, node)
        builder = self._visit_container(marked, place)
        try:
            completed = marked()
        except (AttributeError, TypeError):
            # `get` computes on the array, as a transpose does, so it is no tie.
            return builder
        self._visit(completed, place.down("pytree"))
        return builder

    def _visit_variable(self, variable: Any, place: _Place) -> _Builder:
        identity = id(variable)
        kind = kinds.of_variable(variable, place.kind)
        place = place._replace(kind=kind, partitioning=partitioning_of(variable))
        entries, structure = jax.tree_util.tree_flatten_with_path(variable)
        builders: list[_Builder] = []
        for number, (path, value) in enumerate(entries):
            below = place
            for entry in path[1:] if len(entries) > 1 else ():
                below = below.down(key_name(entry))
            builders.append(self._visit_content(value, below, (identity, number)))

        def build(filling: _Filling) -> Any:
            if identity not in filling.variables:
                filling.variables[identity] = jax.tree.unflatten(
                    structure, [each(filling) for each in builders]
                )
            return filling.variables[identity]

        return build

    def _visit_content(self, value: Any, place: _Place, token: object) -> _Builder:
        is_ref = not is_array(value) and isinstance(value, jax.Ref)
        if not is_ref and not is_array(value):
            return lambda filling: filling.default if filling.is_overlay else value
        slot = self._add(value[...] if is_ref else value, place, token)
        if is_ref:
            return lambda f: (
                f.values[slot] if f.is_overlay else jax.new_ref(f.values[slot])
            )
        return lambda filling: filling.values[slot]

    def _visit_graph(self, root: Any, place: _Place) -> _Builder:
        from flax import nnx

        found: dict[int, _Builder] = {}
        self._trace_graph(root, place, found)
        graph, state = nnx.split(root, graph=True)
        builders, trained = [], []
        for path, entry in nnx.to_flat_state(state):
            below = place._replace(kind=OTHER)
            for key in path if id(entry) not in found else ():
                below = below.down(str(key))
            builders.append((path, found.get(id(entry)) or self._visit(entry, below)))
            trained.append(isinstance(entry, nnx.Param))

        def build(filling: _Filling) -> Any:
            flat = [(path, each(filling)) for path, each in builders]
            if not filling.is_overlay:
                return nnx.merge(graph, nnx.from_flat_state(flat))
            kept = (item for item, keep in zip(flat, trained, strict=True) if keep)
            return nnx.from_flat_state([(path, v.get_raw_value()) for path, v in kept])

        return build

    def _trace_graph(
        self, node: Any, place: _Place, found: dict[int, _Builder]
    ) -> None:
        """Visits each variable under every path that leads to it; `split` gives one."""
        if is_a(node, "flax.nnx", "Variable"):
            found[id(node)] = self._visit_variable(node, place)
            return
        children: Any = ()
        if is_a(node, "flax.nnx", "Pytree"):
            if id(node) in place.inside:
                return
            place = self._enter(node, place)._replace(inside=(*place.inside, id(node)))
            children = vars(node).items()
        elif isinstance(node, Mapping):
            children = node.items()
        elif isinstance(node, list | tuple):
            children = zip(
                getattr(node, "_fields", range(len(node))), node, strict=True
            )
        elif dataclasses.is_dataclass(node) and not isinstance(node, type):
            entries = jax.tree.leaves_with_path(node, is_leaf=lambda x: x is not node)
            children = [(key_name(path[0]), child) for path, child in entries if path]
        for name, child in children:
            if not isinstance(child, int | float | str | None):
                self._trace_graph(
                    child, place.down(key_name(jax.tree_util.DictKey(name))), found
                )
