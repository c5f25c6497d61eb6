"""Flax NNX: layers keep their sizes, and the rest of a stored shape is a stack.

A model is a graph, in which one variable may have several paths. `nnx.split` gives only
one of them, so the graph is also walked by hand to find all. It is built again by
`nnx.merge`.
"""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import jax
from flax import nnx

from jinit._core.geometry import Shape
from jinit._frameworks import flax
from jinit._frameworks.adapter import Adapter, Forward, Rngs
from jinit._frameworks.linen import Linen
from jinit._frameworks.walk import (
    OTHER,
    PARAMETER,
    STATISTIC,
    Builder,
    LeafValues,
    NodePosition,
    TreeVisitor,
    is_array,
)
from jinit._params import stock
from jinit._params.paths import children_of, key_name, name_of_key
from jinit._params.spec import stacked
from jinit._params.stock import Specs, as_tuple, weighted

_NORMS = {
    nnx.BatchNorm: "batch",
    nnx.LayerNorm: "layer",
    nnx.RMSNorm: "rms",
    nnx.InstanceNorm: "instance",
}
# The modules that give a meaning to the layers inside them.
_PARENTS = {
    nnx.MultiHeadAttention: "attention",
    nnx.LSTMCell: "lstm",
    nnx.OptimizedLSTMCell: "lstm",
    nnx.GRUCell: "gru",
    nnx.SimpleCell: "rnn",
}

_TRANSIENT_VARIABLES = (
    nnx.RngState,
    nnx.Cache,
    nnx.Intermediate,
    nnx.Perturbation,
    nnx.OptState,
)


class NNX(Adapter):
    modules = (nnx.Pytree,)
    boxes = (nnx.Variable,)
    containers = (nnx.State,)

    def visit(self, visitor: TreeVisitor, node: Any, position: NodePosition) -> Builder:
        """Shows `visitor` the arrays in a variable, a module or a `State`."""
        if isinstance(node, nnx.Variable):
            return _visit_variable(visitor, node, position)
        if isinstance(node, nnx.Pytree):
            return _visit_graph(visitor, node, position)
        # A `State` holds variables, or only bare arrays after `nnx.pure`.
        if not position.boxes_parameters:
            has_variables = any(map(_is_variable, jax.tree.leaves(node, _is_variable)))
            position = position._replace(boxes_parameters=has_variables)
        return visitor.visit_children(node, position)

    def specs(
        self, module: Any, parent: Any, name: str, shapes: Mapping[str, Shape]
    ) -> Specs:
        """The specs of a stock layer, with the stack axes that its shapes show."""
        if isinstance(module, nnx.bridge.ToNNX):
            return Linen().specs(module.to_nnx__module, None, name, shapes)
        specs = _layer_specs(module, shapes)
        if "kernel" in specs:
            specs = stock.in_flax_parent(specs, stock.by_class(_PARENTS, parent), name)
        return stacked(specs, shapes)

    def magnitudes(self, module: Any) -> dict[str, tuple[str, Shape]]:
        """For a `WeightNorm`: by each scale's path, its kernel's and its axes."""
        if not isinstance(module, nnx.WeightNorm):
            return {}
        paths = [name_of_key(keys) for keys in module.scales or ()]
        axes = flax.feature_axes(module)
        return {f"scales/{path}": (f"layer_instance/{path}", axes) for path in paths}

    def forward(self, model: Any, rngs: Rngs | None) -> Forward | None:
        """A function that calls a copy of the model, or None if it can't be called."""

        def call(tree: Any, /, *inputs: Any, **kwargs: Any) -> Any:
            if isinstance(rngs, Mapping):
                kwargs["rngs"] = nnx.Rngs(**rngs)
            elif rngs is not None:
                kwargs["rngs"] = rngs if callable(rngs) else nnx.Rngs(rngs)
            # A call advances statistics and random streams, so it gets copies.
            tree, inputs, kwargs = nnx.clone((tree, inputs, kwargs), graph=True)
            return tree(*inputs, **kwargs)

        return call if isinstance(model, nnx.Pytree) and callable(model) else None

    def for_evaluation(self, model: Any) -> Any:
        if isinstance(model, nnx.Module):
            model.eval()
        return model


