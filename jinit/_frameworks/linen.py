"""Flax Linen: layers are seen by intercepting their calls while `init` is traced."""

import logging
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
from flax import linen as nn
from flax.core import meta

from jinit._core.geometry import Shape
from jinit._frameworks import flax
from jinit._frameworks.adapter import Adapter, Context, Forward, Rngs
from jinit._frameworks.linen_stacks import AxisProbe, probed_axes
from jinit._frameworks.record import LayerRecord, SeenParam
from jinit._frameworks.walk import Builder, Child, Place, Walk
from jinit._params import stock
from jinit._params.infer import CustomParam
from jinit._params.paths import join, path_of
from jinit._params.spec import ModuleRules, Spec, stacked
from jinit._params.stock import as_tuple, weighted

_log = logging.getLogger("jinit")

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
    if isinstance(module, nn.Einsum) and (equation := module.einsum_str or equation):
        return weighted("dense", stock.einsum(shape, equation), bias)
    if isinstance(module, nn.Conv):
        return weighted("conv", flax.conv(module, shape), bias)
    if isinstance(module, nn.ConvLocal):
        return weighted("conv", flax.conv_local(module, shape), bias)
    if isinstance(module, nn.ConvTranspose):
        return weighted("conv_transpose", flax.conv_transpose(module, shape), bias)
    return {}


def _stack_depth(module: Any, shapes: Mapping[str, Shape]) -> int:
    """How many more axes the stored parameters have than one such layer's."""
    if isinstance(module, nn.Conv | nn.ConvLocal | nn.ConvTranspose):
        rank = len(as_tuple(module.kernel_size)) + 2
    elif isinstance(module, nn.DenseGeneral):
        rank = sum(
            len(as_tuple(each))
            for each in (module.batch_dims, module.axis, module.features)
        )
    elif isinstance(module, nn.Einsum):
        rank = len(module.shape)
    elif stock.lookup(_NORMS, module):
        rank = len(
            as_tuple(getattr(module, "feature_axes", getattr(module, "axis", -1)))
        )
    else:
        rank = 2
    return max(max(map(len, shapes.values())) - rank, 0)


def _module_path(module: Any) -> str:
    """Where a bound module's variables are. `path` is stale after `share_scope`."""
    names, scope = [], module.scope
    while scope.parent is not None:
        names.append(scope.name)
        scope = scope.parent
    return path_of((*scope.path, *reversed(names)))


def _own_parameters(module: Any) -> dict[str, Any]:
    params = module.variables.get("params", {})
    return {name: v for name, v in params.items() if not isinstance(v, Mapping)}


def _is_bridge(module: Any) -> bool:
    bridge = sys.modules.get("flax.nnx.bridge")
    return bridge is not None and isinstance(module, bridge.ToLinen)


class _Recorder:
    def __init__(self, record: LayerRecord, probed: Collection[str]) -> None:
        self._record = record
        self._probed = probed
        self._parents: dict[str, str | None] = {}
        self._asked: set[str] = set()
        self._depth = 0
        # One init may run several models, whose paths may be alike.
        self._root: object = None
        self._in_root: dict[str, SeenParam] = {}

    def __call__(
        self, method: Callable[..., Any], args: Any, kwargs: Any, context: Any
    ) -> Any:
        module = context.module
        if module.scope is None or not module.is_initializing():
            return method(*args, **kwargs)
        path = _module_path(module)
        self._record.libraries.add("linen")
        if kind := stock.lookup(_PARENTS, module):
            self._parents[path] = kind
        if hasattr(type(module), "init_rules") and context.method_name != "setup":
            self._ask_for_rules(module, path)
        if not self._depth and module.scope.root is not self._root:
            self._root, self._in_root = module.scope.root, {}
        if _is_bridge(module) and context.method_name != "__call__":
            # It hands the NNX module that it has built to one of its own methods.
            for built in args:
                for name, sighting in self._record.read_module(built).items():
                    self._add(join(path, name), sighting)
        before = _own_parameters(module).keys()
        self._depth += 1
        try:
            result = method(*args, **kwargs)
        finally:
            self._depth -= 1
        created = {n: v for n, v in _own_parameters(module).items() if n not in before}
        if created:
            equation = args[1] if len(args) > 1 else kwargs.get("einsum_str")
            self._note(module, path, created, equation)
        if not self._depth:
            self._note_arrays(path, module.variables.get("params", {}))
        return result

    def _add(self, path: str, sighting: SeenParam) -> None:
        self._record.add(path, *sighting)
        self._in_root.setdefault(path, sighting)

    def _note_arrays(self, path: str, params: Any) -> None:
        for name, value in params.items():
            if isinstance(value, Mapping):
                self._note_arrays(join(path, name), value)
            elif sighting := self._in_root.get(join(path, name)):
                for array in jax.tree.leaves(value):
                    self._record.arrays[id(array)] = (array, sighting)

    def _ask_for_rules(self, module: Any, path: str) -> None:
        if path not in self._asked:
            self._asked.add(path)
            rules = ModuleRules(path, type(module).__name__, module.init_rules())
            self._record.rules.append(rules)

    def _note(
        self, module: Any, path: str, created: dict[str, Any], equation: Any
    ) -> None:
        arrays = {
            name: leaves[0]
            for name, value in created.items()
            if len(leaves := jax.tree.leaves(value)) == 1
            and hasattr(leaves[0], "shape")
        }
        shapes = {name: tuple(array.shape) for name, array in arrays.items()}
        specs = _layer(module, shapes, equation)
        if "kernel" in specs:
            parent, _, name = path.rpartition("/")
            specs = stock.in_flax_parent(specs, self._parents.get(parent), name)
        for name, shape in shapes.items():
            leaf = join(path, name)
            if isinstance(module, nn.WeightNorm):
                specs[name] = Spec("other", "scale", stock.plain(shape))
                self._record.feature_axes[leaf] = flax.feature_axes(module)
            self._add(
                leaf, (shape, specs.get(name) or CustomParam(type(module).__name__))
            )
            value = created[name]
            if leaf in self._probed and not isinstance(value, AxisProbe):
                module.put_variable("params", name, AxisProbe(value, len(shape)))


