"""Equinox: outputs come first, and layers keep their sizes also when stacked."""

from collections.abc import Mapping
from typing import Any

import jax
from equinox import Module, nn

from jinit._core.geometry import Shape
from jinit._frameworks.adapter import Adapter
from jinit._frameworks.walk import OTHER, Builder, Child, Place, Walk
from jinit._params import stock
from jinit._params.padding import padded
from jinit._params.paths import key_name
from jinit._params.spec import Spec, stacked
from jinit._params.stock import in_cell, outputs_first, weighted

_NAMES = ("weight", "bias")
_PROJECTIONS = dict(
    zip(
        ("query_proj", "key_proj", "value_proj", "output_proj"),
        stock.PROJECTIONS,
        strict=True,
    )
)

# What a BatchNorm keeps in the `State`, in either of its modes, and how that starts.
_STATISTICS = {
    "ema_first_time_index": {"first_time": 1},
    "ema_state_index": {"running_mean": 0, "running_var": 0},
    "batch_counter": {"counter": 0},
    "batch_state_index": {"running_mean": 0, "running_var": 1},
}


def _cell(module: Any, layer: str, gates: tuple[str, ...]) -> dict[str, Spec]:
    hidden, fused = module.hidden_size, len(gates) * module.hidden_size
    inputs = outputs_first((fused, module.input_size))
    state, last = outputs_first((fused, hidden)), outputs_first((hidden, hidden))
    return {
        **in_cell(weighted(layer, last, (hidden,), ("", "bias_n")), layer, gates[-1:]),
        **in_cell(
            weighted(layer, inputs, (fused,), ("weight_ih", "bias")), layer, gates
        ),
        **in_cell(
            weighted(layer, state, None, ("weight_hh", "")),
            layer,
            gates,
            recurrent=True,
        ),
    }


def _layer(module: Any) -> dict[str, Spec]:
    if isinstance(module, nn.Linear):
        sizes = (module.out_features, module.in_features)
        shape = tuple(1 if size == "scalar" else size for size in sizes)
        return weighted("dense", outputs_first(shape), shape[:1], _NAMES)
    if isinstance(module, nn.Conv | nn.ConvTranspose):
        shape = (module.out_channels, module.in_channels // module.groups)
        kernel = outputs_first((*shape, *module.kernel_size), module.groups)
        bias = (module.out_channels, *(1,) * module.num_spatial_dims)
        if isinstance(module, nn.Conv):
            kernel = padded(kernel, module.padding, module.dilation)
            return weighted("conv", kernel, bias, _NAMES)
        kernel = stock.transposed(kernel, module.stride)
        kernel = padded(kernel, module.padding, module.dilation, crops=True)
        return weighted("conv_transpose", kernel, bias, _NAMES)
    if isinstance(module, nn.Embedding):
        return {
            "weight": stock.embedding((module.num_embeddings, module.embedding_size))
        }
    if isinstance(module, nn.LSTMCell):
        return _cell(module, "lstm", stock.LSTM_GATES)
    if isinstance(module, nn.GRUCell):
        return _cell(module, "gru", stock.GRU_GATES)
    if isinstance(module, nn.LayerNorm | nn.RMSNorm):
        kind = "layer" if isinstance(module, nn.LayerNorm) else "rms"
        return stock.norm(kind, dict.fromkeys(_NAMES, module.shape))
    if isinstance(module, nn.GroupNorm):
        return stock.norm("group", dict.fromkeys(_NAMES, (module.channels or 0,)))
    if isinstance(module, nn.BatchNorm):
        return stock.norm("batch", dict.fromkeys(_NAMES, (module.input_size,)))
    return {}


def _expect_statistics(walk: Walk, norm: nn.BatchNorm, place: Place) -> None:
    for field, starts in _STATISTICS.items():
        if (index := getattr(norm, field, None)) is not None:
            for number, (name, start) in enumerate(starts.items()):
                walk.expect((index.marker, number), (*place.names, name), start)


def _supply_statistics(walk: Walk, state: Any, place: Place) -> None:
    values, markers = state.tree_flatten()
    for position, (value, marker) in enumerate(zip(values, markers, strict=True)):
        for number, (path, _) in enumerate(jax.tree.leaves_with_path(value)):
            address = (*place.address, str(position), *map(key_name, path))
            walk.supply((marker, number), address)


class Equinox(Adapter):
    modules = (Module,)
    containers = (nn.State,)
    outputs_first = True

    def visit(self, walk: Walk, node: Any, place: Place) -> Builder:
        if isinstance(node, nn.BatchNorm) and place.purpose != OTHER:
            _expect_statistics(walk, node, place)
        if isinstance(node, nn.State):
            _supply_statistics(walk, node, place)
        if isinstance(node, nn.State | nn.StateIndex):
            return walk.visit_children(node, place, Child(OTHER))
        if not isinstance(node, nn.Shared):
            return super().visit(walk, node, place)
        # A tie: stand-ins show where calling it puts each array.
        marked = jax.tree.map(walk.stand_in, node)
        builder = super().visit(walk, marked, place)
        try:
            completed = marked()
        except (AttributeError, TypeError):
            # `get` computes on the array, as a transpose does, so it is no tie.
            return builder
        walk.visit(completed, place.down("pytree"))
        return builder

    def magnitudes(self, module: Any) -> dict[str, tuple[str, Shape]]:
        if not isinstance(module, nn.WeightNorm):
            return {}
        axes = () if module.axis is None else (module.axis,)
        return {"g": (f"layer/{module.weight_name}", axes)}

    def specs(
        self, module: Any, parent: Any, name: str, shapes: Mapping[str, Shape]
    ) -> dict[str, Spec]:
        own = _layer(module)
        if isinstance(parent, nn.MultiheadAttention) and name in _PROJECTIONS:
            own = stock.in_attention(own, _PROJECTIONS[name], parent.num_heads)
        return stacked(own, shapes)
