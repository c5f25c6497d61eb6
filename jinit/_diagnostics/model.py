"""Any model and its inputs as one jaxpr, with the layers that were found in it."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jinit._diagnostics.layers import find_layers, layer_paths
from jinit._diagnostics.probing import LoopSteps, Tap, can_tap, evaluate
from jinit._frameworks.adapter import Forward, Rngs
from jinit._frameworks.registry import adapter_of, forward_of, is_definition
from jinit._graph.building import build_graph
from jinit._graph.computation import Computation
from jinit._graph.nodes import ENTRYWISE, REARRANGING, Node, ancestors, reachable
from jinit._model.describe import observe
from jinit._model.forward import (
    ForwardPass,
    ForwardPassError,
    read_computation,
    trace_forward,
)
from jinit._model.reading import read_params
from jinit._model.tracing import is_built
from jinit._model.tree import Tree

_ONE_EXAMPLE = (
    "If the model takes one example and not a batch, as in Equinox, pass "
    "forward=lambda model, x: jax.vmap(model)(x)."
)


def is_float(value: Any) -> bool:
    """Whether it is a JAX array of floats."""
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jnp.floating)


def _check_call(
    model: Any, args: Sequence[Any], forward: Any, rngs: Rngs | None, caller: str
) -> None:
    """Refuses arguments that don't say how to run the model."""
    starts_with_tree = bool(args) and isinstance(args[0], Mapping)
    if forward is not None and not callable(forward):
        raise TypeError("forward= must be a function: forward(params, *inputs).")
    if forward is not None and rngs is not None:
        raise TypeError("With forward=, pass keys among the inputs, and no rngs=.")
    if is_definition(model):
        if not starts_with_tree:
            raise TypeError(
                f"A Linen model needs its variables: jinit.{caller}(model, "
                "variables, x)."
            )
    elif not is_built(model) or (forward is None and forward_of(model) is None):
        raise TypeError(
            f"jinit.{caller} can't tell how to run a {type(model).__name__}. Pass the "
            f"parameters, and a function that runs them: jinit.{caller}(params, x, "
            "forward=lambda params, x: ...)."
        )
    elif not forward and starts_with_tree and adapter_of(args[0]) is adapter_of(model):
        raise TypeError(f"An NNX model holds its own state: jinit.{caller}(model, x).")


def _is_running_average(output: Node) -> bool:
    """Whether an output is state: an old value, blended with sums over other data."""

    def back(node: Node) -> list[Node]:
        return node.inputs if node.kind in ENTRYWISE | REARRANGING else []

    blend = reachable([output], back)
    terms = [node for node in blend if not back(node) and node.shape]
    sums = [node for node in terms if node.kind == "sum"]
    others = [node for node in terms if node.kind != "sum" and node.value is None]
    if not sums or any(node.inputs or node.from_parameter for node in others):
        return False
    old_values = set(others).difference(ancestors(sums))
    return any(node.shape == output.shape for node in old_values)


