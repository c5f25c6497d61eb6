"""Flax Linen: layers are seen by intercepting their calls while `init` is traced.

A Linen module holds no arrays. But the parameters that appear in its scope during one
of its methods are its own, and its class says what they are. The init is traced again
in two cases: if `nn.jit` answered from its cache, so that no method ran, and if shapes
can't tell along which axes `scan` or `vmap` has stacked a parameter.
"""

import contextlib
import logging
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
from flax import linen as nn
from flax import struct
from flax.core import meta

from jinit._core.geometry import Shape
from jinit._frameworks import flax
from jinit._frameworks.adapter import Adapter, Forward, Rngs
from jinit._frameworks.record import LayerRecord, SeenParam, rules_of_module
from jinit._frameworks.walk import Builder, ChildKind, NodePosition, TreeVisitor
from jinit._params import stock
from jinit._params.infer import CustomParam
from jinit._params.paths import children_of, join, key_name, path_of
from jinit._params.spec import Spec, stacked
from jinit._params.stock import Specs, as_tuple, weighted

_log = logging.getLogger("jinit")

_NORMS = {
    nn.BatchNorm: "batch",
    nn.LayerNorm: "layer",
    nn.RMSNorm: "rms",
    nn.GroupNorm: "group",
    nn.InstanceNorm: "instance",
}
# The modules that give a meaning to the layers inside them.
_PARENTS = {
    nn.MultiHeadDotProductAttention: "attention",
    nn.LSTMCell: "lstm",
    nn.OptimizedLSTMCell: "lstm",
    nn.ConvLSTMCell: "conv_lstm",
    nn.GRUCell: "gru",
    nn.MGUCell: "rnn",
    nn.SimpleCell: "rnn",
}


class Linen(Adapter):
    definitions = (nn.Module,)
    boxes = (meta.AxisMetadata,)

    def visit(self, visitor: TreeVisitor, node: Any, position: NodePosition) -> Builder:
        """Visits a box around an array, and notes the partitioning that it declares."""
        if not isinstance(node, meta.AxisMetadata):
            return super().visit(visitor, node, position)
        partitioning = None
        if isinstance(node, meta.Partitioned):
            partitioning = flax.Partitioned(
                node.names,
                node.mesh,
                rules=getattr(node, "rules", None),
                is_logical=isinstance(node, nn.LogicallyPartitioned),
            )
        position = position._replace(partitioning=partitioning)
        # A box around a single array adds nothing to the array's path.
        has_parts = len(children_of(node) or ()) > 1
        kind = ChildKind(position.purpose, is_named=has_parts, is_addressed=has_parts)
        return visitor.visit_children(node, position, kind)

    def specs(
        self, module: Any, parent: Any, name: str, shapes: Mapping[str, Shape]
    ) -> Specs:
        """The specs of a Linen layer inside `ToNNX`, which holds its parameters."""
        stored_rank = max(len(shape) for shape in shapes.values())
        stack_rank = max(stored_rank - _weight_rank(module), 0)
        layer_shapes = {leaf: shape[stack_rank:] for leaf, shape in shapes.items()}
        return stacked(_layer_specs(module, layer_shapes), shapes)

    def recording(self, record: LayerRecord) -> contextlib.AbstractContextManager[None]:
        return nn.intercept_methods(_LinenRecorder(record))

    def look_again(
        self,
        record: LayerRecord,
        model: object,
        shapes: Mapping[str, Shape],
        retrace: Callable[[], Any],
    ) -> None:
        """Traces the init again, if layers were missed or stack axes are unclear."""
        if not isinstance(model, nn.Module) and record.libraries != {"linen"}:
            return
        # A warm `nn.jit` cache skips its module's code, so that nothing is intercepted.
        missed_some = not shapes.keys() <= record.seen.keys()
        if missed_some:
            _record_again(record, retrace, disable_jit=True)
        ambiguous = {
            path
            for path, shape in shapes.items()
            if len(record.possible_stacks(path, shape)) > 1
        }
        if ambiguous:
            _record_again(record, retrace, missed_some, paths_to_probe=ambiguous)

    def forward(self, model: Any, rngs: Rngs | None) -> Forward:
        """`model.apply` with these keys, with all collections but params mutable."""
        keys: dict[str, object] = {"params": jax.random.key(0)}
        if rngs is not None:
            keys |= rngs if isinstance(rngs, Mapping) else {"params": rngs}

        def apply(variables: Any, /, *inputs: Any, **kwargs: Any) -> Any:
            variables = _as_variables(variables)
            # The init fills a cache from a whole sequence, which that cache refuses.
            variables.pop("cache", None)
            kwargs |= {"rngs": keys, "mutable": nn.DenyList("params")}
            output, _ = model.apply(variables, *inputs, **kwargs)
            return output

        return apply


