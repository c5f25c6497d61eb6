"""Which entries of a model's parameters belong to the units of each hidden layer."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

from jinit._graph.computation import Computation
from jinit._graph.wiring import UnitWalk, hidden_kernels
from jinit._model.tree import Tree
from jinit._params.param import Param
from jinit._params.wiring import LAYERS_WITH_UNITS, Wiring


class HiddenLayers(Mapping[str, Wiring]):
    """The wiring of each hidden dense or convolutional layer, by its kernel's path.

    Few callers need it, so a layer's units are followed only when it is looked up.
    """

    def __init__(
        self, tree: Tree, params: Mapping[str, Param], computation: Computation
    ) -> None:
        self._params, self._computation = params, computation
        self._paths = [leaf.paths for leaf in tree.leaves]
        self._wirings: dict[str, Wiring] = {}

    @functools.cached_property
    def _leaves(self) -> dict[str, int]:
        """The number of each hidden kernel's leaf, by path, in running order."""
        leaves = {}
        for leaf in hidden_kernels(self._computation):
            path = self._paths[leaf][0]
            param = self._params[path]
            if param.role == "kernel" and param.layer in LAYERS_WITH_UNITS:
                leaves[path] = leaf
        return leaves

    def walk(self, path: str) -> UnitWalk:
        """Follows the units of this kernel."""
        names = [repr(paths[0]) for paths in self._paths]
        return UnitWalk(self._computation, self._leaves[path], names)

    def __getitem__(self, path: str) -> Wiring:
        if path not in self._wirings:
            walk = self.walk(path)
            self._wirings[path] = Wiring(
                walk.shape,
                walk.incoming(len(self._params[path].shape)),
                self._by_path(walk.alongside),
                self._by_path(walk.outgoing),
                walk.obstacle,
            )
        return self._wirings[path]

    def _by_path(self, by_leaf: Mapping[int, Any]) -> dict[str, Any]:
        """The same values, under every path of each leaf in place of its number."""
        by_path: dict[str, Any] = {}
        for leaf, value in by_leaf.items():
            by_path |= dict.fromkeys(self._paths[leaf], value)
        return by_path

    def __iter__(self) -> Iterator[str]:
        return iter(self._leaves)

    def __len__(self) -> int:
        return len(self._leaves)

    def __reduce__(self) -> tuple[Any, ...]:
        # A computation can't be pickled, so all that it would tell is stored instead.
        return dict, (dict(self),)
