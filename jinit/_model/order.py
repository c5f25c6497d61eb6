"""Numbers a model's layers in the order in which they run.

A *use* is one place in the computation that reads a parameter. The uses of a kernel
and of its bias belong to one layer, and so do those of all the gates of a cell. Each
layer gets two numbers: one from 0 at the start, and one from -1 at the end.
"""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from jinit._graph.computation import Computation
from jinit._graph.uses import Use
from jinit._model.tree import Tree
from jinit._model.units import HiddenLayers
from jinit._params.param import Param, spec_of, with_spec_fields
from jinit._params.paths import ancestors, parent_of

_KERNELS_OF_A_CELL = {"kernel", "recurrent_kernel"}


class _LayerId(NamedTuple):
    """What the uses of one layer have in common."""

    name: str
    place: tuple[int, ...]  # in its stack
    is_lookup: bool = False  # a tied table is two layers: the lookup and the head


def _layer_names(params: Mapping[str, Param]) -> dict[str, str]:
    """For each parameter's path, the path of its layer: a module's, or else its own.

    A module is one layer if it holds one weight and its biases. So is a stock cell: the
    innermost module with kernels both for an input and for the state.
    """
    weight_counts: Counter[str] = Counter()
    cell_roles: dict[str, set[str]] = defaultdict(set)
    for path, param in params.items():
        if param.role not in ("bias", "other"):
            weight_counts[parent_of(path)] += 1
        if spec_of(param).cell:
            roles = {part.role for part in param.parts}
            for module in ancestors(path):
                cell_roles[module] |= roles

    def is_cell(module: str) -> bool:
        return cell_roles[module] >= _KERNELS_OF_A_CELL

    names = {}
    for path, param in params.items():
        module = parent_of(path)
        if spec_of(param).cell:
            names[path] = next(filter(is_cell, ancestors(path)), module)
        elif param.role != "other":
            names[path] = module if weight_counts[module] == 1 else path
    return names


def _numbered(layers: Mapping[Use, _LayerId]) -> dict[_LayerId | None, set[int]]:
    """Each layer's two numbers, given the layer of each use in running order.

    A layer that runs several times counts by its first run, and by its last from the
    end. Any other key gives an empty set.
    """
    runs = [layer for use, layer in layers.items() if use.owner is None]
    numbers: dict[_LayerId | None, set[int]] = defaultdict(set)
    for number, layer in enumerate(dict.fromkeys(runs)):
        numbers[layer].add(number)
    for number, layer in enumerate(dict.fromkeys(reversed(runs))):
        numbers[layer].add(-1 - number)
    return numbers


def with_order_and_wiring(
    tree: Tree, params: Mapping[str, Param], computation: Computation
) -> dict[str, Param]:
    """`params`, with each layer's numbers and the model's wiring in their contexts."""
    names = _layer_names(params)
    places = {use: tuple(use.view.place.values()) for use in computation.uses}
    layers = {}
    for use in computation.uses:
        main = use.owner or use  # A bias's owner is the use of its kernel.
        name = names.get(tree.leaves[main.view.leaf].path)
        if name is not None:
            layers[use] = _LayerId(name, places[main], main.kind == "lookup")
    numbers = _numbered(layers)

    updated, hidden_layers = dict(params), HiddenLayers(tree, params, computation)
    for number, leaf in tree.numbered_parameters:
        uses = computation.uses_of.get(number, [])
        numbers_at: dict[tuple[int, ...], set[int]] = defaultdict(set)
        for use in uses:
            numbers_at[places[use]] |= numbers[layers.get(use)]
        if not uses and leaf.path in names:
            # The reader loses a kernel that passes a function, but not its bias.
            numbers_at[()] = numbers[_LayerId(names[leaf.path], ())]
        # A context's `order` is the node of its layer's first use. That tells which
        # layer of a stack the context is for.
        by_order = {(use.owner or use).node.number: places[use] for use in uses}
        for path in leaf.paths:
            contexts = tuple(
                dataclasses.replace(
                    context,
                    numbers=frozenset(numbers_at[by_order.get(context.order, ())]),
                    hidden_layers=hidden_layers,
                )
                for context in spec_of(params[path]).contexts
            )
            updated[path] = with_spec_fields(params[path], contexts=contexts)
    return updated
