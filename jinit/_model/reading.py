"""A `Param` for every parameter of a tree, from the best source that there is.

The sources are, from the best down: the user's `layers=`, the stock modules in the
tree, the layers that were recorded while the init ran, and last names and shapes.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from jinit._core.errors import bullets
from jinit._core.geometry import Shape
from jinit._frameworks.conventions import normalized_kernels
from jinit._frameworks.record import LayerRecord, Meaning, SeenParam, rules_of_module
from jinit._frameworks.registry import adapter_of
from jinit._frameworks.walk import STATISTIC
from jinit._model.tree import Tree
from jinit._params.infer import CustomParam, infer
from jinit._params.param import Param, owners_of, spec_of, with_spec
from jinit._params.paths import ancestors, join, last_name, parent_of
from jinit._params.spec import ModuleRules, Spec
from jinit._params.stock import Specs, mark_fused_projections
from jinit._params.weight_norm import fit_magnitude


def read_params(
    tree: Tree,
    layers: Mapping[str, Param] | None = None,
    record: LayerRecord | None = None,
) -> dict[str, Param]:
    """A `Param` for each path of each parameter.

    Args:
        tree: The model.
        layers: What the user passed as `layers=`.
        record: What was seen while the init made this tree, if it was watched.
    """
    shapes = parameter_shapes(tree)
    record = record or LayerRecord(read_module, rules=rules_of_modules(tree))
    meanings = record.meanings(shapes) | _ask_modules(tree, shapes)
    module_rules = dict(record.rules)
    if layers is not None:
        _check_layers(layers, shapes)
        meanings |= {path: spec_of(layers[path]) for path in shapes if path in layers}
        for param in layers.values():
            module_rules |= {rules.path: rules for rules in owners_of(param)}

    specs = _infer_the_rest(tree, shapes, meanings)
    mark_fused_projections(specs)
    magnitudes = _magnitude_specs(tree, shapes, specs, record.feature_axes)
    for path, spec in magnitudes.items():
        if layers is None or path not in layers:
            specs[path] = spec

    params = {}
    for leaf in tree.parameters:
        for path in leaf.paths:
            owners = tuple(filter(None, map(module_rules.get, ancestors(path))))
            params[path] = Param(
                path, leaf.shape, leaf.dtype, specs[path], _owners=owners
            )
    return params


def read_module(module: object) -> dict[str, SeenParam]:
    """What a module and those inside it say of their parameters, with no guesses."""
    tree = Tree(module)
    shapes = parameter_shapes(tree)
    meanings = _ask_modules(tree, shapes)
    return {path: SeenParam(shapes[path], meanings[path]) for path in meanings}


def parameter_shapes(tree: Tree) -> dict[str, Shape]:
    return {path: leaf.shape for leaf in tree.parameters for path in leaf.paths}


def rules_of_modules(tree: Tree) -> dict[str, ModuleRules]:
    """By path, what `init_rules()` returns for each module that has that method."""
    module_rules: dict[str, ModuleRules] = {}
    for path, module, _ in tree.modules:
        module_rules |= rules_of_module(module, path)
    return module_rules


def with_corrections(
    tree: Tree, params: Mapping[str, Param], layers: Mapping[str, Param] | None
) -> dict[str, Param]:
    """`params`, except for those that the user gives in `layers`."""
    if layers is None:
        return dict(params)
    _check_layers(layers, parameter_shapes(tree))
    unknown = [path for path in layers if path not in params]
    if unknown:
        raise ValueError(
            "layers= has paths that the model lacks. Describe this very model:"
            + bullets(unknown, 10)
        )
    given = {path: with_spec(params[path], spec_of(layers[path])) for path in layers}
    return {**params, **given}


def _check_layers(layers: Any, shapes: Mapping[str, Shape]) -> None:
    """Raises unless `layers` describes a model with these shapes."""
    if not isinstance(layers, Mapping) or not all(
        isinstance(param, Param) for param in layers.values()
    ):
        raise TypeError(
            f"layers= must be what jinit.describe(model, x) returns, but it is a "
            f"{type(layers).__name__} of something else."
        )
    if shapes and shapes.keys().isdisjoint(layers):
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


def _ask_modules(tree: Tree, shapes: Mapping[str, Shape]) -> dict[str, Meaning]:
    """What the modules in the tree say of their own leaves, by path."""
    leaves_by_module: dict[str, dict[str, Shape]] = defaultdict(dict)
    for path, shape in shapes.items():
        module_path, _, name = path.rpartition("/")
        leaves_by_module[module_path][name] = shape

    specs: Specs = {}
    custom: dict[str, CustomParam] = {}
    for module_path, module, parent in tree.modules:
        leaves, adapter = leaves_by_module[module_path], adapter_of(module)
        if not leaves or adapter is None:
            continue
        layer_specs = adapter.specs(module, parent, last_name(module_path), leaves)
        for name in leaves:
            if name in layer_specs:
                specs[join(module_path, name)] = layer_specs[name]
            else:
                custom[join(module_path, name)] = CustomParam(
                    type(module).__name__, outputs_first=adapter.outputs_first
                )
    return {**_stacked_like_neighbours(custom, specs, shapes), **specs}


def _stacked_like_neighbours(
    custom: Mapping[str, CustomParam], specs: Specs, shapes: Mapping[str, Shape]
) -> dict[str, CustomParam]:
    """`custom`, with the stack axes that the nearest stock layers all have.

    The user's own module records no sizes, so only its neighbours show a stack.
    """
    if not custom or not specs:
        return dict(custom)
    # For each module: the stack sizes of the stock layers under it, and which of its
    # children hold any such layers.
    stacks_under: dict[str, set[Shape]] = defaultdict(set)
    stock_children: dict[str, set[str]] = defaultdict(set)
    for path, spec in specs.items():
        sizes = tuple(shapes[path][axis] for axis in spec.weight.stack_axes)
        for child, module in itertools.pairwise((path, *ancestors(path))):
            stacks_under[module].add(sizes)
            stock_children[module].add(child)

    stacked = dict(custom)
    for path, param in custom.items():
        # One stacked child says nothing of its parent, as with a router's experts.
        if len(stock_children[parent_of(path)]) == 1:
            continue
        nearest = next(module for module in ancestors(path) if module in stacks_under)
        sizes = min(stacks_under[nearest], key=len)
        must_agree = (*stacks_under[nearest], shapes[path])
        if all(shape[: len(sizes)] == sizes for shape in must_agree):
            stacked[path] = param._replace(stack_axes=tuple(range(len(sizes))))
    return stacked


def _infer_the_rest(
    tree: Tree, shapes: Mapping[str, Shape], meanings: Mapping[str, Meaning]
) -> Specs:
    """A spec for every path: that in `meanings`, or else one from names and shapes."""
    specs, custom = {}, {}
    for path, meaning in meanings.items():
        if isinstance(meaning, Spec):
            specs[path] = meaning
        else:
            custom[path] = meaning
    unknown = {path: shape for path, shape in shapes.items() if path not in specs}
    statistics = [leaf.path for leaf in tree.leaves if leaf.purpose == STATISTIC]
    specs |= infer(unknown, custom, statistics)
    for leaf in tree.parameters:
        # What a real layer says of a tie beats a guess from another of its names.
        known = [specs[path] for path in leaf.paths if not specs[path].inferred]
        if known:
            specs |= {path: known[0] for path in leaf.paths if specs[path].inferred}
    return specs


def _magnitude_specs(
    tree: Tree,
    shapes: Mapping[str, Shape],
    specs: Specs,
    feature_axes: Mapping[str, Shape],
) -> Specs:
    """The specs of the leaves that are the magnitude of a stock weight norm."""
    magnitudes: Specs = {}
    for path, kernel, axes in _possible_magnitudes(tree, feature_axes):
        if path in shapes and kernel in shapes:
            spec = fit_magnitude(
                shapes[path], kernel, shapes[kernel], specs[kernel], axes
            )
            if spec is not None:
                magnitudes.setdefault(path, spec)
    return magnitudes


def _possible_magnitudes(
    tree: Tree, feature_axes: Mapping[str, Shape]
) -> Iterator[tuple[str, str, Shape | None]]:
    """A magnitude's path, its kernel's, and the feature axes if they are known.

    What the modules say comes first, and then what names suggest.
    """
    for module_path, module, _ in tree.modules:
        adapter = adapter_of(module)
        if adapter is not None:
            for magnitude, (kernel, axes) in adapter.magnitudes(module).items():
                yield join(module_path, magnitude), join(module_path, kernel), axes
    for leaf in tree.parameters:
        for kernel in normalized_kernels(leaf.names[0]):
            yield leaf.path, kernel, feature_axes.get(leaf.path)
