"""A model's forward pass: tracing it, and adding what it shows to the `Param`s."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jinit._core.errors import bullets
from jinit._core.sharding import current_mesh, with_auto_axes
from jinit._display.warnings import warn
from jinit._frameworks.adapter import Forward, Rngs
from jinit._frameworks.registry import forward_of, is_definition
from jinit._frameworks.walk import PARAMETER, STATISTIC, is_array
from jinit._graph.fills import Fills
from jinit._graph.reading import Computation
from jinit._jax.tracers import is_traced, is_tracing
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
    given = args if inputs is None else tuple(inputs)
    if getattr(model, "__name__", None) == "init":
        model = getattr(model, "__self__", model)
    keywords = dict(kwargs or {})
    if forward is not None:
        # Unless the model is built, the keywords are for what builds it.
        return ForwardPass(forward, given, keywords if is_built else {})
    if is_definition(model) or (is_built and (given or keywords)):
        return ForwardPass(forward_of(model, rngs), given, keywords)
    return None if inputs is None else ForwardPass(None, given)


def _abstract(array: Any) -> jax.ShapeDtypeStruct:
    dtype = jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(array.shape, dtype)


@contextlib.contextmanager
def _on_auto_axes() -> Iterator[None]:
    """Explicit axes would ask for shardings, which mean nothing here."""
    mesh = current_mesh()
    if mesh is None or AxisType.Explicit not in mesh.axis_types or is_tracing():
        yield
    else:
        with jax.set_mesh(with_auto_axes(NamedSharding(mesh, PartitionSpec())).mesh):
            yield


def _traced_in(output: Any, seen: set[int]) -> Iterator[Any]:
    """Its traced arrays, also in objects that are no pytrees, as distributions are."""
    for leaf in jax.tree.leaves(output):
        if is_traced(leaf):
            yield leaf
        elif id(leaf) not in seen and not callable(leaf):
            seen.add(id(leaf))
            yield from _traced_in(list(getattr(leaf, "__dict__", {}).values()), seen)


def _jaxpr_of(function: Callable[..., Any], *arguments: Any) -> Any:
    """Traces it as the only member of each named axis that it asks for.

    A synchronized batch norm names an axis in its forward pass, but not in its init.
    """
    names: set[str] = set()
    while True:
        try:
            return jax.make_jaxpr(function)(*arguments)
        except NameError as error:
            unbound = _UNBOUND_AXIS.search(str(error))
            if unbound is None or unbound[1] in names:
                raise
            names.add(unbound[1])
            function = jax.vmap(function, None, None, unbound[1], axis_size=1)


def trace_forward(tree: Tree, forward: ForwardPass, fills: Fills) -> Computation:
    """The computation, whose first arguments are the leaves of `tree`."""
    given, structure = jax.tree.flatten((forward.inputs, dict(forward.kwargs)))
    arrays = {n: each for n, each in enumerate(given) if is_array(each)}

    def flat(values: list[Any], stand_ins: dict[int, Any]) -> list[Any]:
        filled = [stand_ins.get(n, each) for n, each in enumerate(given)]
        inputs, kwargs = jax.tree.unflatten(structure, filled)
        output = forward(tree.skeleton.fill(values), inputs, kwargs)
        if traced := list(_traced_in(output, set())):
            return traced
        raise TypeError(f"It returns a {type(output).__name__}, and no arrays.")

    values = [_abstract(leaf.value) for leaf in tree.leaves]
    with jax.check_tracer_leaks(False), jax.disable_jit(False), _on_auto_axes():
        jaxpr = _jaxpr_of(flat, values, jax.tree.map(_abstract, arrays))
    sources = [_SOURCES.get(leaf.purpose, "constant") for leaf in tree.leaves]
    sources += [
        "constant" if is_key_dtype(x.dtype) else "input" for x in arrays.values()
    ]
    return Computation(jaxpr, sources, fills)


def _believed(known: Spec, computed: Spec | str | None, is_time_step: bool) -> Spec:
    """A stock layer's class comes first, then the computation, then names."""
    if not isinstance(computed, Spec):
        return known
    if not known.inferred:
        if is_time_step:  # no class knows this of its bias
            return dataclasses.replace(known, role="other")
        is_same = computed.role == known.role
        return dataclasses.replace(known, offset=computed.offset) if is_same else known
    # Gates and adapters are what names add to a reading that they agree with.
    agrees = known.weight.in_axes == computed.weight.in_axes
    if (agrees and known.cell) or known.layer == "lora":
        return known
    return computed


def read_computation(
    tree: Tree, params: Mapping[str, Param], computation: Computation
) -> tuple[dict[str, Param], list[str]]:
    """`params` with what the computation says, and why it leaves some unclear."""
    found, unclear = dict(params), []
    for number, leaf in enumerate(tree.leaves):
        if leaf.purpose != PARAMETER:
            continue
        computed = computation.read(number)
        for path in leaf.paths:
            known = spec_of(params[path])
            spec = _believed(known, computed, computation.is_time_step(number))
            spec = computation.located(number, spec)
            found[path] = with_spec(params[path], spec)
            if isinstance(computed, str) and known.inferred:
                unclear.append(f"{path}: {computed}")
    return found, unclear


def _read(
    tree: Tree, params: Mapping[str, Param], computation: Computation
) -> dict[str, Param]:
    found, unclear = read_computation(tree, params, computation)
    if unclear:
        warn(
            "The computation leaves these parameters unclear, so their names decide. "
            "To correct one, pass param.replace(...) in layers=:"
            + bullets(unclear, 10),
        )
    if computation.indirect_magnitudes:
        warn(
            "These magnitudes of a weight norm pass through a function such as exp, so "
            "a rule on their kernel sets only its direction. To set its size, give "
            "them a rule of their own:"
            + bullets(
                [tree.leaves[n].path for n in computation.indirect_magnitudes], 10
            ),
        )
    return found | dict(_magnitudes(tree, found, computation))


def _magnitudes(
    tree: Tree, params: Mapping[str, Param], computation: Computation
) -> Iterator[tuple[str, Param]]:
    for number, norm in computation.weight_norms.items():
        magnitude = Magnitude(tree.leaves[norm.kernel].path, norm.axes, norm.factor)
        shape = tree.leaves[number].shape
        spec = magnitude_spec(shape, magnitude, spec_of(params[magnitude.kernel]))
        spec = dataclasses.replace(spec, contexts=(LayerContext(),))
        for path in tree.leaves[number].paths:
            yield path, with_spec(params[path], spec)


def with_computation(
    observed: ObservedModel, forward: ForwardPass | None
) -> dict[str, Param]:
    """The model's layers, with what the forward pass does with each."""
    tree, params = observed.tree, observed.layers
    if forward is None or not params:
        return dict(params)
    try:
        return _read(tree, params, trace_forward(tree, forward, observed.fills()))
    except Exception as error:  # the user's code may fail in any way
        warn(
            "The forward pass can't be read, so only classes and names tell what the "
            "parameters are. If the model is not simply called on these inputs, pass "
            "forward=lambda params, *inputs: .... The cause: "
            + f"{type(error).__name__}: {error}".partition("\n")[0]
        )
        return dict(params)
