"""Haiku: layers are seen as they create their parameters, while `init` is traced."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import haiku as hk

from jinit._core.geometry import Shape
from jinit._frameworks.adapter import Adapter
from jinit._frameworks.record import LayerRecord
from jinit._params import stock
from jinit._params.infer import CustomParam
from jinit._params.padding import padded
from jinit._params.paths import join, path_of
from jinit._params.spec import ModuleRules, Spec
from jinit._params.stock import in_cell, weighted

_NAMES = ("w", "b")
# InstanceNorm is a subclass of LayerNorm, and is found before it.
_NORMS = {
    hk.BatchNorm: "batch",
    hk.LayerNorm: "layer",
    hk.RMSNorm: "rms",
    hk.GroupNorm: "group",
    hk.InstanceNorm: "instance",
}
_CONV_LSTMS = (hk.Conv1DLSTM, hk.Conv2DLSTM, hk.Conv3DLSTM)


def _layer(module: Any, shapes: Mapping[str, Shape]) -> dict[str, Spec]:
    if kind := stock.lookup(_NORMS, module):
        return stock.norm(kind, shapes)
    if isinstance(module, hk.Embed) and "embeddings" in shapes:
        return {"embeddings": stock.embedding(shapes["embeddings"])}
    if isinstance(module, hk.GRU) and shapes.keys() >= {"w_i", "w_h", "b"}:
        return stock.split_gru(shapes)
    if isinstance(module, hk.Bias) and "b" in shapes:
        return {"b": Spec("other", "bias", stock.plain(shapes["b"]))}
    if "w" not in shapes:
        return {}
    shape, bias = shapes["w"], shapes.get("b")
    if isinstance(module, hk.Linear):
        return weighted("dense", stock.dense(shape), bias, _NAMES)
    if isinstance(module, hk.ConvND):
        kernel = stock.conv(shape, module.feature_group_count)
        kernel = padded(kernel, module.padding, module.kernel_dilation)
        return weighted("conv", kernel, bias, _NAMES)
    if isinstance(module, hk.DepthwiseConv1D | hk.DepthwiseConv2D | hk.DepthwiseConv3D):
        kernel = stock.conv(shape, shape[-1] // module.channel_multiplier)
        kernel = padded(kernel, module.padding, module.rhs_dilation)
        return weighted("conv", kernel, bias, _NAMES)
    if isinstance(module, hk.ConvNDTranspose):
        kernel = stock.transposed(stock.conv(shape), module.stride, swapped=True)
        kernel = padded(kernel, module.padding, crops=isinstance(module.padding, str))
        return weighted("conv_transpose", kernel, bias, _NAMES)
    return {}


def _in_parent(specs: dict[str, Spec], parent: Any, name: str) -> dict[str, Spec]:
    if isinstance(parent, hk.MultiHeadAttention):
        return stock.in_attention(specs, name if name in stock.PROJECTIONS else "out")
    if isinstance(parent, hk.LSTM) and name == "linear":
        return stock.fused_lstm(specs)
    if isinstance(parent, _CONV_LSTMS):
        gates, recurrent = stock.LSTM_GATES_CELL_FIRST, name == "hidden_to_hidden"
        return in_cell(
            specs, "lstm", gates, recurrent=recurrent, biases=2, forget_offset=1
        )
    if isinstance(parent, hk.VanillaRNN):
        biases = 1 + parent.double_bias
        return in_cell(specs, "rnn", (), recurrent=name != "linear", biases=biases)
    return specs


class _Recorder:
    def __init__(self, record: LayerRecord) -> None:
        self._record = record
        self._calls: list[Any] = []
        # Both by the prefix that `lift` or `layer_stack` adds, and the module's name.
        self._modules: dict[tuple[str, str], Any] = {}
        self._shapes: dict[tuple[str, str], dict[str, Shape]] = {}

    def intercept(
        self, method: Callable[..., Any], args: Any, kwargs: Any, context: Any
    ) -> Any:
        self._record.libraries.add("haiku")
        # A creator can only be installed inside hk.transform, so at the outermost call.
        with (
            contextlib.nullcontext() if self._calls else hk.custom_creator(self._create)
        ):
            self._calls.append(context.module)
            try:
                return method(*args, **kwargs)
            finally:
                self._calls.pop()

    def _create(
        self,
        create: Callable[..., Any],
        shape: Any,
        dtype: Any,
        init: Any,
        context: Any,
    ) -> Any:
        prefix, owner = context.lifted_prefix_name or "", context.module_name
        self._shapes.setdefault((prefix, owner), {})[context.name] = tuple(shape)
        for module in list(self._calls):
            name = getattr(module, "module_name", None)
            if name is None:
                continue
            if f"{owner}/".startswith(f"{name}/"):
                self._meet(module, prefix)
            elif f"{prefix}/".startswith(f"{name}/"):
                self._meet(module, "")
        return create(shape, dtype, init)

    def _meet(self, module: Any, prefix: str) -> None:
        if (prefix, module.module_name) not in self._modules:
            self._modules[prefix, module.module_name] = module
            if hasattr(type(module), "init_rules"):
                path = path_of((prefix, module.module_name))
                rules = ModuleRules(path, type(module).__name__, module.init_rules())
                self._record.rules.append(rules)

    def finish(self) -> None:
        for (prefix, module_name), shapes in self._shapes.items():
            module = self._modules.get((prefix, module_name))
            parent_name, _, name = module_name.rpartition("/")
            parent = self._modules.get((prefix, parent_name.partition("/~_")[0]))
            specs = _layer(module, shapes)
            if "w" in specs:
                specs = _in_parent(specs, parent, name)
            for leaf, shape in shapes.items():
                meaning = specs.get(leaf) or CustomParam(type(module).__name__)
                # The full name serves where dropping "~" would make two paths equal.
                full_name = join(prefix, module_name, leaf)
                self._record.seen[full_name] = (shape, meaning)
                self._record.add(path_of([full_name]), shape, meaning)


class Haiku(Adapter):
    @contextlib.contextmanager
    def recording(self, record: LayerRecord) -> Iterator[None]:
        recorder = _Recorder(record)
        with hk.intercept_methods(recorder.intercept):
            yield
        recorder.finish()
