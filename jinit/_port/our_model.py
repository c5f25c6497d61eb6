"""The JAX model: its leaves, the graph of its forward pass, and its outputs.

A leaf is *claimed* if the user's `rules=` set it, as for a new head. It is not ported,
and the reference has nothing to compare with what comes behind it.
"""

import dataclasses
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jinit._core.geometry import Shape
from jinit._frameworks.conventions import running_statistic
from jinit._frameworks.registry import adapter_of
from jinit._frameworks.walk import OTHER, STATISTIC
from jinit._model.forward import ForwardPass, trace_forward
from jinit._model.tree import Leaf, Tree
from jinit._port.comparing import (
    Measurement,
    OutputPair,
    output_difference,
    pair_outputs,
)
from jinit._port.formula import TensorFormula
from jinit._port.graph import GraphArray, GraphWeight, steps_before, upstream_of
from jinit._port.jax_graph import GraphRunner, JaxGraph, LeafParts, leaf_parts
from jinit._port.layers import LARGEST_VECTOR, WeightUsage
from jinit._port.recording import Recording
from jinit._random.precision import kind_of

# A trained norm has seen so many batches that no correction for its start remains.
_TRAINED = {"counter": 10**8, "first_time": False}
_STEPS_BETWEEN_RELEASES = 50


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
        wanted: All those weights, each with its leaf.
        inputs: The graph's inputs, each with the user's value for it.
    """

    def __init__(
        self,
        tree: Tree,
        values: list[Any],
        claimed: Collection[int],
        forward: ForwardPass,
        tensors: Mapping[str, np.ndarray],
    ) -> None:
        self.tree, self.initial_values = tree, values
        self._shardings = [getattr(value, "sharding", None) for value in values]
        integer_shapes = {
            tensor.shape for tensor in tensors.values() if tensor.dtype.kind != "f"
        }
        self._leaf_arrays: dict[int, GraphArray] = {}
        for number, leaf in enumerate(tree.leaves):
            _, statistic = running_statistic(leaf.path) or ("", "")
            if leaf.purpose == STATISTIC and statistic in _TRAINED:
                values[number] = jnp.full_like(values[number], _TRAINED[statistic])
            elif _may_be_stored(leaf, integer_shapes):
                self._leaf_arrays[number] = GraphArray(leaf.shape)
        self.inputs: dict[GraphArray, Any] = {}
        self.graph = self._trace(forward)

        self.parts: dict[int, LeafParts] = {}
        self.wanted: dict[GraphWeight, Leaf] = {}
        # The leaf that each array is, or is a part of.
        self._leaf_numbers = {array: n for n, array in self._leaf_arrays.items()}
        self._claimed_bits = 0
        for number, array in self._leaf_arrays.items():
            leaf = tree.leaves[number]
            if number in claimed:
                self._claimed_bits |= self.graph.add_weight(leaf.path, array).bit
                continue
            self.parts[number] = leaf_parts(self.graph, leaf.path, array)
            for weight in self.parts[number].weights():
                self.wanted[weight] = leaf
                self._leaf_numbers[weight.array] = number
        self.graph.mark_upstream()
        self.usage = WeightUsage(self.graph)

        # A large leaf that will surely be replaced need not stay in memory until then.
        sizes = {tensor.size for tensor in tensors.values()}
        for number, parts in self.parts.items():
            weight = parts.weights()[0]
            is_paired = weight in self.usage.kernels or weight.array.size in sizes
            if (
                parts.array.size > LARGEST_VECTOR
                and is_paired
                and self.is_learned(weight)
            ):
                values[number] = None

    def _trace(self, forward: ForwardPass) -> JaxGraph:
        """Makes the graph of the forward pass, and notes its inputs."""
        with jax.default_matmul_precision("highest"):
            trace = trace_forward(self.tree, _in_evaluation_mode(forward))
        arguments = [
            self._leaf_arrays.get(number, value)
            for number, value in enumerate(self.initial_values)
        ]
        for number in range(len(arguments), len(trace.arguments)):
            value = trace.arguments[number]
            if isinstance(value, jax.ShapeDtypeStruct):
                raise TypeError(
                    "port runs both models, so it needs arrays, not shapes."
                )
            if trace.sources[number] == "input":
                value = GraphArray(value.shape, is_data=True)
                self.inputs[value] = trace.arguments[number]
            arguments.append(value)
        return JaxGraph(trace.jaxpr, arguments, _output_names(trace))

    def is_learned(self, weight: GraphWeight) -> bool:
        """Whether a weight is a parameter or a statistic, and not a mere constant."""
        return self.wanted[weight].purpose != OTHER

    @property
    def ignores_statistics(self) -> bool:
        """Whether a running average goes unread, as it does in training mode."""
        unread = [
            leaf
            for weight, leaf in self.wanted.items()
            if weight not in self.usage.uses
        ]
        return any(
            leaf.purpose == STATISTIC and not is_spare_average(leaf.path)
            for leaf in unread
        )

    def has_initial_value(self, weight: GraphWeight) -> bool:
        """False for a weight of a large leaf that was dropped to save memory."""
        return self.initial_values[self._leaf_numbers[weight.array]] is not None

    def initial_value(self, weight: GraphWeight) -> np.ndarray:
        """What the init made for a weight, or zeros if that was dropped."""
        if not self.has_initial_value(weight):
            return np.zeros(weight.array.shape, np.float32)
        number = self._leaf_numbers[weight.array]
        whole = np.asarray(self.initial_values[number])
        runner = GraphRunner(self.graph, [self._leaf_arrays[number]], lambda _: whole)
        return runner.value(weight.array)

    def cast(self, array: GraphArray, values: Any) -> np.ndarray:
        """Values for an array of the graph, in its dtype."""
        if array in self._leaf_numbers:
            leaf = self.tree.leaves[self._leaf_numbers[array]]
            values = np.asarray(values, leaf.dtype)
        # A part of a stack may have been cast before it was cut.
        return np.asarray(values, self.graph.dtypes.get(array))

    def leaf_formulas(
        self, by_weight: Mapping[GraphWeight, TensorFormula]
    ) -> dict[int, TensorFormula]:
        """By number, the formula of each leaf all of whose weights have one."""
        formulas = {}
        for number, parts in self.parts.items():
            if by_weight.keys() >= set(parts.weights()):
                formulas[number] = parts.formula(by_weight)
        numbers = {self.tree.leaves[number].path: number for number in self.parts}
        for path, number in numbers.items():
            twin = numbers.get(path.removesuffix("hidden") + "average")
            if is_spare_average(path) and twin in formulas:
                formulas[number] = formulas[twin]
        return formulas

    def as_leaf(self, number: int, values: np.ndarray) -> jax.Array:
        """A new array with a leaf's dtype, on the devices where the init put it."""
        sharding = self._shardings[number]
        if sharding is not None and len(sharding.device_set) == 1:
            sharding = None
        copy = np.array(values, self.tree.leaves[number].dtype, order="C")
        leaf: jax.Array = jax.device_put(copy, sharding)
        return leaf

    def run(self, leaves: Sequence[Any], inputs: Sequence[Any]) -> GraphRunner:
        """Runs the whole forward pass from whole leaves, with JAX's own operations."""
        given = dict(zip(self.inputs, inputs, strict=True))
        given |= {array: leaves[number] for number, array in self._leaf_arrays.items()}
        runner = GraphRunner(
            self.graph, given, lambda array: self.cast(array, given[array])
        )
        for count, step in enumerate(self.graph.steps):
            runner.run(step, exactly=True)
            if count % _STEPS_BETWEEN_RELEASES == 0:
                runner.release()
        return runner

    # Comparing outputs.

    @property
    def claimed_outputs(self) -> list[GraphArray]:
        """The outputs that depend on a claimed leaf."""
        outputs = self.graph.outputs.values()
        return [array for array in outputs if array.upstream & self._claimed_bits]

    def output_pairs(
        self, runner: GraphRunner, recording: Recording
    ) -> list[OutputPair]:
        """The reference's output for each of ours that no claimed leaf feeds."""
        ours = {
            name: runner.value(output)
            for name, output in self.graph.outputs.items()
            if not output.upstream & self._claimed_bits
        }
        theirs = {
            name: recording.values[output] for name, output in recording.outputs.items()
        }
        return pair_outputs(ours, theirs, recording.assumptions)

    def compare_outputs(self, runner: GraphRunner, recording: Recording) -> Measurement:
        """The largest difference between our outputs and the reference's."""
        compared = [
            self._compare_before_claimed(runner, output, recording)
            for output in self.claimed_outputs
            if output.upstream & ~self._claimed_bits
        ]
        for pair in self.output_pairs(runner, recording):
            ours, theirs = self.graph.outputs[pair.ours], recording.outputs[pair.theirs]
            compared.append(Measurement(pair.difference, [ours], theirs))

        # An output without a counterpart is fine, if it has no weights of its own.
        arrays = [measurement.arrays[0] for measurement in compared]
        checked = self._claimed_bits | upstream_of(arrays)
        for output in self.graph.outputs.values():
            if output.upstream & ~checked or not (arrays or checked):
                return Measurement(math.inf, [output])
        worst = max(compared, key=_difference, default=Measurement(0.0, []))
        return worst._replace(arrays=[*worst.arrays, *arrays])

    def _compare_before_claimed(
        self, runner: GraphRunner, output: GraphArray, recording: Recording
    ) -> Measurement:
        """The best match among the arrays from the last ported weight to an output."""
        ported = output.upstream & ~self._claimed_bits
        measurements: list[Measurement] = []
        for step in steps_before(
            [output], lambda array: bool(ported & ~array.upstream)
        ):
            for array in step.outputs:
                if array.is_data:
                    closest = closest_array(runner, array, recording, recording.values)
                    measurements.append(closest)
        return min(measurements[::-1], key=_difference)


