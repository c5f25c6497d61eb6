"""Observing a model's init: what it returns, and which layers made that.

The init is traced to a jaxpr, so nothing is allocated. Meanwhile each library's adapter
records the layers that create parameters. Some inits can be traced only in another way
(see `ModelCall`), so the ways are tried in turn. An init that can't be traced at all
can be run instead, with the same recording.
"""

import contextlib
import dataclasses
import functools
import gc
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jinit._frameworks.record import LayerRecord
from jinit._frameworks.registry import adapters, is_module, recording
from jinit._graph.own_values import held_value, traced_values
from jinit._jax.tracers import is_traced, is_tracing
from jinit._model.calling import ModelCall
from jinit._model.leaks import holds_tracer, reuses_numpy_buffer
from jinit._model.reading import (
    parameter_shapes,
    read_module,
    read_params,
    rules_of_modules,
)
from jinit._model.tree import Tree
from jinit._params.context import OwnValue
from jinit._params.param import Param, with_spec_fields

_log = logging.getLogger("jinit")
_NEVER = 2**31 - 1  # a threshold that the garbage collector never reaches


@dataclasses.dataclass
class ObservedModel:
    """A model's tree and layers. If it was traced, its computed leaves are shapes."""

    tree: Tree
    layers: dict[str, Param]
    jaxpr: Any = None  # takes the key's leaves, then the shape-only arguments
    outputs: tuple[int, ...] = ()  # the numbers of the leaves that the jaxpr computes

    def own_value(self, number: int) -> OwnValue:
        """The value that a leaf holds, or that the traced init will give it."""
        if number in self.traced_values:
            return self.traced_values[number]
        if number >= len(self.tree.leaves):  # one of the forward pass's inputs
            return OwnValue("absent")
        return held_value(self.tree.leaves[number].value, self.jaxpr is not None)

    @functools.cached_property
    def traced_values(self) -> dict[int, OwnValue]:
        """What the traced init gives the leaves that it computes, by their numbers."""
        values = [] if self.jaxpr is None else traced_values(self.jaxpr)
        return dict(zip(self.outputs, values, strict=True))


class _RecordedInit(NamedTuple):
    """What one successful call of the user's init has left, before it is read."""

    call: ModelCall
    tree: Tree
    record: LayerRecord
    jaxpr: Any = None
    outputs: tuple[int, ...] = ()


@contextlib.contextmanager
def postponing_full_collections() -> Iterator[None]:
    """Has Python's garbage collector look only at young objects for a while.

    A trace makes many objects that live on. That would set off scans of every object
    in the process, which take 5% of a cold GPT-2 and 10% of a ResNet-50 with a recipe.
    """
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, _NEVER)
    try:
        yield
    finally:
        if old != _NEVER:  # Otherwise an outer call, or another thread, restores it.
            gc.set_threshold(young, middle, old)


def is_built(model: Any) -> bool:
    """Whether this holds its parameters already, unlike a Linen module or function."""
    return is_module(model) or not (callable(model) or hasattr(model, "init"))


def trace(call: ModelCall) -> ObservedModel:
    """Observes the init with nothing computed, or raises what its tracing raised."""
    return _read(_first_that_works(_trace_for_values, _ways_to_trace(call)))


def run(call: ModelCall) -> ObservedModel:
    """Observes the init as it is, with everything computed."""
    return _read(_first_that_works(_run_once, call.on_each_mesh()))


def trace_or_run(call: ModelCall) -> ObservedModel:
    """Traces the init. If that fails, and all its arguments are real, runs it."""
    try:
        recorded = _first_that_works(_trace_once, _ways_to_trace(call))
    except Exception as error:  # The user's code may fail in any way.
        if call.shape_only:
            error.add_note("With arrays in place of shapes, the init needs no trace.")
            raise
        _log.info("Running the model's init as it is: %r", error)
    else:
        return _read(recorded)
    # If the model itself is at fault, and not the tracing, the error recurs here.
    return run(call)


def with_starts(
    observed: ObservedModel, params: Mapping[str, Param]
) -> dict[str, Param]:
    """`params`, with the start of each that the traced init fills with a constant."""
    marked = dict(params)
    for number, leaf in observed.tree.numbered_parameters:
        if number not in observed.traced_values:
            continue
        quantiles = observed.traced_values[number].quantiles
        if len(quantiles) == 1:
            for path in leaf.paths:
                marked[path] = with_spec_fields(params[path], start=quantiles[0])
    return marked


