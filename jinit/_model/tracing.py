"""Running a model's init, abstractly where possible, while its layers are recorded."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jinit._frameworks.record import LayerRecord
from jinit._frameworks.registry import adapters, is_module
from jinit._frameworks.walk import PARAMETER
from jinit._graph.fills import Fills, fill_of, output_fills
from jinit._jax.tracers import is_traced, is_tracing
from jinit._model.calling import ModelCall
from jinit._model.leaks import holds_tracer
from jinit._model.reading import parameter_shapes, read_module, read_params
from jinit._model.tree import Tree
from jinit._params.param import Param, spec_of, with_spec

_log = logging.getLogger("jinit")


@dataclasses.dataclass
class ObservedModel:
    """A model's tree and layers. If it was traced, its computed leaves are shapes."""

    tree: Tree
    layers: dict[str, Param]
    jaxpr: Any = None  # from the key's leaves, then the shape-only arguments
    outputs: tuple[int, ...] = ()  # the leaves that the jaxpr computes

    def fills(self) -> Fills:
        """The one number that a leaf holds or will hold, by the leaf's place."""
        places = {number: output for output, number in enumerate(self.outputs)}
        made = functools.cache(lambda: output_fills(self.jaxpr))

        def fill(number: int) -> float | None:
            if number in places:
                return made()(places[number])
            return fill_of(self.tree.leaves[number].value)

        return fill


def with_zero_starts(
    observed: ObservedModel, params: Mapping[str, Param]
) -> dict[str, Param]:
    """`params`, which note the kernels and scales that the traced init leaves zero."""
    if observed.jaxpr is None:
        return dict(params)
    found, fill = dict(params), observed.fills()
    for number in observed.outputs:
        leaf = observed.tree.leaves[number]
        for path in leaf.paths if leaf.purpose == PARAMETER else ():
            if params[path].role != "bias" and fill(number) == 0:
                spec = dataclasses.replace(spec_of(params[path]), starts_at_zero=True)
                found[path] = with_spec(params[path], spec)
    return found


def is_built(model: Any) -> bool:
    """Whether this holds its parameters already, unlike a Linen module or function."""
    return is_module(model) or not (callable(model) or hasattr(model, "init"))


def _first_that_works(
    observe: Callable[[ModelCall], ObservedModel], calls: Iterable[ModelCall]
) -> ObservedModel:
    errors = []
    for call in calls:
        try:
            with call.mesh_context():
                return observe(call)
        except Exception as error:
            _log.debug("One way of calling the init failed: %r", error)
            errors.append(error)
    raise errors[-1]


def trace(call: ModelCall) -> ObservedModel:
    plain = list(call.on_each_mesh())
    return _first_that_works(
        _trace,
        [*plain, *(each.evaluating_constants() for each in plain)],
    )


def run(call: ModelCall) -> ObservedModel:
    """The init as it is, with everything computed."""
    return _first_that_works(_run, call.on_each_mesh())


def _trace(call: ModelCall) -> ObservedModel:
    record, trees = LayerRecord(read_module), []
    outputs: list[int] = []

    def flat(key: Any, *stand_ins: Any) -> list[Any]:
        tree = _record(call, record, key, *stand_ins)
        trees.append(tree)
        outputs.extend(n for n, leaf in enumerate(tree.leaves) if is_traced(leaf.value))
        return [tree.leaves[number].value for number in outputs]

    # The tree holds its tracers for a moment longer, which JAX would call a leak.
    with jax.check_tracer_leaks(False):
        jaxpr = jax.make_jaxpr(flat)(call.key, *call.shape_only)
    (tree,) = trees
    if not is_tracing() and holds_tracer(tree.skeleton):
        raise ValueError("The model keeps a computed array outside its leaves.")
    for number, aval in zip(outputs, jaxpr.out_avals, strict=True):
        tree.leaves[number].value = jax.ShapeDtypeStruct(aval.shape, aval.dtype)
    return ObservedModel(tree, _layers(call, tree, record), jaxpr, tuple(outputs))


def _run(call: ModelCall) -> ObservedModel:
    record = LayerRecord(read_module)
    # Only a caller's own trace gets here with shapes, and there zeros drop out.
    zeros = (jnp.zeros(each.shape, each.dtype) for each in call.shape_only)
    tree = _record(call, record, call.key, *zeros)
    return ObservedModel(tree, _layers(call, tree, record))


def _layers(call: ModelCall, tree: Tree, record: LayerRecord) -> dict[str, Param]:
    def retrace() -> Any:
        # A new function each time, or JAX would answer from its cache.
        with jax.check_tracer_leaks(False):
            return jax.eval_shape(lambda *x: call(*x), call.key, *call.shape_only)

    if not tree.modules:
        for adapter in adapters():
            adapter.look_again(record, call.model, parameter_shapes(tree), retrace)
    layers = read_params(tree, record=record)
    tree.modules.clear()
    return layers


def _record(call: ModelCall, record: LayerRecord, *arguments: Any) -> Tree:
    # The record holds arrays until the end, also those of the init's inner traces.
    with contextlib.ExitStack() as stack, jax.check_tracer_leaks(False):
        for adapter in adapters():
            stack.enter_context(adapter.recording(record))
        result = call(*arguments)
    tree = Tree(result, record.libraries, may_clash=True)
    record.follow((path, leaf.value) for leaf in tree.parameters for path in leaf.paths)
    return tree