def _difference(measurement: Measurement) -> float:
    return measurement.difference


def closest_array(
    runner: GraphRunner,
    ours: GraphArray,
    recording: Recording,
    among: Iterable[GraphArray],
) -> Measurement:
    """Compares an array of ours with the closest among these of the reference."""
    measurements = [Measurement(math.inf, [ours])]
    for theirs in among:
        if theirs.size == ours.size:
            difference = output_difference(runner.value(ours), recording.values[theirs])
            measurements.append(Measurement(difference, [ours], theirs))
    return min(measurements, key=_difference)


def is_spare_average(path: str) -> bool:
    """Whether a leaf is Haiku's second copy of a running average, read in training."""
    return path.endswith("_ema/hidden")


def _may_be_stored(leaf: Leaf, integer_shapes: Collection[Shape]) -> bool:
    """Whether the reference may hold a leaf's values, unlike a key's or a count's."""
    kind = kind_of(leaf.dtype)
    is_index_table = kind == "i" and bool(leaf.shape) and leaf.shape in integer_shapes
    return not leaf.is_transient and (kind in ("f", "c") or is_index_table)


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
    """Each output's path, such as "/0" or "/logits". Outside a pytree, its number."""
    markers = [np.zeros(()) for _ in trace.output_shapes]
    paths = {}
    for path, marker in jax.tree.leaves_with_path(trace.rebuild_output(markers)):
        paths[id(marker)] = "/" + jax.tree_util.keystr(path, simple=True, separator="/")
    return [paths.get(id(marker), f"#{n}") for n, marker in enumerate(markers)]
