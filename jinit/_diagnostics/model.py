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
from jinit._frameworks.walk import PARAMETER, STATISTIC
from jinit._graph.flattening import flatten
from jinit._graph.nodes import Node
from jinit._graph.reading import Computation
from jinit._model.describe import observe
from jinit._model.forward import read_computation
from jinit._model.reading import read_params
from jinit._model.tracing import is_built
from jinit._model.tree import Tree
from jinit._random.keys import looks_like_key

_SOURCES = {PARAMETER: "parameter", STATISTIC: "statistic"}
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
        self._model, self._forward, self._loss = model, forward, loss
        root, kwargs, stock = model, dict(model_kwargs or {}), None
        if is_definition(model):
            root, *args = args
            if forward is None:
                kwargs.pop("mutable", None)
                stock = observe(model, tuple(args), kwargs, rngs).layers
        self.tree = Tree(root)
        self._inputs = Tree((tuple(args), kwargs, rngs))
        leaves = (*self.tree.leaves, *self._inputs.leaves)
        self.arrays: list[Any] = [leaf.value for leaf in leaves]
        if any(isinstance(each, jax.ShapeDtypeStruct) for each in self.arrays):
            raise TypeError(
                f"jinit.{caller} runs the model, so it needs arrays, not only shapes."
            )
        self.sources = [
            *(_SOURCES.get(leaf.purpose, "constant") for leaf in self.tree.leaves),
            *(
                "constant" if looks_like_key(leaf.value) else "input"
                for leaf in self._inputs.leaves
            ),
        ]
        self.jaxpr = self._trace(set())
        if loss is None and len(self._kept) > 1:
            state = state_among(self.jaxpr, self.sources)
            self.jaxpr = self._trace(state) if state else self.jaxpr
        self.computation = Computation(self.jaxpr, self.sources)
        known = read_params(self.tree, stock)
        self.params, _ = read_computation(self.tree, known, self.computation)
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

    def _trace(self, dropped: set[int]) -> Any:
        def outputs(*arrays: Any) -> list[Any]:
            return [x for n, x in enumerate(self._outputs(*arrays)) if n not in dropped]

        with jax.check_tracer_leaks(False), jax.disable_jit(False):
            return jax.make_jaxpr(outputs)(*self.arrays)

    def _call(self, arrays: Sequence[Any]) -> Any:
        count = len(self.tree.leaves)
        root = self.tree.skeleton.fill(arrays[:count])
        args, kwargs, rngs = self._inputs.skeleton.fill(arrays[count:])
        forward = self._forward or forward_of(self._model, rngs)
        assert forward is not None
        try:
            return forward(root, *args, **kwargs)
        except (TypeError, ValueError) as error:
            if self._forward is None:
                error.add_note(_ONE_EXAMPLE)
            raise

    def _outputs(self, *arrays: Any) -> list[Any]:
        leaves, self._structure = jax.tree.flatten(self._call(arrays))
        self._leaves = [
            jax.ShapeDtypeStruct(x.shape, x.dtype) if isinstance(x, jax.Array) else x
            for x in leaves
        ]
        self._kept = [n for n, x in enumerate(leaves) if isinstance(x, jax.Array)]
        if self._loss is None:
            self._kept = [n for n in self._kept if is_float(leaves[n])]
        else:
            jaxpr = jax.make_jaxpr(self.loss)([leaves[n] for n in self._kept])
            nodes, _ = flatten(jaxpr, ["input"] * len(self._kept))
            read = [node.params["argument"] for node in nodes if node.op == "input"]
            self._kept = [self._kept[place] for place in read]
        return [leaves[n] for n in self._kept]

    def loss(self, outputs: Sequence[Any]) -> jax.Array:
        """The user's loss, from the outputs of the jaxpr."""
        assert self._loss is not None
        leaves = [
            jnp.zeros(x.shape, x.dtype) if isinstance(x, jax.ShapeDtypeStruct) else x
            for x in self._leaves
        ]
        for place, output in zip(self._kept, outputs, strict=True):
            leaves[place] = output
        value: jax.Array = self._loss(jax.tree.unflatten(self._structure, leaves))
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