def _layer_specs(module: Any, shapes: Mapping[str, Shape]) -> Specs:
    """The specs of one stock layer, from its sizes. Any other module has none."""
    if isinstance(module, nnx.LoRA) and "lora_a" in shapes:
        rank = shapes["lora_a"][-1]
        return {
            "lora_a": stock.lora(stock.dense((module.in_features, rank))),
            "lora_b": stock.lora(stock.dense((rank, module.out_features))),
        }
    if isinstance(module, nnx.Linear):
        kernel = stock.dense((module.in_features, module.out_features))
        return weighted("dense", kernel, (module.out_features,))
    if isinstance(module, nnx.LinearGeneral):
        batch = tuple(module.batch_axis.values())
        inputs, outputs = as_tuple(module.in_features), as_tuple(module.out_features)
        kernel = stock.dense((*batch, *inputs, *outputs), len(inputs), len(batch))
        return weighted("dense", kernel, (*batch, *outputs))
    if isinstance(module, nnx.Einsum):
        kernel = stock.einsum(as_tuple(module.kernel_shape), module.einsum_str)
        bias = None if module.bias_shape is None else as_tuple(module.bias_shape)
        return weighted("dense", kernel, bias)
    if isinstance(module, nnx.Conv):
        kernel = flax.conv(module, module.kernel_shape)
        return weighted("conv", kernel, (module.out_features,))
    if isinstance(module, nnx.ConvTranspose):
        kernel = flax.conv_transpose(module, module.kernel_shape)
        return weighted("conv_transpose", kernel, (module.out_features,))
    if isinstance(module, nnx.Embed):
        return {"embedding": stock.embedding((module.num_embeddings, module.features))}
    if isinstance(module, nnx.GroupNorm):
        shape = (module.num_groups * module.group_size,)
        return stock.norm("group", {"scale": shape, "bias": shape})
    norm_kind = stock.by_class(_NORMS, module)
    if norm_kind:
        shape = (module.num_features,)
        return stock.norm(norm_kind, {"scale": shape, "bias": shape})
    return {}


# Taking a graph apart, and building it again.


def _visit_graph(
    visitor: TreeVisitor, root: nnx.Pytree, position: NodePosition
) -> Builder:
    """Visits a module and all that it holds.

    The builder gives the module again. Asked for an overlay, which is a tree of plain
    values as an optimizer sees it, it gives a `State` of the parameters alone.
    """
    variable_builders = _visit_variables(visitor, root, position)
    graph, state = nnx.split(root, graph=True)
    builders, parameter_paths = {}, set()
    for path, entry in nnx.to_flat_state(state):
        if id(entry) in variable_builders:
            builders[path] = variable_builders[id(entry)]
        else:
            builders[path] = visitor.visit(entry, _bare_array_position(path, position))
        if isinstance(entry, nnx.Param):
            parameter_paths.add(path)

    def build(leaves: LeafValues) -> Any:
        flat = [(path, builder(leaves)) for path, builder in builders.items()]
        if not leaves.is_overlay:
            return nnx.merge(graph, nnx.from_flat_state(flat))
        return nnx.from_flat_state(
            [
                (path, variable.get_raw_value())
                for path, variable in flat
                if path in parameter_paths
            ]
        )

    return build


