"""Any model and its inputs as one jaxpr, with the layers that were found in it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jinit._diagnostics.layers import Steps, find_layers
from jinit._diagnostics.probing import Tap, can_tap, evaluate
from jinit._diagnostics.results import state_among
from jinit._frameworks.adapter import Forward, Rngs
from jinit._frameworks.registry import adapter_of, forward_of, is_definition
from jinit._graph.building import build_graph
from jinit._graph.computation import Computation
from jinit._graph.nodes import Node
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
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jnp.floating)


def _check_call(
    model: Any, args: Sequence[Any], forward: Any, rngs: Rngs | None, caller: str
) -> None:
    starts_with_tree = bool(args) and isinstance(args[0], Mapping)
    adapter = adapter_of(model)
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
    elif forward is None and starts_with_tree and adapter_of(args[0]) is adapter:
        raise TypeError(f"An NNX model holds its own state: jinit.{caller}(model, x).")


class TracedModel:
    """A forward pass as a function of `arrays`, the model's and then its inputs'.

    Of its outputs, those are kept that `loss` reads, or else the floats but its state.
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
        self._loss = loss
        root, kwargs, stock = model, dict(model_kwargs or {}), None
        if is_definition(model):
            root, *args = args
            if forward is None:
                kwargs.pop("mutable", None)
                stock = observe(model, tuple(args), kwargs, rngs).layers
        self.tree = Tree(root)
        call = ForwardPass(forward or forward_of(model, rngs), tuple(args), kwargs)
        try:
            self._trace = trace_forward(self.tree, call)
        except ForwardPassError as error:
            cause = error.__cause__ or error
            if forward is None and isinstance(cause, TypeError | ValueError):
                cause.add_note(_ONE_EXAMPLE)
            raise cause from None
        self.arrays, self.sources = self._trace.arguments, self._trace.sources
        if any(isinstance(each, jax.ShapeDtypeStruct) for each in self.arrays):
            raise TypeError(
                f"jinit.{caller} runs the model, so it needs arrays, not only shapes."
            )
        self._kept = self._results()
        self.jaxpr = self._trace.jaxpr
        if len(self._kept) < len(self._trace.output_shapes):
            self.jaxpr = trace_forward(self.tree, call, self._kept).jaxpr
        self.computation = Computation(self.jaxpr, self.sources)
        known = read_params(self.tree, stock)
        self.params = read_computation(self.tree, known, self.computation)
        layers, self.names = find_layers(
            self.tree, known, self.params, self.computation
        )
        self.layers = [each for each in layers if can_tap(self.jaxpr, each.node)]
        if not self.layers:
            raise ValueError(
                "No layer with parameters leads to the model's output, so there is "
                "nothing to measure. Check the model's arguments, and that it returns "
                "floats" + " which the loss reads." * bool(loss) + "." * (not loss)
            )

    def _results(self) -> list[int]:
        """The places of the outputs that the loss reads, or else of the results."""
        shapes = self._trace.output_shapes
        if self._loss is not None:
            self._kept = list(range(len(shapes)))
            jaxpr = jax.make_jaxpr(self.loss)(shapes)
            nodes, _ = build_graph(jaxpr, ["input"] * len(shapes))
            return [node.argument for node in nodes if node.kind == "input"]
        floats = [
            n for n, x in enumerate(shapes) if jnp.issubdtype(x.dtype, jnp.floating)
        ]
        if len(floats) < 2:
            return floats
        state = state_among(self._trace.jaxpr, self.sources)
        return [place for place in floats if place not in state] or floats

    def loss(self, outputs: Sequence[Any]) -> jax.Array:
        """The user's loss, from the outputs of the jaxpr."""
        assert self._loss is not None
        arrays = [jnp.zeros(x.shape, x.dtype) for x in self._trace.output_shapes]
        for place, output in zip(self._kept, outputs, strict=True):
            arrays[place] = output
        value: jax.Array = self._loss(self._trace.rebuild_output(arrays))
        if not is_float(value) or value.shape:
            raise TypeError(
                "loss must map the model's output to one float. "
                "Take the mean over the batch."
            )
        return value

    def layer_outputs(self, arrays: Sequence[Any]) -> list[jax.Array]:
        """The output of each of `layers`. It can be traced, with other `arrays`.

        A layer in a loop over time has a leading axis for the steps.
        """
        return self.values([(x.node, x.steps) for x in self.layers], arrays)

    def values(
        self, places: Sequence[tuple[Node, Steps]], arrays: Sequence[Any]
    ) -> list[jax.Array]:
        addresses = list(dict.fromkeys(node.address for node, _ in places))
        taps = [Tap(address, lambda x: x) for address in addresses]
        _, readings = evaluate(self.jaxpr, taps, arrays, {})
        outputs = {address: readings[n] for n, address in enumerate(addresses)}
        return [outputs[node.address][steps] for node, steps in places]
