"""The JAX model: its leaves, the graph of its forward pass, and its outputs."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jinit._core.geometry import Shape
from jinit._frameworks.conventions import running_statistic
from jinit._frameworks.registry import adapter_of
from jinit._frameworks.walk import OTHER, STATISTIC
from jinit._model.forward import ForwardPass, trace_forward
from jinit._model.tree import Leaf, Tree
from jinit._port.comparing import OutputPair, output_difference, pair_outputs
from jinit._port.graph import GraphArray, Weight, steps_before
from jinit._port.jax_graph import GraphRunner, JaxGraph, LeafParts, leaf_parts
from jinit._port.layers import LARGEST_VECTOR, WeightUsage
from jinit._port.recording import Recording
from jinit._random.precision import kind_of

# A trained norm has seen so many batches that no correction for its start remains.
_TRAINED = {"counter": 10**8, "first_time": False}
_STEPS_BETWEEN_RELEASES = 50


class OutputComparison(NamedTuple):
    difference: float
    arrays: list[GraphArray]  # those of ours that were compared
    theirs: GraphArray | None  # the one that differs most


class OurModel:
    """A traced model, whose leaves are to be ported, claimed by rules, or constant.

    Args:
        tree: Its leaves' paths and purposes.
        values: What its init made for each leaf. This list is taken over.
        claimed: The numbers of the leaves that the user's rules have set.
        forward: How it is run.
        tensors: The reference's, whose sizes tell which leaves may have a counterpart.

    Attributes:
        parts: By leaf number, the weights of each leaf that is to be ported.
        wanted: All those weights, each with its leaf's number.
    """

    def __init__(
        self,
        tree: Tree,
        values: list[Any],
        claimed: Collection[int],
        forward: ForwardPass,
        tensors: Mapping[str, np.ndarray],
    ) -> None:
        self.tree, self.own_values = tree, values
        self._shardings = [getattr(value, "sharding", None) for value in values]
        with jax.default_matmul_precision("highest"):
            trace = trace_forward(tree, _in_evaluation_mode(forward))
        integer_shapes = {
            tensor.shape for tensor in tensors.values() if tensor.dtype.kind != "f"
        }
        arguments: list[Any] = []
        self._leaves: dict[int, GraphArray] = {}
        for number, leaf in enumerate(tree.leaves):
            _, statistic = running_statistic(leaf.path) or ("", "")
            if leaf.purpose == STATISTIC and statistic in _TRAINED:
                values[number] = jnp.full_like(values[number], _TRAINED[statistic])
            elif _may_be_stored(leaf, integer_shapes):
                self._leaves[number] = GraphArray(leaf.shape)
            arguments.append(self._leaves.get(number, values[number]))

        self.inputs: list[Any] = []
        self._input_arrays: list[GraphArray] = []
        count = len(tree.leaves)
        for value, source in zip(
            trace.arguments[count:], trace.sources[count:], strict=True
        ):
            if isinstance(value, jax.ShapeDtypeStruct):
                raise TypeError(
                    "port runs both models, so it needs arrays, not shapes."
                )
            if source == "input":
                self.inputs.append(value)
                self._input_arrays.append(GraphArray(value.shape, is_data=True))
                value = self._input_arrays[-1]
            arguments.append(value)

        self.graph = JaxGraph(trace.jaxpr, arguments, _output_names(trace))
        self.parts: dict[int, LeafParts] = {}
        self.wanted: dict[Weight, int] = {}
        self._leaf_numbers = {array: number for number, array in self._leaves.items()}
        self._claimed_bits = 0
        for number, array in self._leaves.items():
            path = tree.leaves[number].path
            if number in claimed:
                self._claimed_bits |= self.graph.add_weight(path, array).bit
                continue
            self.parts[number] = leaf_parts(self.graph, path, array)
            for weight in self.parts[number].weights():
                self.wanted[weight] = self._leaf_numbers[weight.array] = number
        self.graph.mark_upstream()
        self.usage = WeightUsage(self.graph)

        # A large leaf that will surely be replaced need not stay in memory until then.
        sizes = {tensor.size for tensor in tensors.values()}
        for number, parts in self.parts.items():
            weight = parts.weights()[0]
            is_paired = weight in self.usage.kernels or weight.array.size in sizes
            is_large = parts.array.size > LARGEST_VECTOR
            if is_large and is_paired and self.is_learned(weight):
                values[number] = None

    def is_learned(self, weight: Weight) -> bool:
        """Whether a weight is a parameter or a statistic, and not a mere constant."""
        return self.tree.leaves[self.wanted[weight]].purpose != OTHER

    def is_running_average(self, weight: Weight) -> bool:
        """Whether a weight is a statistic that a norm reads in evaluation."""
        leaf = self.tree.leaves[self.wanted[weight]]
        return leaf.purpose == STATISTIC and not leaf.path.endswith("_ema/hidden")

    def given_values(
        self, inputs: Sequence[Any]
    ) -> dict[GraphArray, Callable[[], Any]]:
        """How to get the inputs, and the values that the init gave each weight."""
        given: dict[GraphArray, Callable[[], Any]] = {}
        for array, value in zip(self._input_arrays, inputs, strict=True):
            given[array] = functools.partial(np.asarray, value)
        for weight in self.graph.weights:
            if self.own_values[self._leaf_numbers[weight.array]] is not None:
                given[weight.array] = functools.partial(self.own_value, weight.array)
        return given

    def own_value(self, array: GraphArray) -> np.ndarray:
        """What the init made for a leaf, or for a part of one."""
        number = self._leaf_numbers[array]
        whole = np.asarray(self.own_values[number])
        runner = GraphRunner(self.graph, [self._leaves[number]], lambda _: whole)
        return runner.value(array)

    def cast(self, array: GraphArray, values: Any) -> np.ndarray:
        """Values for an array of the graph, in its dtype."""
        if array in self._leaf_numbers:
            values = np.asarray(
                values, self.tree.leaves[self._leaf_numbers[array]].dtype
            )
        # A part of a stack may have been cast before it was cut.
        return np.asarray(values, self.graph.dtypes.get(array))

    def as_leaf(self, number: int, values: np.ndarray) -> jax.Array:
        """A new array with a leaf's dtype, on the devices where the init put it."""
        sharding = self._shardings[number]
        if sharding is not None and len(sharding.device_set) == 1:
            sharding = None
        copy = np.array(values, self.tree.leaves[number].dtype, order="C")
        leaf: jax.Array = jax.device_put(copy, sharding)
        return leaf

    def run(self, leaves: Sequence[Any], inputs: Sequence[Any]) -> GraphRunner:
        """Runs the whole forward pass from whole leaves."""
        given = dict(zip(self._input_arrays, inputs, strict=True))
        given |= {array: leaves[number] for number, array in self._leaves.items()}
        runner = GraphRunner(
            self.graph, given, lambda array: self.cast(array, given[array])
        )
        for count, step in enumerate(self.graph.steps):
            runner.run(step)
            if count % _STEPS_BETWEEN_RELEASES == 0:
                runner.release()
        return runner

    # Comparing outputs.

    @property
    def has_claimed_outputs(self) -> bool:
        outputs = self.graph.outputs.values()
        return any(array.upstream & self._claimed_bits for array in outputs)

    def output_pairs(
        self, runner: GraphRunner, recording: Recording, in_order: bool
    ) -> list[OutputPair]:
        """The reference's output for each of ours that no claimed leaf feeds."""
        ours = {
            name: runner.value(output)
            for name, output in self.graph.outputs.items()
            if not output.upstream & self._claimed_bits
        }
        theirs = {name: recording.values[a] for name, a in recording.outputs.items()}
        return pair_outputs(ours, theirs, in_order, recording.forced_outputs)

    def compare_outputs(
        self, runner: GraphRunner, recording: Recording, in_order: bool
    ) -> OutputComparison:
        """The largest difference between our outputs and the reference's."""
        compared = []
        for output in self.graph.outputs.values():
            if output.upstream & self._claimed_bits:
                compared += self._compare_before_claimed(runner, output, recording)
        for pair in self.output_pairs(runner, recording, in_order):
            ours, theirs = self.graph.outputs[pair.ours], recording.outputs[pair.theirs]
            compared.append(OutputComparison(pair.difference, [ours], theirs))

        # An output without a counterpart is fine, if it has no weights of its own.
        arrays = [array for comparison in compared for array in comparison.arrays]
        checked = self._claimed_bits
        for array in arrays:
            checked |= array.upstream
        for output in self.graph.outputs.values():
            if output.upstream & ~checked or not (arrays or checked):
                return OutputComparison(math.inf, [output], None)
        nothing = OutputComparison(0.0, [], None)
        worst = max(compared, key=lambda pair: pair.difference, default=nothing)
        return worst._replace(arrays=worst.arrays + arrays)

    def _compare_before_claimed(
        self, runner: GraphRunner, output: GraphArray, recording: Recording
    ) -> list[OutputComparison]:
        """Compares the value that is closest, of those after all ported weights.

        Behind a new head, the reference has nothing to compare with.
        """
        ported = output.upstream & ~self._claimed_bits
        if not ported:
            return []
        comparisons = []
        for step in steps_before(
            [output], lambda array: bool(ported & ~array.upstream)
        ):
            for array in step.outputs:
                if array.is_data:
                    difference, theirs = self.closest(runner, array, recording.values)
                    comparisons.append(OutputComparison(difference, [array], theirs))
        return [min(comparisons[::-1], key=lambda pair: pair.difference)]

    @staticmethod
    def closest(
        runner: GraphRunner, array: GraphArray, theirs: Mapping[GraphArray, np.ndarray]
    ) -> tuple[float, GraphArray | None]:
        """The difference to the closest of their arrays, and which that is."""
        best: tuple[float, GraphArray | None] = (math.inf, None)
        for their_array, values in theirs.items():
            if values.size == array.size:
                difference = output_difference(runner.value(array), values)
                if difference < best[0]:
                    best = (difference, their_array)
        return best


