"""Placing the JAX model's weights, by walking its forward pass beside PyTorch's.

"Ours" is the JAX model's, and "theirs" the PyTorch reference's.

The walk stops at each kernel's input, and at the outputs. At such a *stop*, the weights
that came since the last one are still *open*. Their candidates are tried, the cheapest
combination first, until our value there equals one that the reference had. That settles
them. It also shows the *siblings* of our next kernel: their kernels with that input.

Two branches with one input can agree for a while with their weights swapped. So a stop
that finds nothing sends the walk back to the last stop that had left a rival untaken.
"""

import dataclasses
import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jinit._display.progress import Progress
from jinit._port.candidates import (
    OFFSET,
    TIE,
    UNPLACED,
    Candidate,
    Ledger,
    TensorFinder,
    kernel_candidates,
    parts_of,
)
from jinit._port.comparing import LayerInput, Measurement, relative_difference
from jinit._port.graph import GraphArray, GraphWeight, upstream_of
from jinit._port.jax_graph import GraphRunner
from jinit._port.layers import KernelCall, Sibling, WeightUsage
from jinit._port.our_model import OurModel, closest_array
from jinit._port.recording import Recording

_ROUNDING = 1e-5  # float32's own errors stay below this
_TRIALS_AT_A_STOP, _TRIALS_GOING_BACK = 500, 2000
_MOST_PARTS_TESTED = 6

# For each open weight of a stop: all its candidates, and the number of the chosen one.
_Options: TypeAlias = dict[GraphWeight, list[Candidate]]
_Choices: TypeAlias = tuple[int, ...]


class Stop(NamedTuple):
    """A stop of the walk, with what was measured there."""

    call: KernelCall | None  # None at the outputs
    weights: Sequence[GraphWeight]  # those that were open
    measurement: Measurement
    is_jump: bool = False  # it differs by more than the stops before it explain