def _as_variables(tree: Any) -> dict[str, Any]:
    """A new dict of collections, from variables, bare params or a `TrainState`."""
    params = tree if isinstance(tree, Mapping) else tree.params
    return dict(params) if "params" in params else {"params": params}


# What a stock layer's parameters are.


def _layer_specs(
    module: Any, shapes: Mapping[str, Shape], call_equation: Any = None
) -> Specs:
    """The specs of a stock layer that created these shapes. Other modules have none.

    An `Einsum` may get its equation only when it is called, as `call_equation`.
    """
    norm_kind = stock.by_class(_NORMS, module)
    if norm_kind:
        return stock.norm(norm_kind, shapes)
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
    if isinstance(module, nn.Einsum) and (module.einsum_str or call_equation):
        kernel = stock.einsum(shape, module.einsum_str or call_equation)
        return weighted("dense", kernel, bias)
    if isinstance(module, nn.Conv):
        return weighted("conv", flax.conv(module, shape), bias)
    if isinstance(module, nn.ConvLocal):
        return weighted("conv", flax.conv_local(module, shape), bias)
    if isinstance(module, nn.ConvTranspose):
        return weighted("conv_transpose", flax.conv_transpose(module, shape), bias)
    return {}


def _weight_rank(module: Any) -> int:
    """How many axes the kernel or the scale of one such layer has."""
    if isinstance(module, nn.Conv | nn.ConvLocal | nn.ConvTranspose):
        return len(as_tuple(module.kernel_size)) + 2
    if isinstance(module, nn.DenseGeneral):
        groups = (module.batch_dims, module.axis, module.features)
        return sum(len(as_tuple(axes)) for axes in groups)
    if isinstance(module, nn.Einsum):
        return len(module.shape)
    if stock.by_class(_NORMS, module):
        axes = getattr(module, "feature_axes", getattr(module, "axis", -1))
        return len(as_tuple(axes))
    return 2


# Watching an init.


class _LinenRecorder:
    """An interceptor that records the parameters which each module creates.

    It boxes those at `paths_to_probe` in an `_AxisProbe`.
    """

    def __init__(
        self, record: LayerRecord, paths_to_probe: Collection[str] = ()
    ) -> None:
        self._record = record
        self._paths_to_probe = paths_to_probe
        self._parent_kinds: dict[str, str] = {}  # from `_PARENTS`, by path
        self._asked_for_rules: set[str] = set()
        self._call_depth = 0
        # One init may run several models, whose paths may be alike.
        self._model_scope: object = None
        self._seen_in_model: dict[str, SeenParam] = {}

    def __call__(
        self, method: Callable[..., Any], args: Any, kwargs: Any, context: Any
    ) -> Any:
        """Runs one method of a module, and records the parameters that it created."""
        module = context.module
        is_applying = self._record.is_applying
        if module.scope is None or not (is_applying or module.is_initializing()):
            return method(*args, **kwargs)
        path = _module_path(module)
        self._note_module(module, path, context.method_name, args)

        before = {} if is_applying else _own_parameters(module)
        self._call_depth += 1
        try:
            result = method(*args, **kwargs)
        finally:
            self._call_depth -= 1
        after = _own_parameters(module)

        created = {name: value for name, value in after.items() if name not in before}
        if created:
            equation = args[1] if len(args) > 1 else kwargs.get("einsum_str")
            self._note_parameters(module, path, created, equation)
        if self._call_depth == 0:
            self._note_finished_arrays(path, module.variables.get("params", {}))
        return result

    def _note_module(self, module: Any, path: str, method_name: str, args: Any) -> None:
        """Notes what can be known of a module before one of its methods runs."""
        self._record.libraries.add("linen")
        if self._call_depth == 0 and module.scope.root is not self._model_scope:
            self._model_scope, self._seen_in_model = module.scope.root, {}
        parent_kind = stock.by_class(_PARENTS, module)
        if parent_kind:
            self._parent_kinds[path] = parent_kind
        # Its rules may read attributes that `setup` has yet to set.
        if method_name != "setup" and path not in self._asked_for_rules:
            self._asked_for_rules.add(path)  # First, as asking is intercepted too.
            self._record.rules |= rules_of_module(module, path)
        if _wraps_nnx_module(module) and method_name != "__call__":
            # The wrapper hands the module that it has built to one of its own methods.
            for nnx_module in args:
                for name, seen in self._record.read_module(nnx_module).items():
                    self._add(join(path, name), seen)

    def _note_parameters(
        self, module: Any, path: str, created: dict[str, Any], equation: Any
    ) -> None:
        """Records the parameters, perhaps boxed, that a module has just created."""
        shapes = {}
        for name, value in created.items():
            arrays = jax.tree.leaves(value)
            if len(arrays) == 1 and hasattr(arrays[0], "shape"):
                shapes[name] = tuple(arrays[0].shape)
        specs = _layer_specs(module, shapes, equation)
        if "kernel" in specs:
            parent, _, name = path.rpartition("/")
            specs = stock.in_flax_parent(specs, self._parent_kinds.get(parent), name)

        for name, shape in shapes.items():
            leaf_path, value = join(path, name), created[name]
            if isinstance(module, nn.WeightNorm):
                specs[name] = Spec("other", "scale", stock.plain(shape))
                self._record.feature_axes[leaf_path] = flax.feature_axes(module)
            meaning = specs.get(name) or CustomParam(type(module).__name__)
            self._add(leaf_path, SeenParam(shape, meaning))
            if leaf_path in self._paths_to_probe and not isinstance(value, _AxisProbe):
                module.put_variable("params", name, _AxisProbe(value, len(shape)))

    def _add(self, path: str, seen: SeenParam) -> None:
        """Records a parameter, unless an inner call has already."""
        # The innermost call ends first, and it alone sees one layer of a stack.
        self._record.seen.setdefault(path, seen)
        self._seen_in_model.setdefault(path, seen)

    def _note_finished_arrays(self, path: str, params: Mapping[str, Any]) -> None:
        """Records a whole model's arrays by identity, as the init may yet move them."""
        for name, value in params.items():
            child_path = join(path, name)
            if isinstance(value, Mapping):
                self._note_finished_arrays(child_path, value)
            elif child_path in self._seen_in_model:
                seen = self._seen_in_model[child_path]
                for array in jax.tree.leaves(value):
                    self._record.arrays[id(array)] = (array, seen)


