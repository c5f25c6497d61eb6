"""Adding to the `Param`s each layer's number in running order, and its wiring."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from jinit._frameworks.walk import PARAMETER
from jinit._graph.computation import Computation
from jinit._graph.uses import Use
from jinit._graph.wiring import UnitWalk, hidden_kernels
from jinit._model.tree import Tree
from jinit._params.param import Param, spec_of, with_spec
from jinit._params.paths import ancestors
from jinit._params.wiring import LAYERS_WITH_UNITS, Wiring

_KERNELS_OF_A_CELL = {"kernel", "recurrent_kernel"}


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


def _layer_names(params: Mapping[str, Param]) -> dict[str, str]:
    """By a parameter's path, that of the module which is its layer, or else its own.

    A module is one layer if it holds one weight and its biases. So is a stock cell: the
    innermost module with kernels both for an input and for the state.
    """
    weights_in: dict[str, int] = defaultdict(int)
    cell_roles: dict[str, set[str]] = defaultdict(set)
    for path, param in params.items():
        if param.role not in ("bias", "other"):
            weights_in[path.rpartition("/")[0]] += 1
        if spec_of(param).cell:
            for module in ancestors(path):
                cell_roles[module].update(part.role for part in param.parts)
    cells = {x for x, roles in cell_roles.items() if roles >= _KERNELS_OF_A_CELL}

    names = {}
    for path, param in params.items():
        module = path.rpartition("/")[0]
        if spec_of(param).cell:
            names[path] = next(filter(cells.__contains__, ancestors(path)), module)
        elif param.role != "other":
            names[path] = module if weights_in[module] == 1 else path
    return names


class _LayerId(NamedTuple):
    """What the uses of one layer have in common."""

    name: str
    place: tuple[int, ...]  # in its stack
    is_lookup: bool = False  # a tied table is two layers: the lookup and the head


def _layers_of_uses(
    tree: Tree, names: Mapping[str, str], computation: Computation
) -> dict[Use, _LayerId]:
    """The layer of each use, in running order. A lone parameter's use has none."""
    layers = {}
    for use in computation.uses:
        main = use.owner or use
        name = names.get(tree.leaves[main.view.leaf].path)
        if name is not None:
            layers[use] = _LayerId(name, _place(main), main.kind == "lookup")
    return layers


def _numbered(layers: Mapping[Use, _LayerId]) -> dict[_LayerId | None, set[int]]:
    """Each layer's number from the start and from the end. Any other key has none.

    A layer that runs several times counts by its first run, and by its last from the
    end.
    """
    runs = [layer for use, layer in layers.items() if use.owner is None]
    numbers: dict[_LayerId | None, set[int]] = defaultdict(set)
    for number, layer in enumerate(dict.fromkeys(runs)):
        numbers[layer].add(number)
    for number, layer in enumerate(dict.fromkeys(reversed(runs))):
        numbers[layer].add(-1 - number)
    return numbers


def _place(use: Use) -> tuple[int, ...]:
    """Where in its stack the layer of this use lies."""
    return tuple(use.view.place.values())


def with_order_and_wiring(
    tree: Tree, params: Mapping[str, Param], computation: Computation
) -> dict[str, Param]:
    """`params`, which hold the rest of what `computation` says already."""
    hidden_layers, names = HiddenLayers(tree, params, computation), _layer_names(params)
    layers = _layers_of_uses(tree, names, computation)
    numbers = _numbered(layers)
    updated = dict(params)
    for number, leaf in enumerate(tree.leaves):
        if leaf.purpose != PARAMETER:
            continue
        uses = computation.uses_of.get(number, [])
        numbers_at: dict[tuple[int, ...], set[int]] = defaultdict(set)
        for use in uses:
            numbers_at[_place(use)] |= numbers[layers.get(use)]
        if not uses and leaf.path in names:
            # The reader loses a kernel that passes a function, but not its bias.
            numbers_at[()] = numbers[_LayerId(names[leaf.path], ())]
        # A context's `order` is the node of its layer's first use. That tells which
        # layer of a stack the context is for.
        places = {(use.owner or use).node.number: _place(use) for use in uses}
        for path in leaf.paths:
            spec = spec_of(params[path])
            contexts = tuple(
                dataclasses.replace(
                    context,
                    numbers=frozenset(numbers_at[places.get(context.order, ())]),
                    hidden_layers=hidden_layers,
                )
                for context in spec.contexts
            )
            spec = dataclasses.replace(spec, contexts=contexts)
            updated[path] = with_spec(params[path], spec)
    return updated
