"""Haiku: layers are seen as they create their parameters, while `init` is traced.

An interceptor tracks which modules are running, and a creator notes each parameter's
shape. Both know a module by its name and by the prefix that `lift` or `layer_stack`
puts before that. When the init ends, each module's class says what its parameters are.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import haiku as hk

from jinit._core.geometry import Shape
from jinit._frameworks.adapter import Adapter
from jinit._frameworks.record import LayerRecord, SeenParam, rules_of_module
from jinit._params import stock
from jinit._params.infer import CustomParam
from jinit._params.paths import join, path_of
from jinit._params.spec import Spec
from jinit._params.stock import Specs, weighted

_LEAVES = ("w", "b")
_NORMS = {
    hk.BatchNorm: "batch",
    hk.LayerNorm: "layer",
    hk.RMSNorm: "rms",
    hk.GroupNorm: "group",
    hk.InstanceNorm: "instance",
}


class Haiku(Adapter):
    @contextlib.contextmanager
    def recording(self, record: LayerRecord) -> Iterator[None]:
        recorder = _HaikuRecorder(record)
        with hk.intercept_methods(recorder.intercept):
            yield
        recorder.finish()


class _HaikuRecorder:
    """Watches one init, and then fills the record."""

    def __init__(self, record: LayerRecord) -> None:
        self._record = record
        self._running: list[Any] = []  # the modules in a call, the outermost first
        # Both by a module's prefix and name.
        self._modules: dict[tuple[str, str], Any] = {}
        self._shapes: dict[tuple[str, str], dict[str, Shape]] = defaultdict(dict)

    def intercept(
        self, method: Callable[..., Any], args: Any, kwargs: Any, context: Any
    ) -> Any:
        """Runs one method of a module."""
        self._record.libraries.add("haiku")
        with contextlib.ExitStack() as stack:
            if not self._running:
                # A creator can be installed only inside `hk.transform`, so no sooner.
                stack.enter_context(hk.custom_creator(self._create))
            self._running.append(context.module)
            stack.callback(self._running.pop)
            return method(*args, **kwargs)

    def _create(
        self,
        create: Callable[..., Any],
        shape: Any,
        dtype: Any,
        init: Any,
        context: Any,
    ) -> Any:
        """Creates one parameter, and notes its shape and the modules that hold it."""
        prefix, owner = context.lifted_prefix_name or "", context.module_name
        self._shapes[prefix, owner][context.name] = tuple(shape)
        for module in list(self._running):
            name = getattr(module, "module_name", None)
            if name is None:
                continue
            if f"{owner}/".startswith(f"{name}/"):
                self._note_module(module, prefix)
            elif f"{prefix}/".startswith(f"{name}/"):  # It is outside the `lift`.
                self._note_module(module, "")
        return create(shape, dtype, init)

    def _note_module(self, module: Any, prefix: str) -> None:
        """Keeps a module and its `init_rules`, the first time that it is seen."""
        key = (prefix, module.module_name)
        if key not in self._modules:
            self._modules[key] = module
            self._record.rules |= rules_of_module(module, path_of(key))

    def finish(self) -> None:
        """Records what each parameter is, now that its layer's shapes are known."""
        for (prefix, module_name), shapes in self._shapes.items():
            module = self._modules.get((prefix, module_name))
            specs = _layer_specs(module, shapes)
            if "w" in specs:
                parent_name, _, name = module_name.rpartition("/")
                # A layer that a method makes is named as in "parent/~_method/linear".
                parent = self._modules.get((prefix, parent_name.partition("/~_")[0]))
                specs = _in_parent(specs, parent, name)
            for leaf, shape in shapes.items():
                meaning = specs.get(leaf) or CustomParam(type(module).__name__)
                seen = SeenParam(shape, meaning)
                # A path keeps its "~" where dropping that would make two paths equal.
                full_name = join(prefix, module_name, leaf)
                self._record.seen[full_name] = seen
                self._record.seen.setdefault(path_of([full_name]), seen)


def _layer_specs(module: Any, shapes: Mapping[str, Shape]) -> Specs:
    """The specs of a stock layer that created these shapes. Other modules have none."""
    norm_kind = stock.by_class(_NORMS, module)
    if norm_kind:
        return stock.norm(norm_kind, shapes)
    if isinstance(module, hk.Embed) and "embeddings" in shapes:
        return {"embeddings": stock.embedding(shapes["embeddings"])}
    if isinstance(module, hk.GRU) and shapes.keys() >= {"w_i", "w_h", "b"}:
        return stock.haiku_gru(shapes)
    if isinstance(module, hk.Bias) and "b" in shapes:
        return {"b": Spec("other", "bias", stock.plain(shapes["b"]))}
    if "w" not in shapes:
        return {}
    shape, bias = shapes["w"], shapes.get("b")
    if isinstance(module, hk.Linear):
        return weighted("dense", stock.dense(shape), bias, _LEAVES)
    if isinstance(module, hk.ConvND):
        kernel = stock.conv(shape, module.feature_group_count)
        kernel = stock.with_padding(kernel, module.padding, module.kernel_dilation)
        return weighted("conv", kernel, bias, _LEAVES)
    if isinstance(module, hk.DepthwiseConv1D | hk.DepthwiseConv2D | hk.DepthwiseConv3D):
        kernel = stock.conv(shape, groups=shape[-1] // module.channel_multiplier)
        kernel = stock.with_padding(kernel, module.padding, module.rhs_dilation)
        return weighted("conv", kernel, bias, _LEAVES)
    if isinstance(module, hk.ConvNDTranspose):
        kernel = stock.transposed(stock.conv(shape), module.stride, swapped=True)
        crops = isinstance(module.padding, str)
        kernel = stock.with_padding(kernel, module.padding, crops=crops)
        return weighted("conv_transpose", kernel, bias, _LEAVES)
    return {}


def _in_parent(specs: Specs, parent: Any, name: str) -> Specs:
    """A layer's specs, adjusted if it is the child `name` of an attention or a cell."""
    if isinstance(parent, hk.MultiHeadAttention):
        projection = name if name in stock.QUERY_KEY_VALUE else "out"
        return stock.in_attention(specs, projection)
    if isinstance(parent, hk.LSTM) and name == "linear":
        return stock.in_haiku_lstm(specs)
    if isinstance(parent, hk.Conv1DLSTM | hk.Conv2DLSTM | hk.Conv3DLSTM):
        return stock.in_conv_lstm(specs, recurrent=name == "hidden_to_hidden")
    if isinstance(parent, hk.VanillaRNN):
        biases = 2 if parent.double_bias else 1
        recurrent = name != "linear"
        return stock.in_cell(specs, "rnn", (), recurrent=recurrent, biases=biases)
    return specs