def _ways_to_trace(call: ModelCall) -> list[ModelCall]:
    """The call on each mesh, and then the same with its constants computed at once."""
    plain_calls = list(call.on_each_mesh())
    eager_calls = [plain.evaluating_constants() for plain in plain_calls]
    return plain_calls + eager_calls


def _first_that_works(
    attempt: Callable[[ModelCall], _RecordedInit], calls: Iterable[ModelCall]
) -> _RecordedInit:
    """Tries each way of calling the user's init. If all fail, raises the last error."""
    errors = []
    for call in calls:
        try:
            with call.mesh_context():
                recorded = attempt(call)
                # These are the user's code too, and may need the init's constants.
                recorded.record.rules |= rules_of_modules(recorded.tree)
            return recorded
        except Exception as error:  # The user's code may fail in any way.
            _log.debug("One way of calling the init failed: %r", error)
            errors.append(error)
    raise errors[-1]


def _trace_once(call: ModelCall) -> _RecordedInit:
    """Traces the init to a jaxpr whose results are the leaves that it computes."""
    results: list[_RecordedInit] = []
    errors: list[Exception] = []

    def flat_init(*arguments: Any) -> list[Any]:
        try:
            results.append(_call_and_record(call, *arguments))
        except Exception as error:
            # JAX never frees the arrays that a failed trace has seen, so this one ends
            # well, and the error is raised after it.
            errors.append(error)
            return []
        return [leaf.value for leaf in results[0].tree.leaves if is_traced(leaf.value)]

    # The tree holds its tracers for a moment longer, which JAX would call a leak.
    with jax.check_tracer_leaks(False):
        jaxpr = jax.make_jaxpr(flat_init)(call.key, *call.shape_only)
    if errors:
        raise errors.pop()
    tree = results[0].tree
    if not is_tracing() and holds_tracer(tree.skeleton):
        raise ValueError("The model keeps a computed array outside its leaves.")
    outputs = tuple(n for n, leaf in enumerate(tree.leaves) if is_traced(leaf.value))
    for number, aval in zip(outputs, jaxpr.out_avals, strict=True):
        tree.leaves[number].value = jax.ShapeDtypeStruct(aval.shape, aval.dtype)
    return results[0]._replace(jaxpr=jaxpr, outputs=outputs)


def _trace_for_values(call: ModelCall) -> _RecordedInit:
    """As `_trace_once`, but raises if the jaxpr may give other values than the init."""
    recorded = _trace_once(call)
    if reuses_numpy_buffer(recorded.jaxpr):
        raise ValueError(
            "The init reads one NumPy array in several places, and a trace can't tell "
            "whether it changes in between. Wrap each use in jnp.array(...)."
        )
    return recorded


def _run_once(call: ModelCall) -> _RecordedInit:
    """Calls the init without a trace."""
    # Shapes get here only under the caller's own trace, which drops the unused zeros.
    zeros = [jnp.zeros(shape.shape, shape.dtype) for shape in call.shape_only]
    return _call_and_record(call, call.key, *zeros)


def _call_and_record(call: ModelCall, *arguments: Any) -> _RecordedInit:
    """Calls the init while every library's adapter watches its layers."""
    record = LayerRecord(read_module)
    # The record holds arrays until the end, also those of the init's inner traces.
    with recording(record), jax.check_tracer_leaks(False):
        result = call(*arguments)
    tree = Tree(result, record.libraries, may_clash=True)
    record.follow((path, leaf.value) for leaf in tree.parameters for path in leaf.paths)
    return _RecordedInit(call, tree, record)


def _read(recorded: _RecordedInit) -> ObservedModel:
    """Makes a `Param` for each parameter of a recorded init."""
    call, tree, record, jaxpr, outputs = recorded

    def retrace() -> Any:
        # The lambda is a new function each time, or JAX would answer from its cache.
        with call.mesh_context(), jax.check_tracer_leaks(False):
            return jax.eval_shape(lambda *args: call(*args), call.key, *call.shape_only)

    if not tree.modules:
        for adapter in adapters():
            adapter.look_again(record, call.model, parameter_shapes(tree), retrace)
    layers = read_params(tree, record=record)
    tree.modules.clear()  # They hold the trace's tracers.
    return ObservedModel(tree, layers, jaxpr, outputs)
