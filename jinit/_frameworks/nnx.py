"""Flax NNX: layers keep their sizes, and the rest of a stored shape is a stack."""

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
    Filling,
    Place,
    Walk,
    is_array,
)
from jinit._params import stock
from jinit._params.paths import key_name
from jinit._params.spec import Spec, stacked
from jinit._params.stock import as_tuple, weighted

_NORMS = {
    nnx.BatchNorm: "batch",
    nnx.LayerNorm: "layer",
    nnx.RMSNorm: "rms",
    nnx.GroupNorm: "group",
    nnx.InstanceNorm: "instance",
}
_PARENTS = {
    nnx.MultiHeadAttention: "attention",
    nnx.LSTMCell: "lstm",
    nnx.OptimizedLSTMCell: "lstm",
    nnx.GRUCell: "gru",
    nnx.SimpleCell: "rnn",
}


def _layer(module: Any, shapes: Mapping[str, Shape]) -> dict[str, Spec]:
    if isinstance(module, nnx.LoRA) and "lora_a" in shapes:
        rank = shapes["lora_a"][-1]
        return {
            "lora_a": stock.lora(stock.dense((module.in_features, rank))),
            "lora_b": stock.lora(stock.dense((rank, module.out_features))),
        }
    if isinstance(module, nnx.Linear):
        shape = (module.in_features, module.out_features)
        return weighted("dense", stock.dense(shape), shape[1:])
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
    if kind := stock.lookup(_NORMS, module):
        is_grouped = kind == "group"
        size = (
            module.num_groups * module.group_size if is_grouped else module.num_features
        )
        return stock.norm(kind, dict.fromkeys(("scale", "bias"), (size,)))
    return {}


def _is_variable(node: object) -> bool:
    return isinstance(node, nnx.Variable)


def _in_variable(variable: nnx.Variable[Any], place: Place) -> Place:
    if isinstance(variable, nnx.Param):
        purpose = place.purpose or PARAMETER
    else:
        purpose = STATISTIC if isinstance(variable, nnx.BatchStat) else OTHER
    metadata, partitioning = variable.get_metadata(), None
    if names := metadata.get("out_sharding"):
        rules = metadata.get("sharding_rules")
        partitioning = flax.Partitioned(names, metadata.get("mesh"), rules)
    return place._replace(purpose=purpose, partitioning=partitioning)


def _visit_content(walk: Walk, value: Any, place: Place, tie: object) -> Builder:
    if is_array(value):
        slot = walk.add(value, place, tie)
        return lambda filling: filling.values[slot]
    if isinstance(value, jax.Ref):
        slot = walk.add(value[...], place, tie)
        return lambda f: f.values[slot] if f.is_overlay else jax.new_ref(f.values[slot])
    return lambda filling: filling.default if filling.is_overlay else value


def _visit_variable(walk: Walk, variable: nnx.Variable[Any], place: Place) -> Builder:
    identity, place = id(variable), _in_variable(variable, place)
    entries, structure = jax.tree_util.tree_flatten_with_path(variable)
    builders = []
    for number, (path, value) in enumerate(entries):
        below = place
        for entry in path[1:] if len(entries) > 1 else ():
            below = below.down(key_name(entry))
        builders.append(_visit_content(walk, value, below, (identity, number)))

    def build(filling: Filling) -> Any:
        if identity not in filling.built:
            contents = [each(filling) for each in builders]
            filling.built[identity] = jax.tree.unflatten(structure, contents)
        return filling.built[identity]

    return build


