"""Flax Linen: layers are seen by intercepting their calls while `init` is traced."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import jax
from flax import linen as nn
from flax import struct
from flax.core import meta

from jinit._core.geometry import Shape
from jinit._frameworks.record import Record
from jinit._params import stock
from jinit._params.infer import Custom
from jinit._params.paths import join, key_name, path_of
from jinit._params.spec import ModuleRules, Spec
from jinit._params.stock import as_tuple, weighted

_NORMS = {
    nn.BatchNorm: "batch",
    nn.LayerNorm: "layer",
    nn.RMSNorm: "rms",
    nn.GroupNorm: "group",
    nn.InstanceNorm: "instance",
}
_PARENTS = {
    nn.MultiHeadDotProductAttention: "attention",
    nn.LSTMCell: "lstm",
    nn.OptimizedLSTMCell: "lstm",
    nn.ConvLSTMCell: "conv_lstm",
    nn.GRUCell: "gru",
    nn.MGUCell: "rnn",
    nn.SimpleCell: "rnn",
}


def _layer(module: Any, shapes: Mapping[str, Shape], equation: Any) -> dict[str, Spec]:
    if kind := stock.lookup(_NORMS, module):
        return stock.norm(kind, shapes)
    if isinstance(module, nn.Embed) and "embedding" in shapes:
        return {"embedding": stock.embedding(shapes["embedding"])}
    if "kernel" not in shapes:
        return {}
    shape, bias = shapes["kernel"], shapes.get("bias")
    if isinstance(module, nn.Dense | nn.recurrent.DenseParams):
        return weighted("dense", stock.dense(shape), bias)
    if isinstance(module, nn.DenseGeneral):
        inputs, batch = len(as_tuple(module.axis)), len(as_tuple(module.batch_dims))
        return weighted("dense", stock.dense(shape, inputs, batch), bias)
    if isinstance(module, nn.Einsum):
        return weighted(
            "dense", stock.einsum(shape, module.einsum_str or equation), bias
        )
    if isinstance(module, nn.Conv):
        return weighted("conv", stock.conv(shape, module.feature_group_count), bias)
    if isinstance(module, nn.ConvLocal):
        taps = math.prod(as_tuple(module.kernel_size))
        kernel = stock.dense(shape, batch=len(shape) - 2)
        fans = (shape[-2], taps * shape[-1])
        return weighted("conv", dataclasses.replace(kernel, fixed_fans=fans), bias)
    if isinstance(module, nn.ConvTranspose):
        kernel, flip = stock.conv(shape), module.transpose_kernel
        kernel = stock.transposed(kernel, module.strides, swapped=flip, flipped=flip)
        return weighted("conv_transpose", kernel, bias)
    return {}


def module_path(module: Any) -> str:
    """Where a bound module's variables are. `path` is stale after `share_scope`."""
    names, scope = [], module.scope
    while scope.parent is not None:
        names.append(scope.name)
        scope = scope.parent
    return path_of((*scope.path, *reversed(names)))


def own_parameters(module: Any) -> dict[str, Any]:
    params = module.variables.get("params", {})
    return {name: v for name, v in params.items() if not isinstance(v, Mapping)}


class _AxisProbe(struct.PyTreeNode, meta.AxisMetadata[Any]):
    """A box that `scan` and `vmap` tell of each axis that they add."""

    value: Any
    layer_rank: int = struct.field(pytree_node=False)
    axes: Shape = struct.field(pytree_node=False, default=())

    def unbox(self) -> Any:
        return self.value

    def replace_boxed(self, val: Any) -> "_AxisProbe":
        return self.replace(value=val)

    def add_axis(self, index: int, params: dict[Any, Any]) -> "_AxisProbe":
        new = index % (self.layer_rank + len(self.axes) + 1)
        axes = tuple(sorted((new, *(axis + (axis >= new) for axis in self.axes))))
        return self.replace(value=meta.add_axis(self.value, index, params), axes=axes)

    def remove_axis(self, index: int, params: dict[Any, Any]) -> "_AxisProbe":
        gone = index % (self.layer_rank + len(self.axes))
        axes = tuple(axis - (axis > gone) for axis in self.axes if axis != gone)
        return self.replace(
            value=meta.remove_axis(self.value, index, params), axes=axes
        )


class _Recorder:
    def __init__(self, record: Record, probed: Collection[str]) -> None:
        self._record = record
        self._probed = probed
        self._parents: dict[str, str | None] = {}
        self._asked: set[str] = set()

    def __call__(
        self, method: Callable[..., Any], args: Any, kwargs: Any, context: Any
    ) -> Any:
        module = context.module
        if module.scope is None or not module.is_initializing():
            return method(*args, **kwargs)
        path = module_path(module)
        if kind := stock.lookup(_PARENTS, module):
            self._parents[path] = kind
        if hasattr(type(module), "init_rules") and context.method_name != "setup":
            self._ask_for_rules(module, path)
        before = own_parameters(module).keys()
        result = method(*args, **kwargs)
        created = {n: v for n, v in own_parameters(module).items() if n not in before}
        if created:
            equation = args[1] if len(args) > 1 else kwargs.get("einsum_str")
            self._note(module, path, created, equation)
        return result

    def _ask_for_rules(self, module: Any, path: str) -> None:
        if path not in self._asked:
            self._asked.add(path)
            rules = ModuleRules(path, type(module).__name__, module.init_rules())
            self._record.rules.append(rules)

    def _note(
        self, module: Any, path: str, created: dict[str, Any], equation: Any
    ) -> None:
        shapes = {
            name: tuple(leaves[0].shape)
            for name, value in created.items()
            if len(leaves := jax.tree.leaves(value)) == 1
            and hasattr(leaves[0], "shape")
        }
        specs = _layer(module, shapes, equation)
        if "kernel" in specs:
            parent, _, name = path.rpartition("/")
            specs = stock.in_flax_parent(specs, self._parents.get(parent), name)
        for name, shape in shapes.items():
            leaf = join(path, name)
            if isinstance(module, nn.WeightNorm):
                specs[name] = Spec("other", "scale", stock.plain(shape))
            self._record.add(
                leaf, shape, specs.get(name) or Custom(type(module).__name__)
            )
            value = created[name]
            if leaf in self._probed and not isinstance(value, _AxisProbe):
                module.put_variable("params", name, _AxisProbe(value, len(shape)))


@contextlib.contextmanager
def recording(record: Record, probed: Collection[str] = ()) -> Iterator[None]:
    with nn.intercept_methods(_Recorder(record, probed)):
        yield


def probed_axes(variables: Any) -> dict[str, Shape]:
    """The stack axes of each leaf that `recording` was asked to probe."""
    entries = jax.tree.leaves_with_path(variables, lambda x: isinstance(x, _AxisProbe))
    return {
        path_of(name for name in map(key_name, path) if name != "params"): probe.axes
        for path, probe in entries
        if isinstance(probe, _AxisProbe)
    }