def _visit_variables(
    visitor: TreeVisitor,
    node: Any,
    position: NodePosition,
    ids_above: tuple[int, ...] = (),
) -> dict[int, Builder]:
    """Visits each variable under every path to it. Returns the builders by its id."""
    if isinstance(node, nnx.Variable):
        return {id(node): _visit_variable(visitor, node, position)}
    if id(node) in ids_above:  # The graph has a cycle.
        return {}
    if isinstance(node, nnx.Pytree):
        position = visitor.enter_module(node, position)
        ids_above = (*ids_above, id(node))
    builders: dict[int, Builder] = {}
    for key, child in _children(node):
        if not isinstance(child, int | float | str | None):
            child_position = position.child(name_of_key(key))
            builders |= _visit_variables(visitor, child, child_position, ids_above)
    return builders


def _children(node: Any) -> Iterable[tuple[Any, Any]]:
    """The keys and values in a module or a container that may hold variables."""
    if isinstance(node, nnx.Pytree):
        return vars(node).items()
    if isinstance(node, Mapping):
        return node.items()
    if isinstance(node, list | tuple):
        return zip(getattr(node, "_fields", range(len(node))), node, strict=True)
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return children_of(node) or ()
    return ()


def _bare_array_position(path: tuple[Any, ...], root: NodePosition) -> NodePosition:
    """The position of an array that is in no variable, and so is no parameter.

    The exception is a `WeightNorm`, whose scales Flax 0.12.8 keeps as bare arrays.
    """
    is_scale = path[-2:-1] == ("scales",) and isinstance(path[-1], tuple)
    if is_scale:
        path = (*path[:-1], name_of_key(path[-1]))
    else:
        root = root._replace(purpose=OTHER)
    return functools.reduce(NodePosition.child, map(str, path), root)


def _visit_variable(
    visitor: TreeVisitor, variable: nnx.Variable[Any], position: NodePosition
) -> Builder:
    """Visits the arrays in a variable. They are the same leaves under every path."""
    position = _inside_variable(variable, position)
    variable_id = id(variable)  # The builder must not hold the variable's arrays.
    entries, structure = jax.tree.flatten_with_path(variable)
    builders = []
    for number, (path, value) in enumerate(entries):
        # Only where a variable holds several arrays are their keys in the paths.
        names = map(key_name, path[1:] if len(entries) > 1 else ())
        value_position = functools.reduce(NodePosition.child, names, position)
        tie = (variable_id, number)
        builders.append(_visit_value(visitor, value, value_position, tie))

    def build(leaves: LeafValues) -> Any:
        if variable_id not in leaves.shared_nodes:
            values = [builder(leaves) for builder in builders]
            leaves.shared_nodes[variable_id] = jax.tree.unflatten(structure, values)
        return leaves.shared_nodes[variable_id]

    return build


def _inside_variable(
    variable: nnx.Variable[Any], position: NodePosition
) -> NodePosition:
    """`position`, with the purpose and the partitioning that a variable declares."""
    if isinstance(variable, nnx.Param):
        purpose = position.purpose or PARAMETER
    else:
        purpose = STATISTIC if isinstance(variable, nnx.BatchStat) else OTHER
    if isinstance(variable, _TRANSIENT_VARIABLES):
        position = position._replace(is_transient=True)
    metadata, partitioning = variable.get_metadata(), None
    if metadata.get("out_sharding"):
        partitioning = flax.Partitioned(
            metadata["out_sharding"],
            metadata.get("mesh"),
            metadata.get("sharding_rules"),
        )
    return position._replace(purpose=purpose, partitioning=partitioning)


def _visit_value(
    visitor: TreeVisitor, value: Any, position: NodePosition, tie: object
) -> Builder:
    """Visits what a variable holds: an array, a reference to one, or a Python value."""
    if is_array(value):
        return visitor.add_leaf(value, position, tie)
    if not isinstance(value, jax.Ref):
        return lambda leaves: leaves.default if leaves.is_overlay else value
    build_array = visitor.add_leaf(value[...], position, tie)

    def build_reference(leaves: LeafValues) -> Any:
        array = build_array(leaves)
        return array if leaves.is_overlay else jax.new_ref(array)

    return build_reference


def _is_variable(node: object) -> bool:
    return isinstance(node, nnx.Variable)