def _may_be_stored(leaf: Leaf, integer_shapes: Collection[Shape]) -> bool:
    """Whether the reference may hold a leaf's values, unlike a key's or a count's."""
    if kind_of(leaf.dtype) == "i":
        return (
            not leaf.is_transient and bool(leaf.shape) and leaf.shape in integer_shapes
        )
    return not leaf.is_transient and kind_of(leaf.dtype) in ("f", "c")


def _in_evaluation_mode(forward: ForwardPass) -> ForwardPass:
    """Switches dropout and batch norms off, where a model that is called holds them."""
    if forward.function is not None:
        return forward

    def evaluate(model: Any, *inputs: Any, **kwargs: Any) -> Any:
        adapter = adapter_of(model)
        if adapter is not None:
            model = adapter.for_evaluation(model)  # It is a copy, made for this trace.
        return forward(model, inputs, kwargs)

    return dataclasses.replace(forward, function=evaluate)


def _output_names(trace: Any) -> list[str]:
    """Each output's path, as `tensors_in` would give it, or else its number."""
    markers = [np.zeros(()) for _ in trace.output_shapes]
    paths = {}
    for path, marker in jax.tree.leaves_with_path(trace.rebuild_output(markers)):
        paths[id(marker)] = "/" + jax.tree_util.keystr(path, simple=True, separator="/")
    return [paths.get(id(marker), f"#{n}") for n, marker in enumerate(markers)]
