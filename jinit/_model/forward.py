"""Tracing a model's forward pass, and adding what it shows to the `Param`s.

Classes and names give each parameter a first `Spec`. The forward pass is then traced on
shapes alone, and `_graph` reads from the jaxpr how each parameter is used. This file
makes that trace, and decides which of the two readings to believe.
"""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax

from jinit._core.errors import bullets
from jinit._display.warnings import warn
from jinit._frameworks.adapter import Forward, Rngs
from jinit._frameworks.registry import forward_of, is_definition
from jinit._frameworks.walk import PARAMETER, STATISTIC, is_array
from jinit._graph.reading import Computation
from jinit._jax.tracers import is_traced
from jinit._model.calling import mesh_with_auto_axes
from jinit._model.tracing import ObservedModel
from jinit._model.tree import Tree
from jinit._params.context import LayerContext
from jinit._params.param import Param, spec_of, with_spec
from jinit._params.spec import Magnitude, Spec
from jinit._params.weight_norm import magnitude_spec
from jinit._random.keys import is_key_dtype

_SOURCES = {PARAMETER: "parameter", STATISTIC: "statistic"}
_UNBOUND_AXIS = re.compile(r"unbound axis name: ([\w-]+)")


@dataclasses.dataclass(frozen=True)
class ForwardPass:
    """How to run a model. Without a `function`, its tree is called."""

    function: Forward | None
    inputs: tuple[Any, ...]
    kwargs: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __call__(self, model: Any, inputs: Sequence[Any], kwargs: Any) -> Any:
        function = self.function or forward_of(model)
        if function is None:
            raise TypeError(f"A {type(model).__name__} can't be called.")
        return function(model, *inputs, **kwargs)


class _ForwardPassError(Exception):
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
        return ForwardPass(forward_of(model, rngs), model_inputs, keywords)
    if inputs is not None:
        return ForwardPass(None, model_inputs)
    return None


def with_computation(
    observed: ObservedModel, forward: ForwardPass | None
) -> dict[str, Param]:
    """The model's `Param`s, with what the forward pass does with each of them."""
    tree, params = observed.tree, observed.layers
    if forward is None or not params:
        return dict(params)
    try:
        jaxpr, sources = _trace_forward(tree, forward)
    except _ForwardPassError as error:
        first_line = str(error).partition("\n")[0]
        warn(
            "The forward pass can't be read, so only classes and names tell what the "
            "parameters are. If the model is not simply called on these inputs, pass "
            f"forward=lambda params, *inputs: .... The cause: {first_line}"
        )
        return dict(params)

    computation = Computation(jaxpr, sources, observed.fills())
    params, unclear = read_computation(tree, params, computation)
    if unclear:
        warn(
            "The computation leaves these parameters unclear, so their names decide. "
            "To correct one, pass param.replace(...) in layers=:"
            + bullets(unclear, 10),
        )
    indirect = [tree.leaves[number].path for number in computation.indirect_magnitudes]
    if indirect:
        warn(
            "These magnitudes of a weight norm pass through a function such as exp, so "
            "a rule on their kernel sets only its direction. To set its size, give "
            "them a rule of their own:" + bullets(indirect, 10),
        )
    return params | _weight_norm_magnitudes(tree, params, computation)


def _trace_forward(tree: Tree, forward: ForwardPass) -> tuple[Any, list[str]]:
    """The jaxpr of the forward pass, and what each of its arguments is.

    It takes the leaves of `tree`, and then the arrays among the inputs. Other inputs,
    such as `train=False`, stay Python values.
    """
    inputs, structure = jax.tree.flatten((forward.inputs, dict(forward.kwargs)))
    leaf_shapes = [_shape_and_dtype(leaf.value) for leaf in tree.leaves]
    input_shapes = [_shape_and_dtype(value) for value in inputs if is_array(value)]

    def flat_forward(leaves: list[Any], input_arrays: list[Any]) -> list[Any]:
        tracers = iter(input_arrays)
        values = [next(tracers) if is_array(value) else value for value in inputs]
        args, kwargs = jax.tree.unflatten(structure, values)
        model = tree.skeleton.fill(leaves)
        output = forward(model, args, kwargs)
        output_arrays = list(_tracers_in(output, set()))
        if not output_arrays:
            raise TypeError(f"It returns a {type(output).__name__}, and no arrays.")
        return output_arrays

    # Explicit axes would ask for shardings, which mean nothing here.
    mesh = mesh_with_auto_axes()
    on_auto_axes = contextlib.nullcontext() if mesh is None else jax.set_mesh(mesh)
    with on_auto_axes, jax.check_tracer_leaks(False), jax.disable_jit(False):
        jaxpr = _make_jaxpr(flat_forward, leaf_shapes, input_shapes)

    sources = [_SOURCES.get(leaf.purpose, "constant") for leaf in tree.leaves]
    for array in input_shapes:
        sources.append("constant" if is_key_dtype(array.dtype) else "input")
    return jaxpr, sources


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
                raise _ForwardPassError(f"{type(error).__name__}: {error}") from error
        axis = unbound[1]
        bound_axes.add(axis)
        function = jax.vmap(function, None, None, axis_name=axis, axis_size=1)


def _shape_and_dtype(array: Any) -> jax.ShapeDtypeStruct:
    dtype = jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(array.shape, dtype)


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
    tree: Tree, params: Mapping[str, Param], computation: Computation
) -> tuple[dict[str, Param], list[str]]:
    """`params` with what the computation says, and why it leaves some unclear."""
    updated, unclear = dict(params), []
    for number, leaf in enumerate(tree.leaves):
        if leaf.purpose != PARAMETER:
            continue
        computed = computation.read(number)
        for path in leaf.paths:
            spec = spec_of(params[path])
            if isinstance(computed, Spec):
                spec = _choose_spec(spec, computed, computation.is_time_step(number))
            elif isinstance(computed, str) and spec.inferred:
                unclear.append(f"{path}: {computed}")
            updated[path] = with_spec(params[path], computation.located(number, spec))
    return updated, unclear


def _choose_spec(known: Spec, computed: Spec, is_time_step: bool) -> Spec:
    """Believes a stock layer's class first, then the computation, and names last."""
    if known.inferred:
        # Names show gates and LoRA factors, which the computation doesn't.
        has_same_inputs = known.weight.in_axes == computed.weight.in_axes
        if (known.cell and has_same_inputs) or known.layer == "lora":
            return known
        return computed
    # A class can't know what the model does with its layer's parameters: that a bias
    # holds the time steps of a state space model, or that 1 is added to a scale.
    if is_time_step:
        return dataclasses.replace(known, role="other")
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
        magnitude = Magnitude(kernel_path, norm.axes, norm.factor)
        spec = magnitude_spec(leaf.shape, magnitude, spec_of(params[kernel_path]))
        spec = dataclasses.replace(spec, contexts=(LayerContext(),))
        for path in leaf.paths:
            magnitudes[path] = with_spec(params[path], spec)
    return magnitudes