class TracedModel:
    """A forward pass as a jaxpr that takes `arrays`: the model's, then its inputs'.

    The jaxpr returns the outputs that `loss` reads, or else all floats but the state.

    Attributes:
        params: What each parameter is, by its path.
        layers: The calls of layers that can be measured, in running order.
        names: The paths of all layers, also of those that can't.
        input_places: Where the inputs are among `arrays`.
        steps: The length of the longest recurrence, or 1 if there is none.
    """

    def __init__(
        self,
        model: Any,
        args: Sequence[Any],
        caller: str,
        *,
        forward: Forward | None = None,
        model_kwargs: Mapping[str, Any] | None = None,
        rngs: Rngs | None = None,
        loss: Callable[[Any], Any] | None = None,
    ) -> None:
        _check_call(model, args, forward, rngs, caller)
        self._loss, self.has_loss = loss, loss is not None
        root, kwargs, stock_layers = model, dict(model_kwargs or {}), None
        if is_definition(model):
            root, *args = args
            if forward is None:
                kwargs.pop("mutable", None)
                stock_layers = observe(model, tuple(args), kwargs, rngs).layers
        self.tree = Tree(root)
        call = ForwardPass(forward or forward_of(model, rngs), tuple(args), kwargs)
        try:
            self._trace = trace_forward(self.tree, call, will_run=True)
        except ForwardPassError as error:
            cause = error.__cause__ or error
            if forward is None and isinstance(cause, TypeError | ValueError):
                cause.add_note(_ONE_EXAMPLE)
            raise cause from None
        self.arrays, sources = self._trace.arguments, self._trace.sources
        if any(isinstance(array, jax.ShapeDtypeStruct) for array in self.arrays):
            raise TypeError(
                f"jinit.{caller} runs the model, so it needs arrays, not only shapes."
            )
        self.input_places = [
            place for place, kind in enumerate(sources) if kind == "input"
        ]

        # The places of the outputs that are measured. The loss is first traced on all.
        self._kept = list(range(len(self._trace.output_shapes)))
        self._kept = self._read_by_loss() if self.has_loss else self._results()
        self.jaxpr = self._trace.jaxpr
        if len(self._kept) < len(self._trace.output_shapes):
            self.jaxpr = trace_forward(self.tree, call, self._kept, will_run=True).jaxpr
        self.computation = Computation(self.jaxpr, sources)
        repeats = {node.repeats for node in self.computation.nodes} - {1, math.inf}
        self.steps = max(repeats, default=0) + 1
        known = read_params(self.tree, stock_layers)
        self.params = read_computation(self.tree, known, self.computation)
        paths = layer_paths(known, self.params)
        self.names = set(paths.values())
        layers = find_layers(self.tree, self.params, paths, self.computation)
        self.layers = [layer for layer in layers if can_tap(self.jaxpr, layer.node)]
        if not self.layers:
            raise ValueError(
                "No layer with parameters leads to the model's output, so there is "
                "nothing to measure. Check the model's arguments, and that it returns "
                "floats which the loss, if there is one, reads."
            )

    def _read_by_loss(self) -> list[int]:
        """The places of the outputs that the loss depends on."""
        shapes = self._trace.output_shapes
        jaxpr = jax.make_jaxpr(self.loss)(shapes)
        nodes, _ = build_graph(jaxpr, ["input"] * len(shapes))
        return [node.argument for node in nodes if node.kind == "input"]

    def _results(self) -> list[int]:
        """The places of the float outputs, without state and what no parameter reaches.

        Training sends no gradient into those, and they follow the input even where the
        results don't.
        """
        dtypes = [shape.dtype for shape in self._trace.output_shapes]
        floats = [
            place for place in self._kept if jnp.issubdtype(dtypes[place], jnp.floating)
        ]
        if len(floats) < 2:
            return floats
        _, outputs = build_graph(self._trace.jaxpr, self._trace.sources)
        learned = [place for place in floats if outputs[place].from_parameter]
        kept = [place for place in learned if not _is_running_average(outputs[place])]
        return kept or floats

    def loss(self, outputs: Sequence[Any]) -> jax.Array:
        """The user's loss, from the outputs of the jaxpr."""
        assert self._loss is not None
        arrays = [
            jnp.zeros(spec.shape, spec.dtype) for spec in self._trace.output_shapes
        ]
        for place, output in zip(self._kept, outputs, strict=True):
            arrays[place] = output
        value: jax.Array = self._loss(self._trace.rebuild_output(arrays))
        if not is_float(value) or value.shape:
            raise TypeError(
                "loss must map the model's output to one float. "
                "Take the mean over the batch."
            )
        return value

    def values(
        self, places: Sequence[tuple[Node, LoopSteps]], arrays: Sequence[Any]
    ) -> list[jax.Array]:
        """The arrays at these nodes and steps. `arrays` may be traced."""
        taps = [Tap(node.address, jnp.asarray) for node, _ in places]
        numbers = {tap: number for number, tap in enumerate(dict.fromkeys(taps))}
        _, readings = evaluate(self.jaxpr, list(numbers), arrays, {})
        pairs = zip(taps, places, strict=True)
        return [readings[numbers[tap]][steps] for tap, (_, steps) in pairs]
