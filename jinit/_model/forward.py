"""Tracing a model's forward pass, and adding what it shows to the `Param`s.

Classes and names give each parameter a first `Spec`. The forward pass is then traced on
shapes alone, and `_graph` reads from the jaxpr how each parameter is used. This file
makes that trace, and decides which of the two readings to believe.
"""

import contextlib
import copy
import dataclasses
import functools
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from jinit._frameworks.adapter import Forward, Rngs
from jinit._frameworks.registry import forward_of, is_definition
from jinit._frameworks.walk import PARAMETER, STATISTIC
from jinit._graph.computation import Computation
from jinit._graph.contexts import Contexts
from jinit._jax.primitives import OperationKind
from jinit._jax.tracers import is_traced
from jinit._model.calling import mesh_with_auto_axes
from jinit._model.order import with_order_and_wiring
from jinit._model.tracing import ObservedModel
from jinit._model.tree import Tree
from jinit._params.context import LayerContext, OwnValue
from jinit._params.param import Param, spec_of, with_spec
from jinit._params.spec import Magnitude, Spec
from jinit._params.weight_norm import magnitude_spec
from jinit._random.keys import is_key_dtype, looks_like_key

_log = logging.getLogger("jinit")
_SOURCES: dict[str, OperationKind] = {PARAMETER: "parameter", STATISTIC: "statistic"}
_UNBOUND_AXIS = re.compile(r"unbound axis name: ([\w-]+)")


@dataclasses.dataclass(frozen=True)
class ForwardPass:
    """How to run a model. Without a `function`, its tree is called."""

    function: Forward | None
    inputs: tuple[Any, ...]
    kwargs: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    is_implied: bool = False  # it is a Linen module's call on the arguments of its init

    def __call__(self, model: Any, inputs: Sequence[Any], kwargs: Any) -> Any:
        function = self.function or forward_of(model)
        if function is None:
            raise TypeError(f"A {type(model).__name__} can't be called.")
        return function(model, *inputs, **kwargs)


class ForwardPassError(ValueError):
    """The user's forward pass failed while it was traced."""


def forward_pass(
    model: Any,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None,
    *,
    inputs: Any,
    forward: Any,
    rngs: Rngs | None,
    is_built: bool = False,
) -> ForwardPass | None:
    """The forward pass that the arguments of `init` or `describe` give, if any."""
    if inputs is not None and not isinstance(inputs, tuple | list):
        raise TypeError("inputs= must be a tuple of the model's inputs: inputs=(x,).")
    if forward is not None and not callable(forward):
        raise TypeError("forward= must be a function: forward(params, *inputs).")
    model_inputs = args if inputs is None else tuple(inputs)
    keywords = dict(kwargs or {})
    if forward is not None:
        # Unless the model is built, the keywords are for what builds it.
        return ForwardPass(forward, model_inputs, keywords if is_built else {})

    # The user may pass `net.init` in place of `net`.
    if getattr(model, "__name__", None) == "init":
        model = getattr(model, "__self__", model)
    if is_definition(model) or (is_built and (model_inputs or keywords)):
        is_implied = not is_built and inputs is None
        return ForwardPass(forward_of(model, rngs), model_inputs, keywords, is_implied)
    if inputs is not None:
        return ForwardPass(None, model_inputs)
    return None


def with_computation(
    observed: ObservedModel,
    forward: ForwardPass | None,
    trace: "ForwardTrace | None" = None,
) -> dict[str, Param]:
    """The model's `Param`s, with what the forward pass does with each of them.

    `trace` is that of `forward`, if the caller has made it already.
    """
    tree, params = observed.tree, observed.layers
    if forward is None or not params:
        return dict(params)
    try:
        trace = trace or trace_forward(tree, forward)
    except ForwardPassError as error:
        if not forward.is_implied:
            raise
        # Most rules need no reading, and those that do will say so.
        _log.info("Only classes and names tell what the parameters are. %s", error)
        return dict(params)
    own_value = functools.cache(observed.own_value)
    computation = Computation(trace.jaxpr, trace.sources)
    params = read_computation(tree, params, computation, own_value)
    return params | _weight_norm_magnitudes(tree, params, computation)


class ForwardTrace(NamedTuple):
    """A traced forward pass. It takes the model's leaves, then its inputs' arrays."""

    jaxpr: Any
    arguments: list[Any]  # arrays, or only their shapes
    sources: list[OperationKind]  # parameter, statistic, input or constant
    output_shapes: list[jax.ShapeDtypeStruct]  # of all arrays in the model's output
    # Makes what the model returns, from an array for each of those.
    rebuild_output: Callable[[Sequence[Any]], Any]