class Search:
    """Finds a `Candidate` for each of our weights.

    Attributes:
        ledger: The candidates in place now.
        stops: Those passed so far. After a failure, the last is the one that failed.
        has_failed: Whether `run` found a stop at which no placement agrees.
        doubtful: Weights, or features of one, that their stop's value didn't depend on.
    """

    def __init__(
        self,
        model: OurModel,
        inputs: Sequence[Any],
        recording: Recording,
        tensors: Mapping[str, np.ndarray],
        tolerance: float,
    ) -> None:
        self.model, self.recording = model, recording
        self.ours, self.theirs = model.usage, WeightUsage(recording)
        self.ledger = Ledger()
        self.stops: list[Stop] = []
        self.has_failed = False
        self.doubtful: list[tuple[GraphWeight, np.ndarray | None]] = []
        self._tensors, self._tolerance = tensors, tolerance
        self._finder = TensorFinder(self.ours, self.theirs, self.ledger)
        self._inputs = dict(zip(model.inputs, inputs, strict=True))
        sources = {*self._inputs, *(weight.array for weight in model.graph.weights)}
        self.runner = GraphRunner(model.graph, sources, self._load)

        # The bits of the open weights. A kernel opens once a stop has shown its input.
        vectors = (model.wanted.keys() & self.ours.uses.keys()) - self.ours.kernels
        self._open = sum(weight.bit for weight in vectors)
        self._first_calls: dict[GraphWeight, tuple[KernelCall, Sequence[Sibling]]] = {}
        self._inherited = 0.0  # the largest difference so far
        self._trials = 0
        # Layers repeat, so the choices that fitted weights of these shapes come first.
        self._habits: dict[object, _Choices] = {}
        # The stops and the placement of the failure that came furthest.
        self._failure: tuple[list[Stop], dict[GraphWeight, Candidate]] = ([], {})

        # Their kernels' inputs, by the number of features and the kernel's fan-in.
        self._their_inputs: dict[object, dict[KernelCall, LayerInput]] = defaultdict(
            dict
        )
        for call in self.theirs.calls:
            if call.data in recording.values and call.data.size:
                layer_input = LayerInput(call.input_matrix(recording.values[call.data]))
                if layer_input.feature_sizes.any():
                    self._their_inputs[layer_input.width, call.fan_in][call] = (
                        layer_input
                    )

    def run(self, progress: Progress) -> None:
        """Places every weight that the outputs depend on, or sets `has_failed`."""
        wanted = [call for call in self.ours.calls if call.weight in self.model.wanted]
        calls = [*wanted, None]
        progress.stage("pairing layers", len(calls))
        # A depth-first search, with a generator for each stop on the way.
        walk = [self._solutions(calls[0])]
        furthest, trials_until_then = 0, 0
        while walk and self._trials - trials_until_then < _TRIALS_GOING_BACK:
            if not next(walk[-1], False):
                walk.pop()
            elif len(walk) == len(calls):
                return
            else:
                if len(walk) > furthest:
                    furthest, trials_until_then = len(walk), self._trials
                    progress.advance()
                self.runner.release()
                walk.append(self._solutions(calls[len(walk)]))

        # Whoever explains the failure needs the weights as they were there.
        self.has_failed = True
        self.stops, placed = self._failure
        self._place({*self.ledger.placed, *placed}, placed)

    def _solutions(self, call: KernelCall | None) -> Iterator[bool]:
        """Yields once for each way to pass a stop, with that way in place."""
        arrays = [call.data] if call else list(self.model.graph.outputs.values())
        weights = self.model.graph.weights_in(upstream_of(arrays) & self._open)
        # Kernels come first, since vectors follow them.
        weights.sort(key=self.ours.first_step_number)
        weights.sort(key=lambda weight: weight not in self.ours.kernels)
        # A recurrent layer's first state says nothing of its kernel.
        if call and not weights and not self.runner.value(call.data).any():
            yield True
            return

        close = max(_ROUNDING, 3 * self._inherited)
        shapes = tuple(weight.array.shape for weight in weights)
        best = Measurement(math.inf, arrays)
        best_placed: dict[GraphWeight, Candidate] = {}
        has_passed = False
        for choices, options in self._combinations(
            weights, self._habits.get(shapes, ())
        ):
            measurement = self._measure(call, close)
            if measurement.difference <= close and measurement.factor == 1:
                has_passed = True
                self._habits[shapes] = choices
                yield from self._passing(Stop(call, weights, measurement), options)
                if not self._has_rivals(options):
                    break
            elif not best_placed or measurement.difference < best.difference / 1.5:
                best = measurement
                best_placed = {weight: self.ledger.placed[weight] for weight in weights}

        if not has_passed:
            self._place(weights, best_placed)
            yield from self._without_agreement(Stop(call, weights, best, is_jump=True))
        self._place(weights, {})

    def _without_agreement(self, stop: Stop) -> Iterator[bool]:
        """Passes a stop within the tolerance, or one with nothing to compare to.

        In the second case its weights stay open. Any other stop is noted as a failure.
        """
        if stop.measurement.difference <= self._tolerance:
            yield from self._passing(stop, {})
        elif stop.call is not None and self._finder.has_opaque_tensor(stop.call.weight):
            self._place(stop.weights, {})
            yield from self._passing(Stop(stop.call, [], Measurement(0.0, [])), {})
        elif len(self.stops) >= len(self._failure[0]):
            self._failure = ([*self.stops, stop], dict(self.ledger.placed))

    def _passing(self, stop: Stop, options: _Options) -> Iterator[bool]:
        """Settles a stop's weights, yields, and undoes that if the walk comes back."""
        before = self._open, self._inherited, self.doubtful
        for weight in stop.weights:
            self._open &= ~weight.bit
            for features in self._uncertain_parts(weight, options.get(weight, ())):
                if not self.has_effect(weight, features, stop.measurement):
                    self.doubtful = [*self.doubtful, (weight, features)]
        self._inherited = max(self._inherited, stop.measurement.difference)
        self.stops.append(stop)

        call = stop.call
        is_kernel = call is not None and call.weight in self.ours.kernels
        if call is not None and is_kernel and call.weight not in self._first_calls:
            self._first_calls[call.weight] = (call, stop.measurement.siblings)
            self._open |= call.weight.bit
            yield True
            del self._first_calls[call.weight]
        else:
            yield True
        self.stops.pop()
        self._open, self._inherited, self.doubtful = before

    # Trying candidates.

    def _combinations(
        self, weights: Sequence[GraphWeight], habit: _Choices
    ) -> Iterator[tuple[_Choices, _Options]]:
        """Puts combinations of candidates in place: `habit`, then the cheapest first.

        A weight's candidates depend on the choices before it. So the queue holds the
        choices for the first few weights, and the others take their first candidate.
        """
        queue: list[tuple[int, int, _Choices]] = [(0, 0, ())]
        if any(habit):
            queue.insert(0, (-1, 0, habit))
        arrivals = itertools.count(1)  # Of equal costs, the first in the queue wins.
        candidates_after: dict[_Choices, list[Candidate]] = {}
        seen: set[_Choices] = set()
        while queue and len(seen) < _TRIALS_AT_A_STOP:
            cost, _, start = heapq.heappop(queue)
            previous = {weight: self.ledger.lift(weight) for weight in weights}
            choices: _Choices = ()
            options = {}
            for number, weight in enumerate(weights):
                if choices not in candidates_after:
                    candidates_after[choices] = self._candidates(weight)
                candidates = options[weight] = candidates_after[choices]
                choice = start[number] if number < len(start) else 0
                if choice >= len(candidates):
                    break
                if number >= len(start):
                    for other, candidate in enumerate(candidates[1:], start=1):
                        entry = (
                            cost + candidate.cost,
                            next(arrivals),
                            (*choices, other),
                        )
                        heapq.heappush(queue, entry)
                self.ledger.put(weight, candidates[choice])
                choices = (*choices, choice)
            for weight in weights:
                if previous[weight].text != self.ledger.candidate_of(weight).text:
                    self.runner.forget(weight.array)
            self._trials += 1
            if choices not in seen and len(choices) == len(weights):
                yield choices, options
            seen.add(choices)

    def _candidates(self, weight: GraphWeight) -> list[Candidate]:
        """The ways to fill a weight, given those in place. The likeliest is first."""
        if weight in self._first_calls:
            candidates = kernel_candidates(*self._first_calls[weight], self.ledger)
            if candidates:
                return candidates
        candidates = self._following(weight)
        texts = {candidate.text for candidate in candidates}
        for candidate in self._finder.whole(weight):
            if candidate.text not in texts:
                candidate.cost += 2 * TIE if texts else 0
                candidates.append(candidate)
        first = next(iter(candidates), UNPLACED)
        if first.formula is not None and self.ours.uses[weight].role == "multiply":
            # A scale may also be 1 less or 1 more, as `x + x * scale` calls for.
            for formula in map(first.formula.shifted, (-1, 1)):
                shifted = dataclasses.replace(first, given_formula=formula, cost=OFFSET)
                candidates.append(shifted)
        if self.model.has_initial_value(weight):
            candidates.append(Candidate(None, 3 * TIE if candidates else 0))
        return candidates

    def _following(self, weight: GraphWeight) -> list[Candidate]:
        """A vector's candidates by the nearest kernel on whose features it acts."""
        links = []
        for kernel in self.model.graph.weights_in(self._open):
            sources = self.ledger.candidate_of(kernel).sources
            if sources is not None:
                kernel_links = self.ours.links(sources.call)
                links += [
                    (link, sources) for link in kernel_links if link.weight is weight
                ]
        for link, sources in sorted(links, key=lambda entry: entry[0].distance):
            candidates = self._finder.following(link, sources)
            if candidates:
                return candidates
        return []

    def _has_rivals(self, options: _Options) -> bool:
        """Whether a weight could as well have taken what is still free."""
        for weight, candidates in options.items():
            if weight in self._first_calls:
                _, siblings = self._first_calls[weight]
                if not all(self.ledger.is_used_up(call) for call, _ in siblings):
                    return True
                continue
            for candidate in candidates:
                is_likely = candidate.cost <= TIE and not candidate.follows_kernel
                if is_likely and candidate.takes and self.ledger.is_free(candidate):
                    return True
        return False

    def _place(
        self, weights: Collection[GraphWeight], placed: Mapping[GraphWeight, Candidate]
    ) -> None:
        """Gives each weight its candidate in `placed`, or none if it has none there."""
        for weight in weights:
            if self.ledger.lift(weight) is not placed.get(weight, UNPLACED):
                self.runner.forget(weight.array)
            if weight in placed:
                self.ledger.put(weight, placed[weight])

    def _load(self, array: GraphArray) -> np.ndarray:
        """The value of an input or a weight, in the dtype that the model expects."""
        if array.weight is None:
            return self.model.cast(array, self._inputs[array])
        return self.model.cast(array, self._values_of(array.weight))

    def _values_of(self, weight: GraphWeight) -> np.ndarray:
        """What a weight's candidate makes of it, or else its initial values."""
        formula = self.ledger.candidate_of(weight).formula
        if formula is None:
            return self.model.initial_value(weight)
        return formula.evaluate(self._tensors)

    # Comparing.

    def _measure(self, call: KernelCall | None, close: float) -> Measurement:
        """Compares a call's input, or our outputs, with what the reference had.

        A difference of at most `close` counts as agreement.
        """
        if call is None:
            return self.model.compare_outputs(self.runner, self.recording)

        ours = LayerInput(call.input_matrix(self.runner.value(call.data)))
        measurement = self._measure_input(call, ours, close, up_to_scale=False)
        if measurement.difference <= close:
            return measurement
        # A new head reads what the reference returns, which no kernel of its reads.
        outputs = self.recording.outputs.values()
        to_outputs = closest_array(self.runner, call.data, self.recording, outputs)
        if to_outputs.difference < measurement.difference:
            measurement = to_outputs
        # A factor may stand before a kernel on one side, and behind it on the other.
        scaled = self._measure_input(call, ours, close, up_to_scale=True)
        only_scale_differs = scaled.difference <= close < measurement.difference
        return scaled if only_scale_differs else measurement

    def _measure_input(
        self, call: KernelCall, ours: LayerInput, close: float, up_to_scale: bool
    ) -> Measurement:
        """Compares a kernel's input with that of each call of theirs that is left."""
        is_first_call = call.weight not in self._first_calls
        their_inputs = self._their_inputs[ours.width, call.fan_in]
        bounds = {}
        for theirs, their_input in their_inputs.items():
            if not (is_first_call and self.ledger.is_used_up(theirs)):
                bounds[theirs] = ours.least_difference(their_input, up_to_scale)

        # The full comparison is slow, so it ends once the lower bounds are too large.
        best = close if up_to_scale else math.inf
        compared = {}
        for theirs in sorted(bounds, key=bounds.__getitem__):
            if bounds[theirs] > max(2 * best, close):
                break
            their_input = their_inputs[theirs]
            factor = ours.factor_over(their_input) if up_to_scale else 1.0
            may_reorder = call.is_dense and theirs.is_dense
            difference, order = ours.divided(factor).compare(their_input, may_reorder)
            best = min(best, difference)
            compared[theirs] = (difference, order, factor)
        if not compared:
            return Measurement(math.inf, [call.data])

        closest = min(compared, key=lambda theirs: compared[theirs][0])
        best, _, factor = compared[closest]
        siblings: dict[object, Sibling] = {}
        for theirs in sorted(compared, key=lambda theirs: theirs.step.number):
            difference, order, _ = compared[theirs]
            is_equal = difference <= max(2 * best, min(close, 10 * best), _ROUNDING)
            if is_equal and is_first_call and theirs.layout is not None:
                # A recurrent layer calls one kernel at each of its steps.
                kernel = (theirs.weight, theirs.entries_of(np.arange(1))[0])
                siblings.setdefault(kernel, Sibling(theirs, order))
        return Measurement(
            best, [call.data], closest.data, [*siblings.values()], factor
        )

    # Whether the example could have shown a wrong placement.

    def _uncertain_parts(
        self, weight: GraphWeight, options: Sequence[Candidate]
    ) -> Sequence[np.ndarray | None]:
        """What of a weight must be seen to matter, before its placement is believed.

        That is nothing, if the placement follows from others. For a fused kernel it is
        the features of each part. None stands for the whole weight.
        """
        candidate = self.ledger.placed[weight]
        if candidate.sources is None:
            is_constant = candidate.formula is None and not self.model.is_learned(
                weight
            )
            return [] if is_constant or candidate.follows_kernel else [None]
        if len(options) == 1 and len(candidate.sources.siblings) == 1:
            return []
        call = candidate.sources.call
        parts = parts_of(np.arange(call.width), call.cuts)
        return parts if 0 < len(parts) <= _MOST_PARTS_TESTED else [None]

    def has_effect(
        self, weight: GraphWeight, features: np.ndarray | None, measurement: Measurement
    ) -> bool:
        """Whether other values in a weight, or these features, change a measurement."""
        before = list(map(self.runner.value, measurement.arrays))
        values = np.array(self._values_of(weight), order="C")
        entries: Any = slice(None)
        if features is not None:
            call, _ = self._first_calls[weight]
            entries = call.entries_of(features)
        flat = values.reshape(-1)
        flat[entries] = np.roll(flat[entries], 1)
        if flat.dtype.kind not in "iub":
            flat[entries] *= 1.5
        self.runner.override(weight.array, self.model.cast(weight.array, values))
        after = list(map(self.runner.value, measurement.arrays))
        self.runner.forget(weight.array)
        visible = 3 * max(measurement.difference, _ROUNDING)
        return any(change > visible for change in map(_change, after, before))


def _change(after: np.ndarray, before: np.ndarray) -> float:
    """The relative difference, over the entries that were finite before."""
    is_finite = np.isfinite(before)
    return relative_difference(1.0 * after[is_finite], 1.0 * before[is_finite])