def _children(node: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(node, nnx.Pytree):
        return vars(node).items()
    if isinstance(node, Mapping):
        return node.items()
    if isinstance(node, list | tuple):
        return zip(getattr(node, "_fields", range(len(node))), node, strict=True)
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        entries = jax.tree.leaves_with_path(node, is_leaf=lambda x: x is not node)
        return [(key_name(path[0]), child) for path, child in entries if path]
    return ()


def _visit_variables(
    walk: Walk, node: Any, place: Place, above: tuple[int, ...] = ()
) -> dict[int, Builder]:
    """Visits each variable under every path that leads to it; `split` gives one."""
    if isinstance(node, nnx.Variable):
        return {id(node): _visit_variable(walk, node, place)}
    if isinstance(node, nnx.Pytree):
        if id(node) in above:
            return {}  # a cycle
        place, above = walk.enter(node, place), (*above, id(node))
    found: dict[int, Builder] = {}
    for key, child in _children(node):
        if not isinstance(child, int | float | str | None):
            below = place.down(key_name(jax.tree_util.DictKey(key)))
            found |= _visit_variables(walk, child, below, above)
    return found


def _outside_variables(path: tuple[Any, ...], place: Place) -> Place:
    """A bare array is no parameter, except WeightNorm's scales in Flax 0.12.8."""
    if path[-2:-1] == ("scales",) and isinstance(path[-1], tuple):
        path = (*path[:-1], "/".join(map(str, path[-1])))
    else:
        place = place._replace(purpose=OTHER)
    return functools.reduce(Place.down, map(str, path), place)


def _visit_graph(walk: Walk, root: nnx.Pytree, place: Place) -> Builder:
    found = _visit_variables(walk, root, place)
    graph, state = nnx.split(root, graph=True)
    builders, trained = [], set()
    for path, entry in nnx.to_flat_state(state):
        builder = found.get(id(entry))
        if builder is None:
            builder = walk.visit(entry, _outside_variables(path, place))
        builders.append((path, builder))
        if isinstance(entry, nnx.Param):
            trained.add(path)

    def build(filling: Filling) -> Any:
        flat = [(path, each(filling)) for path, each in builders]
        if not filling.is_overlay:
            return nnx.merge(graph, nnx.from_flat_state(flat))
        return nnx.from_flat_state(
            [(path, each.get_raw_value()) for path, each in flat if path in trained]
        )

    return build


class NNX(Adapter):
    modules = (nnx.Pytree,)
    boxes = (nnx.Variable,)
    containers = (nnx.State,)

    def visit(self, walk: Walk, node: Any, place: Place) -> Builder:
        if isinstance(node, nnx.Variable):
            return _visit_variable(walk, node, place)
        if isinstance(node, nnx.Pytree):
            return _visit_graph(walk, node, place)
        if not place.boxes_parameters:
            has_variables = any(map(_is_variable, jax.tree.leaves(node, _is_variable)))
            place = place._replace(boxes_parameters=has_variables)
        return walk.visit_children(node, place, {})

    def specs(
        self, module: Any, parent: Any, name: str, shapes: Mapping[str, Shape]
    ) -> dict[str, Spec]:
        if isinstance(module, nnx.bridge.ToNNX):
            return Linen().specs(module.to_nnx__module, None, name, shapes)
        own = _layer(module, shapes)
        if "kernel" in own:
            own = stock.in_flax_parent(own, stock.lookup(_PARENTS, parent), name)
        return stacked(own, shapes)

    def magnitudes(self, module: Any) -> dict[str, tuple[str, Shape]]:
        if not isinstance(module, nnx.WeightNorm):
            return {}
        paths = ("/".join(map(str, keys)) for keys in module.scales or ())
        axes = flax.feature_axes(module)
        return {f"scales/{path}": (f"layer_instance/{path}", axes) for path in paths}

    def forward(self, model: Any, rngs: Rngs | None) -> Forward | None:
        def call(tree: Any, /, *inputs: Any, **kwargs: Any) -> Any:
            if isinstance(rngs, Mapping):
                kwargs["rngs"] = nnx.Rngs(**rngs)
            elif rngs is not None:
                kwargs["rngs"] = rngs if callable(rngs) else nnx.Rngs(rngs)
            # A call advances statistics and random streams, so it gets copies.
            tree, inputs, kwargs = nnx.clone((tree, inputs, kwargs), graph=True)
            return tree(*inputs, **kwargs)

        return call if isinstance(model, nnx.Pytree) and callable(model) else None