def trace_forward(
    tree: Tree,
    forward: ForwardPass,
    kept: Sequence[int] | None = None,
    *,
    will_run: bool = False,
) -> ForwardTrace:
    """Traces a forward pass on shapes alone, or raises a `ForwardPassError`.

    Inputs that are no arrays, such as `train=False`, stay Python values. The jaxpr
    returns the arrays in the model's output, or those of them whose places are `kept`.
    A jaxpr that `will_run` on these arrays is traced with their shardings too.
    """
    inputs = Tree((forward.inputs, dict(forward.kwargs)))
    outputs = []

    def flat_forward(*arrays: Any) -> list[Any]:
        """The forward pass, from the leaves and the inputs to a list of arrays."""
        model = tree.skeleton.fill(arrays[: len(tree.leaves)])
        args, kwargs = inputs.skeleton.fill(arrays[len(tree.leaves) :])
        output = forward(model, args, kwargs)
        tracers = list(_tracers_in(output, set()))
        if not tracers:
            raise TypeError(f"It returns a {type(output).__name__}, and no arrays.")
        outputs.append((output, tracers))
        return tracers if kept is None else [tracers[place] for place in kept]

    arguments = [leaf.value for leaf in (*tree.leaves, *inputs.leaves)]
    examples, mesh = arguments, None
    if not will_run:
        # Explicit axes would ask for shardings, which mean nothing to the reader.
        examples, mesh = list(map(_shape_and_dtype, arguments)), mesh_with_auto_axes()
    on_auto_axes = contextlib.nullcontext() if mesh is None else jax.set_mesh(mesh)
    with on_auto_axes, jax.check_tracer_leaks(False), jax.disable_jit(False):
        jaxpr = _make_jaxpr(flat_forward, *examples)
    output, tracers = outputs[-1]

    def rebuild_output(arrays: Sequence[Any]) -> Any:
        """A copy of the traced output, with these arrays in place of its tracers."""
        pairs = zip(tracers, arrays, strict=True)
        return copy.deepcopy(output, {id(tracer): array for tracer, array in pairs})

    sources = [_SOURCES.get(leaf.purpose, "constant") for leaf in tree.leaves]
    for leaf in inputs.leaves:
        is_key = looks_like_key(leaf.value) or is_key_dtype(leaf.value.dtype)
        sources.append("constant" if is_key else "input")
    shapes = [_shape_and_dtype(tracer) for tracer in tracers]
    return ForwardTrace(jaxpr, arguments, sources, shapes, rebuild_output)


def _make_jaxpr(function: Callable[..., Any], *arguments: Any) -> Any:
    """Traces the user's function, as the only member of each axis that it names.

    A synchronized batch norm names an axis in its forward pass, but not in its init.
    """
    bound_axes: set[str] = set()
    while True:
        try:
            return jax.make_jaxpr(function)(*arguments)
        except Exception as error:  # The user's code may fail in any way.
            unbound = _UNBOUND_AXIS.search(str(error))
            if unbound is None or unbound[1] in bound_axes:
                cause = f"{type(error).__name__}: {error}".partition("\n")[0]
                raise ForwardPassError(
                    f"The forward pass fails. The cause: {cause}\nIf the model needs "
                    "a key, or is not simply called on these inputs, pass "
                    "forward=lambda model, *inputs: ...."
                ) from error
        axis = unbound[1]
        bound_axes.add(axis)
        function = jax.vmap(function, None, None, axis_name=axis, axis_size=1)


def _shape_and_dtype(array: Any) -> jax.ShapeDtypeStruct:
    """An array's type as JAX sees it, without its sharding."""
    dtype = jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True)
    is_weak = getattr(array, "weak_type", False)
    return jax.ShapeDtypeStruct(array.shape, dtype, weak_type=is_weak)


def _tracers_in(output: Any, seen_ids: set[int]) -> Iterator[Any]:
    """An output's traced arrays, also inside what is no pytree, as a distribution."""
    for leaf in jax.tree.leaves(output):
        if is_traced(leaf):
            yield leaf
        elif id(leaf) not in seen_ids and not callable(leaf):
            seen_ids.add(id(leaf))
            attributes = list(getattr(leaf, "__dict__", {}).values())
            yield from _tracers_in(attributes, seen_ids)


def read_computation(
    tree: Tree,
    params: Mapping[str, Param],
    computation: Computation,
    own_value: Callable[[int], OwnValue] = lambda _: OwnValue("absent"),
) -> dict[str, Param]:
    """`params` with what the computation says of each."""
    updated, contexts = dict(params), Contexts(computation, own_value)
    for number, leaf in tree.numbered_parameters:
        computed = computation.read(number)
        for path in leaf.paths:
            spec = spec_of(params[path])
            if computed is not None:
                spec = _choose_spec(spec, computed)
            if computation.is_left_to_author(number):
                spec = dataclasses.replace(spec, role="other", rows=(), inferred=False)
            spec = contexts.added_to(spec, number, leaf.shape)
            updated[path] = with_spec(params[path], spec)
    return with_order_and_wiring(tree, updated, computation)


def _choose_spec(known: Spec, computed: Spec) -> Spec:
    """Believes a stock layer's class first, then the computation, and names last."""
    if known.inferred:
        # Names show gates and LoRA factors, which the computation doesn't.
        has_same_inputs = known.weight.in_axes == computed.weight.in_axes
        if (known.cell and has_same_inputs) or known.layer == "lora":
            return known
        return computed
    # A class can't know that the model adds 1 to its layer's scale.
    if computed.role == known.role:
        return dataclasses.replace(known, offset=computed.offset)
    return known


def _weight_norm_magnitudes(
    tree: Tree, params: Mapping[str, Param], computation: Computation
) -> dict[str, Param]:
    """A `Param` for each leaf that the computation uses as a kernel's magnitude."""
    magnitudes = {}
    for number, norm in computation.weight_norms.items():
        leaf, kernel_path = tree.leaves[number], tree.leaves[norm.kernel].path
        magnitude = Magnitude(kernel_path, norm.axes, norm.factor, norm.is_direct)
        spec = magnitude_spec(leaf.shape, magnitude, spec_of(params[kernel_path]))
        spec = dataclasses.replace(spec, contexts=(LayerContext(),))
        for path in leaf.paths:
            magnitudes[path] = with_spec(params[path], spec)
    return magnitudes
