"""Flax NNX: layers keep their sizes, and the rest of a stored shape is a stack."""

from collections.abc import Mapping
from typing import Any

from flax import nnx

from jinit._core.geometry import Shape
from jinit._params import stock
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


def _layer(module: Any) -> dict[str, Spec]:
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
        kernel = stock.conv(module.kernel_shape, module.feature_group_count)
        return weighted("conv", kernel, (module.out_features,))
    if isinstance(module, nnx.ConvTranspose):
        kernel, flip = stock.conv(module.kernel_shape), module.transpose_kernel
        kernel = stock.transposed(kernel, module.strides, swapped=flip, flipped=flip)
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


def specs(
    module: Any, parent: Any, name: str, shapes: Mapping[str, Shape]
) -> dict[str, Spec]:
    own = _layer(module)
    if "kernel" in own:
        own = stock.in_flax_parent(own, stock.lookup(_PARENTS, parent), name)
    return stacked(own, shapes)
