"""Equinox: outputs come first, and layers keep their sizes also when stacked."""

from collections.abc import Mapping
from typing import Any

import jax
from equinox import Module, nn

from jinit._core.geometry import Shape
from jinit._frameworks.adapter import Adapter
from jinit._frameworks.walk import OTHER, Builder, ChildKind, NodePosition, TreeVisitor
from jinit._params import stock
from jinit._params.paths import key_name
from jinit._params.spec import Spec, stacked
from jinit._params.stock import Specs, in_cell, outputs_first, weighted

_LEAVES = ("weight", "bias")
_PROJECTIONS = {
    "query_proj": "query",
    "key_proj": "key",
    "value_proj": "value",
    "output_proj": "out",
}
# What a BatchNorm keeps in the `State`, in either of its modes, and how that starts.
_STATISTICS = {
    "ema_first_time_index": {"first_time": 1},
    "ema_state_index": {"running_mean": 0, "running_var": 0},
    "batch_counter": {"counter": 0},
    "batch_state_index": {"running_mean": 0, "running_var": 1},
}


class Equinox(Adapter):
    modules = (Module,)
    containers = (nn.State,)
    outputs_first = True

    def visit(self, visitor: TreeVisitor, node: Any, position: NodePosition) -> Builder:
        """Also finds a `BatchNorm`'s statistics, and the ties of a `Shared`."""
        if isinstance(node, nn.BatchNorm) and position.purpose != OTHER:
            _expect_statistics(visitor, node, position)
        if isinstance(node, nn.State):
            _supply_statistics(visitor, node, position)
        if isinstance(node, nn.State | nn.StateIndex):
            return visitor.visit_children(node, position, ChildKind(OTHER))
        if not isinstance(node, nn.Shared):
            return super().visit(visitor, node, position)

        # A `Shared` stores a tied array once, and puts it in its other places when it
        # is called. So it is called on tokens, to see where each of them turns up.
        with_tokens = jax.tree.map(visitor.tie_token, node)
        builder = super().visit(visitor, with_tokens, position)
        try:
            completed = with_tokens()
        except (AttributeError, TypeError):
            # Its `get` computes on the array, as a transpose does, so it is no tie.
            return builder
        visitor.visit(completed, position.child("pytree"))
        return builder

    def for_evaluation(self, model: Any) -> Any:
        return nn.inference_mode(model)

    def specs(
        self, module: Any, parent: Any, name: str, shapes: Mapping[str, Shape]
    ) -> Specs:
        """The specs of a stock layer, with the stack axes that its shapes show."""
        specs = _layer_specs(module)
        if isinstance(parent, nn.MultiheadAttention) and name in _PROJECTIONS:
            specs = stock.in_attention(specs, _PROJECTIONS[name], parent.num_heads)
        return stacked(specs, shapes)

    def magnitudes(self, module: Any) -> dict[str, tuple[str, Shape]]:
        """A `WeightNorm`'s `g`, with its kernel's path and the axes it runs along."""
        if not isinstance(module, nn.WeightNorm):
            return {}
        axes = () if module.axis is None else (module.axis,)
        return {"g": (f"layer/{module.weight_name}", axes)}


def _layer_specs(module: Any) -> Specs:
    """The specs of one stock layer, from its sizes. Any other module has none."""
    if isinstance(module, nn.Linear):
        sizes = (module.out_features, module.in_features)
        shape = tuple(1 if size == "scalar" else size for size in sizes)
        return weighted("dense", outputs_first(shape), shape[:1], _LEAVES)
    if isinstance(module, nn.Conv | nn.ConvTranspose):
        return _conv_specs(module)
    if isinstance(module, nn.Embedding):
        shape = (module.num_embeddings, module.embedding_size)
        return {"weight": stock.embedding(shape)}
    if isinstance(module, nn.LSTMCell):
        return _cell_specs(module, "lstm", stock.LSTM_GATES)
    if isinstance(module, nn.GRUCell):
        return _cell_specs(module, "gru", stock.GRU_GATES)
    if isinstance(module, nn.LayerNorm | nn.RMSNorm):
        kind = "layer" if isinstance(module, nn.LayerNorm) else "rms"
        return stock.norm(kind, dict.fromkeys(_LEAVES, module.shape))
    if isinstance(module, nn.GroupNorm):
        return stock.norm("group", dict.fromkeys(_LEAVES, (module.channels or 0,)))
    if isinstance(module, nn.BatchNorm):
        return stock.norm("batch", dict.fromkeys(_LEAVES, (module.input_size,)))
    return {}


def _conv_specs(module: nn.Conv | nn.ConvTranspose) -> Specs:
    """The specs of a convolution, whose bias has size 1 on each spatial axis."""
    channels = (module.out_channels, module.in_channels // module.groups)
    kernel = outputs_first((*channels, *module.kernel_size), module.groups)
    bias = (module.out_channels,) + (1,) * module.num_spatial_dims
    if isinstance(module, nn.Conv):
        kernel = stock.with_padding(kernel, module.padding, module.dilation)
        return weighted("conv", kernel, bias, _LEAVES)
    kernel = stock.transposed(kernel, module.stride)
    kernel = stock.with_padding(kernel, module.padding, module.dilation, crops=True)
    return weighted("conv_transpose", kernel, bias, _LEAVES)


def _cell_specs(module: Any, layer: str, gates: tuple[str, ...]) -> Specs:
    """The specs of an LSTM or GRU cell, whose leaves hold all gates side by side."""
    hidden = module.hidden_size
    outputs = len(gates) * hidden
    input_kernel = outputs_first((outputs, module.input_size))
    specs = weighted(layer, input_kernel, (outputs,), ("weight_ih", "bias"))
    state_kernel = outputs_first((outputs, hidden))
    specs["weight_hh"] = Spec(layer, "recurrent_kernel", state_kernel)
    # A GRU has a second bias, for the state's part of its last gate alone.
    last_gate = weighted(layer, outputs_first((hidden, hidden)), (hidden,))
    last_bias = {"bias_n": last_gate["bias"]}
    return in_cell(specs, layer, gates) | in_cell(last_bias, layer, gates[-1:])


def _expect_statistics(
    visitor: TreeVisitor, norm: nn.BatchNorm, position: NodePosition
) -> None:
    """Names a norm's running statistics. It holds only their markers."""
    for field, starts in _STATISTICS.items():
        index = getattr(norm, field, None)
        if index is not None:
            for number, (name, start) in enumerate(starts.items()):
                names = (*position.names, name)
                visitor.expect_statistic((index.marker, number), names, start)


def _supply_statistics(
    visitor: TreeVisitor, state: Any, position: NodePosition
) -> None:
    """Says where a `State` stores the arrays for each marker."""
    values, markers = state.tree_flatten()
    for slot, (value, marker) in enumerate(zip(values, markers, strict=True)):
        for number, (path, _) in enumerate(jax.tree.leaves_with_path(value)):
            address = (*position.address, str(slot), *map(key_name, path))
            visitor.supply_statistic((marker, number), address)