def _module_path(module: Any) -> str:
    """Where a bound module's variables are. Its `path` is stale after `share_scope`."""
    names, scope = [], module.scope
    while scope.parent is not None:
        names.append(scope.name)
        scope = scope.parent
    return path_of((*scope.path, *reversed(names)))


def _own_parameters(module: Any) -> dict[str, Any]:
    """A bound module's parameters, without those of its submodules."""
    entries = module.variables.get("params", {}).items()
    return {name: value for name, value in entries if not isinstance(value, Mapping)}


def _wraps_nnx_module(module: Any) -> bool:
    """Whether this is a `ToLinen`, which runs an NNX module inside Linen."""
    bridge = sys.modules.get("flax.nnx.bridge")  # Importing NNX would be slow.
    return bridge is not None and isinstance(module, bridge.ToLinen)


# Tracing an init again.


class _AxisProbe(struct.PyTreeNode, meta.AxisMetadata[Any]):
    """A box around a parameter, which `scan` and `vmap` tell of each axis they add."""

    value: Any
    layer_rank: int = struct.field(pytree_node=False)
    stack_axes: Shape = struct.field(pytree_node=False, default=())

    def unbox(self) -> Any:
        return self.value

    def replace_boxed(self, val: Any) -> "_AxisProbe":
        return self.replace(value=val)

    def add_axis(self, index: int, params: dict[Any, Any]) -> "_AxisProbe":
        """Notes a new stack axis at `index`, which moves the later ones up."""
        added = index % (self.layer_rank + len(self.stack_axes) + 1)
        before = [axis for axis in self.stack_axes if axis < added]
        after = [axis + 1 for axis in self.stack_axes if axis >= added]
        value = meta.add_axis(self.value, index, params)
        return self.replace(value=value, stack_axes=(*before, added, *after))

    def remove_axis(self, index: int, params: dict[Any, Any]) -> "_AxisProbe":
        """Forgets the stack axis at `index`, which moves the later ones down."""
        removed = index % (self.layer_rank + len(self.stack_axes))
        before = [axis for axis in self.stack_axes if axis < removed]
        after = [axis - 1 for axis in self.stack_axes if axis > removed]
        value = meta.remove_axis(self.value, index, params)
        return self.replace(value=value, stack_axes=(*before, *after))


def _record_again(
    record: LayerRecord,
    retrace: Callable[[], Any],
    disable_jit: bool,
    paths_to_probe: Collection[str] = (),
) -> None:
    """Records another trace of the init, and the stack axes of `paths_to_probe`."""
    recorder = _LinenRecorder(record, paths_to_probe)
    with nn.intercept_methods(recorder), jax.disable_jit(disable_jit):
        try:
            variables = retrace()
        except Exception as error:
            # The user's code may not bear boxes, or running without jit. The first
            # trace worked, so this only leaves more to be inferred.
            _log.debug("The init could not be traced a second time: %r", error)
            return
    leaves = jax.tree.leaves_with_path(
        variables, lambda node: isinstance(node, _AxisProbe)
    )
    for key_path, leaf in leaves:
        if isinstance(leaf, _AxisProbe):
            names = [name for name in map(key_name, key_path) if name != "params"]
            record.stack_axes[path_of(names)] = leaf.stack_axes
