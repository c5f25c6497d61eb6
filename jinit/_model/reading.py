"""A `Param` for every path of a tree, from the best source that there is."""

import itertools
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from jinit._core.errors import bullets
from jinit._core.geometry import Shape
from jinit._frameworks.record import LayerRecord, SeenParam
from jinit._frameworks.registry import adapter_of
from jinit._frameworks.walk import STATISTIC
from jinit._model.tree import Tree
from jinit._model.weight_norm import magnitude_specs
from jinit._params import stock
from jinit._params.infer import CustomParam, infer
from jinit._params.param import Param, owners_of, spec_of, with_spec
from jinit._params.paths import ancestors, join
from jinit._params.spec import ModuleRules, Spec


def parameter_shapes(tree: Tree) -> dict[str, Shape]:
    return {path: leaf.shape for leaf in tree.parameters for path in leaf.paths}


def _from_modules(
    tree: Tree, shapes: Mapping[str, Shape]
) -> dict[str, Spec | CustomParam]:
    """What the modules in the tree say of their own leaves."""
    held: dict[str, dict[str, Shape]] = defaultdict(dict)
    for path, shape in shapes.items():
        owner, _, name = path.rpartition("/")
        held[owner][name] = shape
    specs: dict[str, Spec] = {}
    custom: dict[str, CustomParam] = {}
    for path, module, parent in tree.modules:
        if (own := held.get(path)) and (adapter := adapter_of(module)):
            found = adapter.specs(module, parent, path.rpartition("/")[2], own)
            specs |= {join(path, name): spec for name, spec in found.items()}
            unknown = CustomParam(
                type(module).__name__, outputs_first=adapter.outputs_first
            )
            custom |= {join(path, name): unknown for name in own if name not in found}
    custom = {path: each for path, each in custom.items() if path not in specs}
    return {**_with_neighbours_stack(custom, specs, shapes), **specs}


def read_module(module: object) -> dict[str, SeenParam]:
    tree = Tree(module)
    shapes = parameter_shapes(tree)
    meanings = _from_modules(tree, shapes)
    return {path: (shapes[path], meanings[path]) for path in shapes if path in meanings}


def _with_neighbours_stack(
    custom: Mapping[str, CustomParam],
    specs: Mapping[str, Spec],
    shapes: Mapping[str, Shape],
) -> dict[str, CustomParam]:
    """The user's own module records no sizes, but it is stacked if all around it is."""
    stacks: dict[str, set[Shape]] = defaultdict(set)
    children: dict[str, set[str]] = defaultdict(set)
    for path, spec in specs.items() if custom else ():
        sizes = tuple(shapes[path][axis] for axis in spec.weight.stack_axes)
        for child, above in itertools.pairwise((path, *ancestors(path))):
            stacks[above].add(sizes)
            children[above].add(child)
    found = {}
    for path, each in custom.items():
        around = next((stacks[up] for up in ancestors(path) if up in stacks), {()})
        sizes = min(around, key=len)
        fits = all(other[: len(sizes)] == sizes for other in (*around, shapes[path]))
        # One stacked child says nothing of its parent, as with a router's experts.
        fits &= len(children[path.rpartition("/")[0]]) != 1
        axes = tuple(range(len(sizes)))
        found[path] = each._replace(stack_axes=axes) if fits else each
    return found


def _check_layers(layers: Any, shapes: Mapping[str, Shape]) -> None:
    if not isinstance(layers, Mapping) or not all(
        isinstance(p, Param) for p in layers.values()
    ):
        raise TypeError(
            f"layers= must be what jinit.describe(model, x) returns, but it is a "
            f"{type(layers).__name__} of something else."
        )
    if shapes and not shapes.keys() & layers.keys():
        raise ValueError(
            f"layers= has paths such as {next(iter(layers), None)!r}, but the tree "
            f"has paths such as {next(iter(shapes))!r}. Describe the model that owns "
            "this tree, and pass that model's whole tree."
        )
    for path, shape in shapes.items():
        if path in layers and layers[path].shape != shape:
            raise ValueError(
                f"{path!r} has shape {shape} in the tree, but {layers[path].shape} in "
                "layers=. Describe the same model, with inputs of the same width."
            )


def with_corrections(
    tree: Tree, params: Mapping[str, Param], layers: Mapping[str, Param] | None
) -> dict[str, Param]:
    """`params`, except for those that the user gives in `layers`."""
    if layers is None:
        return dict(params)
    _check_layers(layers, parameter_shapes(tree))
    if unknown := [path for path in layers if path not in params]:
        raise ValueError(
            "layers= has paths that the model lacks. Describe this very model:"
            + bullets(unknown, 10)
        )
    given = {path: with_spec(params[path], spec_of(p)) for path, p in layers.items()}
    return {**params, **given}


def rules_of_modules(tree: Tree) -> list[ModuleRules]:
    """What `init_rules()` returns, for each module in the tree that defines it."""
    return [
        ModuleRules(path, type(module).__name__, module.init_rules())
        for path, module, _ in tree.modules
        if hasattr(type(module), "init_rules")
    ]


def read_params(
    tree: Tree,
    layers: Mapping[str, Param] | None = None,
    record: LayerRecord | None = None,
) -> dict[str, Param]:
    shapes = parameter_shapes(tree)
    meanings = _from_modules(tree, shapes)
    if record is None:
        given = {rules.path: rules for rules in rules_of_modules(tree)}
    else:
        meanings = record.meanings(shapes) | meanings
        given = {rules.path: rules for rules in record.rules}
    if layers is not None:
        _check_layers(layers, shapes)
        meanings |= {path: spec_of(layers[path]) for path in shapes if path in layers}
        given |= {
            each.path: each for param in layers.values() for each in owners_of(param)
        }

    specs = {path: each for path, each in meanings.items() if isinstance(each, Spec)}
    custom = {
        path: each for path, each in meanings.items() if isinstance(each, CustomParam)
    }
    unknown = {path: shape for path, shape in shapes.items() if path not in specs}
    statistics = [leaf.path for leaf in tree.leaves if leaf.purpose == STATISTIC]
    specs |= infer(unknown, custom, statistics)
    for leaf in tree.parameters:
        # What a real layer says of a tie beats a guess from another of its names.
        told = [specs[path] for path in leaf.paths if not specs[path].inferred]
        specs |= {path: told[0] for path in leaf.paths if told and specs[path].inferred}
    stock.mark_fused_projections(specs)
    found = magnitude_specs(tree, shapes, specs, record.feature_axes if record else {})
    specs |= {path: spec for path, spec in found.items() if path not in (layers or ())}

    def owners(path: str) -> tuple[ModuleRules, ...]:
        return (
            tuple(given[each] for each in ancestors(path) if each in given)
            if given
            else ()
        )

    return {
        path: Param(path, leaf.shape, leaf.dtype, specs[path], _owners=owners(path))
        for leaf in tree.parameters
        for path in leaf.paths
    }