class Linen(Adapter):
    definitions = (nn.Module,)
    boxes = (meta.AxisMetadata,)

    def visit(self, walk: Walk, node: Any, place: Place) -> Builder:
        if not isinstance(node, meta.AxisMetadata):
            return super().visit(walk, node, place)
        partitioning = None
        if isinstance(node, meta.Partitioned):
            partitioning = flax.Partitioned(
                node.names,
                node.mesh,
                getattr(node, "rules", None),
                isinstance(node, nn.LogicallyPartitioned),
            )
        has_parts = len(jax.tree.leaves(node, lambda child: child is not node)) > 1
        content = Child(place.purpose, is_named=has_parts, is_addressed=has_parts)
        return walk.visit_children(
            node, place._replace(partitioning=partitioning), content
        )

    def specs(
        self, module: Any, parent: Any, name: str, shapes: Mapping[str, Shape]
    ) -> dict[str, Spec]:
        """For a layer inside NNX, which holds the parameters for it."""
        depth = _stack_depth(module, shapes)
        one_layer = {name: shape[depth:] for name, shape in shapes.items()}
        return stacked(_layer(module, one_layer, None), shapes)

    def recording(self, record: LayerRecord) -> Context:
        return nn.intercept_methods(_Recorder(record, ()))

    def look_again(
        self,
        record: LayerRecord,
        model: object,
        shapes: Mapping[str, Shape],
        retrace: Callable[[], Any],
    ) -> None:
        if not isinstance(model, nn.Module) and record.libraries != {"linen"}:
            return
        # A warm nn.jit cache skips its module's code, and nothing is intercepted.
        is_hidden = not shapes.keys() <= record.seen.keys()

        def probe(paths: Collection[str]) -> None:
            recorder = _Recorder(record, paths)
            try:
                with nn.intercept_methods(recorder), jax.disable_jit(is_hidden):
                    record.stack_axes |= probed_axes(retrace())
            except Exception as error:
                # The first trace worked, so this only leaves more to be inferred.
                _log.debug("The init could not be traced a second time: %r", error)

        if is_hidden:
            probe(())
        if unsure := {p for p in shapes if len(record.candidates(p, shapes[p])) > 1}:
            probe(unsure)

    def forward(self, model: Any, rngs: Rngs | None) -> Forward:
        keys: dict[str, object] = {"params": jax.random.key(0)}
        if rngs is not None:
            keys |= rngs if isinstance(rngs, Mapping) else {"params": rngs}

        def apply(variables: Any, /, *inputs: Any, **kwargs: Any) -> Any:
            if "params" not in variables:
                variables = {"params": variables}
            # An init fills the cache from a whole sequence, which it would then refuse.
            variables = {k: v for k, v in variables.items() if k != "cache"}
            kwargs |= {"rngs": keys, "mutable": nn.DenyList("params")}
            output, _ = model.apply(variables, *inputs, **kwargs)
            return output

        return apply
