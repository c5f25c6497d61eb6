"""Placing our weights, by walking our forward pass beside the reference's recording.

The walk stops at each kernel's input, and at the outputs. At such a *stop*, the weights
that came since the last one are still open. Their candidates are tried, the cheapest
combination first, until our value there equals one that the reference had. That settles
them, and tells which of the reference's kernels the next one of ours may be.

Two branches with one input can agree for a while with their weights swapped. So a stop
that finds nothing sends the walk back to the last stop that had left a rival untaken.
"""

import dataclasses
import heapq
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jinit._display.progress import Progress
from jinit._port.candidates import (
    TIE,
    Candidate,
    Ledger,
    Sibling,
    TensorFinder,
    kernel_candidates,
    parts_of,
    with_offsets,
)
from jinit._port.comparing import LayerInput, relative_difference
from jinit._port.graph import GraphArray, Weight
from jinit._port.jax_graph import GraphRunner
from jinit._port.layers import KernelCall, WeightUsage
from jinit._port.our_model import OurModel
from jinit._port.recording import Recording

ROUNDING = 1e-5  # float32's own errors stay below this
_TRIALS_AT_A_STOP, _TRIALS_GOING_BACK = 500, 2000
_MOST_PARTS_TESTED = 6


class Measurement(NamedTuple):
    """How our value at a stop compares with the reference's."""

    difference: float
    arrays: Sequence[GraphArray]  # those of ours that were compared
    theirs: GraphArray | None = None
    siblings: Sequence[Sibling] = ()  # the calls with that input
    factor: float = 1.0  # ours was divided by this first


@dataclasses.dataclass
class Stop:
    """A stop of the walk, with what was found there."""

    call: KernelCall | None  # None at the outputs
    weights: Sequence[Weight]  # those that were open
    measurement: Measurement
    is_jump: bool  # it differs by more than the stops before it explain


class MismatchError(Exception):
    """No placement makes the two forward passes agree at a stop."""

    def __init__(self, stops: Sequence[Stop]) -> None:
        self.stops = stops  # the last is that one


class Search:
    """Finds a `Candidate` for each of our weights.

    Attributes:
        placed: The candidates in place now.
        stops: Those passed so far.
        doubtful: Weights, or features of one, that no stop's value depended on.
    """

    def __init__(
        self,
        model: OurModel,
        inputs: Sequence[Any],
        recording: Recording,
        tensors: Mapping[str, np.ndarray],
        tolerance: float,
        in_order: bool,
    ) -> None:
        self.model, self.recording = model, recording
        self.ours, self.theirs = model.usage, WeightUsage(recording)
        self.ledger = Ledger()
        self.placed: dict[Weight, Candidate] = {}
        self.stops: list[Stop] = []
        self.doubtful: list[tuple[Weight, np.ndarray | None]] = []
        self.tensors, self._tolerance, self._in_order = tensors, tolerance, in_order
        self._finder = TensorFinder(self.ours, self.theirs, self.ledger)
        self._given = model.given_values(inputs)
        self._disturbed: dict[GraphArray, np.ndarray] = {}
        sources = {*self._given, *(weight.array for weight in model.graph.weights)}
        self.runner = GraphRunner(model.graph, sources, self._load)

        # A kernel waits for its candidates until a stop has shown its input.
        self._kernel_calls: dict[Weight, tuple[KernelCall, Sequence[Sibling]]] = {}
        self._open = 0
        for weight in model.wanted:
            if weight in self.ours.uses and weight not in self.ours.kernels:
                self._open |= weight.bit
        self._inherited = 0.0  # the largest difference so far
        self._trials = 0
        # Layers repeat, so the choices that fitted weights of these shapes come first.
        self._habits: dict[object, tuple[int, ...]] = {}
        self._failure: tuple[list[Stop], dict[Weight, Candidate]] = ([], {})

        self._their_inputs: dict[KernelCall, LayerInput] = {}
        self._their_calls: dict[tuple[int, int], list[KernelCall]] = defaultdict(list)
        for call in self.theirs.calls:
            if call.data in recording.values and call.data.size:
                layer_input = LayerInput(call.input_matrix(recording.values[call.data]))
                if not layer_input.is_zero:
                    self._their_inputs[call] = layer_input
                    self._their_calls[layer_input.width, call.fan_in].append(call)

    def run(self, progress: Progress) -> None:
        """Places every weight that the outputs depend on, or raises `MismatchError`."""
        calls: list[KernelCall | None] = [
            call for call in self.ours.calls if call.weight in self.model.wanted
        ]
        calls.append(None)
        progress.stage("pairing layers", len(calls))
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
        stops, placed = self._failure
        for weight in {*self.placed, *placed}:
            self._place(weight, placed.get(weight))
        raise MismatchError(stops)

    def _solutions(self, call: KernelCall | None) -> Iterator[bool]:
        """Yields once for each way to pass a stop, with that way in place."""
        arrays = [call.data] if call else self.model.graph.outputs.values()
        upstream = 0
        for array in arrays:
            upstream |= array.upstream
        weights = self.model.graph.weights_in(upstream & self._open)
        # Kernels come first, since vectors follow them.
        weights.sort(key=lambda weight: self.ours.uses[weight].step.number)
        weights.sort(key=lambda weight: weight not in self.ours.kernels)
        # A recurrent layer's first state says nothing of its kernel.
        if call and not weights and not self.runner.value(call.data).any():
            yield True
            return

        close = max(ROUNDING, 3 * self._inherited)
        tried: list[tuple[Measurement, dict[Weight, Candidate]]] = []
        has_passed = False
        for choices, options in self._combinations(weights):
            measurement = self._measure(call, close)
            if measurement.difference <= close and measurement.factor == 1:
                has_passed = True
                self._habits[_shapes_of(weights)] = choices
                yield from self._passing(
                    Stop(call, weights, measurement, False), options
                )
                if not self._has_rivals(options):
                    break
            elif not tried or measurement.difference < tried[-1][0].difference / 1.5:
                tried.append((measurement, {w: self.placed[w] for w in weights}))

        if not has_passed:
            measurement = Measurement(math.inf, list(arrays))
            placed: dict[Weight, Candidate] = {}
            if tried:
                measurement, placed = tried[-1]
            for weight in weights:
                self._place(weight, placed.get(weight))
            yield from self._without_agreement(Stop(call, weights, measurement, True))
        for weight in weights:
            self._place(weight, None)

    def _without_agreement(self, stop: Stop) -> Iterator[bool]:
        """Passes a stop within the tolerance, or one with nothing to compare to."""
        if stop.measurement.difference <= self._tolerance:
            yield from self._passing(stop, {})
            return
        if stop.call is not None and self._finder.has_opaque_tensor(stop.call.weight):
            for weight in stop.weights:
                self._place(weight, None)
            unchecked = Stop(stop.call, [], Measurement(0.0, []), False)
            yield from self._passing(unchecked, {})
        elif len(self.stops) >= len(self._failure[0]):
            self._failure = ([*self.stops, stop], dict(self.placed))

    def _passing(
        self, stop: Stop, options: Mapping[Weight, Sequence[Candidate]]
    ) -> Iterator[bool]:
        """Settles a stop's weights, yields, and undoes that if the walk comes back."""
        before = self._open, self._inherited, len(self.doubtful)
        for weight in stop.weights:
            self._open &= ~weight.bit
            if not self._is_certain(weight, options.get(weight, ())):
                for features in self._parts_to_test(weight):
                    if not self.has_effect(weight, features, stop.measurement):
                        self.doubtful.append((weight, features))
        self._inherited = max(self._inherited, stop.measurement.difference)
        call = stop.call
        opens_kernel = (
            call is not None
            and call.weight in self.ours.kernels
            and call.weight not in self._kernel_calls
        )
        if call is not None and opens_kernel:
            self._kernel_calls[call.weight] = (call, stop.measurement.siblings)
            self._open |= call.weight.bit
        self.stops.append(stop)
        yield True
        self.stops.pop()
        if call is not None and opens_kernel:
            del self._kernel_calls[call.weight]
        self._open, self._inherited, doubtful_count = before
        del self.doubtful[doubtful_count:]

    # Trying candidates.

    def _combinations(
        self, weights: Sequence[Weight]
    ) -> Iterator[tuple[tuple[int, ...], dict[Weight, list[Candidate]]]]:
        """Puts combinations of candidates in place, the cheapest first.

        A weight's candidates depend on the choices before it. So a combination is a
        list of choices for the first few weights, and the others take their first.
        """
        habit = self._habits.get(_shapes_of(weights), ())
        queue: list[tuple[int, int, tuple[int, ...]]] = [(0, 0, ())]
        if any(habit):
            queue.insert(0, (-1, 0, habit))
        known: dict[tuple[int, ...], list[Candidate]] = {}
        seen: set[tuple[int, ...]] = set()
        queued = 0
        while queue and len(seen) < _TRIALS_AT_A_STOP:
            cost, _, start = heapq.heappop(queue)
            previous = {weight: self._lift(weight) for weight in weights}
            choices: tuple[int, ...] = ()
            options = {}
            for number, weight in enumerate(weights):
                if choices not in known:
                    known[choices] = self._candidates(weight)
                candidates = options[weight] = known[choices]
                choice = start[number] if number < len(start) else 0
                if choice >= len(candidates):
                    break
                if number >= len(start):
                    for other, candidate in list(enumerate(candidates))[1:]:
                        queued += 1
                        entry = (cost + candidate.cost, queued, (*choices, other))
                        heapq.heappush(queue, entry)
                self._put(weight, candidates[choice])
                choices = (*choices, choice)
            for weight in weights:
                if _text_of(previous[weight]) != _text_of(self.placed.get(weight)):
                    self.runner.forget(weight.array)
            is_new = choices not in seen
            seen.add(choices)
            self._trials += 1
            if is_new and len(choices) == len(weights):
                yield choices, options

    def _candidates(self, weight: Weight) -> list[Candidate]:
        candidates = []
        if weight in self._kernel_calls:
            candidates = kernel_candidates(*self._kernel_calls[weight], self.ledger)
        if candidates:
            return candidates
        candidates = self._following(weight)
        texts = set(map(_text_of, candidates))
        for candidate in self._finder.whole(weight, self.placed):
            if _text_of(candidate) not in texts:
                candidate.cost += 2 * TIE if texts else 0
                candidates.append(candidate)
        if self.ours.uses[weight].role == "multiply":
            candidates = with_offsets(candidates)
        if weight.array in self._given:
            candidates.append(Candidate(None, 3 * TIE if candidates else 0))
        return candidates

    def has_candidates(self, weight: Weight) -> bool:
        """Whether anything in the reference fits a weight, by its size alone."""
        sizes = {theirs.array.size for theirs in self.recording.weights}
        return weight.array.size in sizes

    def _following(self, weight: Weight) -> list[Candidate]:
        """A vector's candidates by the nearest kernel on whose features it acts."""
        links = []
        for kernel in self.model.graph.weights_in(self._open):
            candidate = self.placed.get(kernel)
            if candidate is not None and candidate.sources is not None:
                call, _ = self._kernel_calls[kernel]
                for link in self.ours.links(call):
                    if link.weight is weight:
                        links.append((link, call, candidate.sources))
        for link, call, sources in sorted(links, key=lambda entry: entry[0].distance):
            candidates = self._finder.following(link, call, sources)
            if candidates:
                return candidates
        return []

    def _has_rivals(self, options: Mapping[Weight, Sequence[Candidate]]) -> bool:
        """Whether a weight could as well have taken what is still free."""
        for weight, candidates in options.items():
            if weight in self._kernel_calls:
                _, siblings = self._kernel_calls[weight]
                if not all(self.ledger.is_used_up(call) for call, _ in siblings):
                    return True
                continue
            for candidate in candidates:
                is_likely = candidate.cost <= TIE and not candidate.follows_kernel
                if is_likely and candidate.takes and self.ledger.is_free(candidate):
                    return True
        return False

    def _lift(self, weight: Weight) -> Candidate | None:
        candidate = self.placed.pop(weight, None)
        if candidate is not None:
            self.ledger.add(candidate, -1)
        return candidate

    def _put(self, weight: Weight, candidate: Candidate) -> None:
        self.placed[weight] = candidate
        self.ledger.add(candidate, 1)

    def _place(self, weight: Weight, candidate: Candidate | None) -> None:
        if self._lift(weight) is not candidate:
            self.runner.forget(weight.array)
        if candidate is not None:
            self._put(weight, candidate)

    def _load(self, array: GraphArray) -> Any:
        if array in self._disturbed:
            return self.model.cast(array, self._disturbed[array])
        return self.model.cast(array, self._values_of(array))

    def _values_of(self, array: GraphArray) -> Any:
        candidate = self.placed.get(array.weight) if array.weight else None
        if candidate is not None and candidate.formula is not None:
            return candidate.formula.evaluate(self.tensors)
        if array in self._given:
            return self._given[array]()
        return np.zeros(array.shape, np.float32)

    # Comparing.

    def _measure(self, call: KernelCall | None, close: float) -> Measurement:
        if call is None:
            model, recording = self.model, self.recording
            return Measurement(
                *model.compare_outputs(self.runner, recording, self._in_order)
            )

        ours = LayerInput(call.input_matrix(self.runner.value(call.data)))
        measurement = self._measure_input(call, ours, close, up_to_scale=False)
        if measurement.difference <= close:
            return measurement
        # A new head reads what the reference returns, which no kernel of its reads.
        outputs = {a: self.recording.values[a] for a in self.recording.outputs.values()}
        difference, output = self.model.closest(self.runner, call.data, outputs)
        if difference < measurement.difference:
            measurement = Measurement(difference, [call.data], output)
        # A factor may stand before a kernel on one side, and behind it on the other.
        scaled = self._measure_input(call, ours, close, up_to_scale=True)
        return (
            scaled
            if scaled.difference <= close < measurement.difference
            else measurement
        )

    def _measure_input(
        self, call: KernelCall, ours: LayerInput, close: float, up_to_scale: bool
    ) -> Measurement:
        """Compares a kernel's input with that of each call of theirs that is left."""
        is_first_call = call.weight not in self._kernel_calls
        bounds = []
        for theirs in self._their_calls[ours.width, call.fan_in]:
            if not (is_first_call and self.ledger.is_used_up(theirs)):
                bound = ours.least_difference(self._their_inputs[theirs], up_to_scale)
                bounds.append((bound, theirs))
        bounds.sort(key=lambda pair: pair[0])

        best, agreements = close if up_to_scale else math.inf, []
        for bound, theirs in bounds:
            if bound > max(2 * best, close):
                break
            their_input = self._their_inputs[theirs]
            factor = ours.factor_over(their_input) if up_to_scale else 1.0
            may_reorder = call.is_dense and theirs.is_dense
            agreement = ours.divided(factor).compare(their_input, may_reorder)
            best = min(best, agreement.difference)
            agreements.append((theirs, agreement, factor))
        if not agreements:
            return Measurement(math.inf, [call.data])

        closest, (best, _), factor = min(agreements, key=lambda entry: entry[1][0])
        siblings: dict[object, Sibling] = {}
        agreements.sort(key=lambda entry: entry[0].step.number)
        for theirs, (difference, order), _ in agreements:
            is_equal = difference <= max(2 * best, min(close, 10 * best), ROUNDING)
            if is_equal and is_first_call and theirs.layout is not None:
                # A recurrent layer calls one kernel at each of its steps.
                kernel = (theirs.weight, theirs.entries_of(np.arange(1))[0])
                siblings.setdefault(kernel, Sibling(theirs, order))
        return Measurement(
            best, [call.data], closest.data, [*siblings.values()], factor
        )

    # Whether the example could have shown a wrong placement.

    def _is_certain(self, weight: Weight, options: Sequence[Candidate]) -> bool:
        """Whether a placement follows from others, whatever the weight's effect."""
        candidate = self.placed[weight]
        if candidate.sources is not None:
            return len(options) == 1 and len(candidate.sources.calls) == 1
        if candidate.formula is None:
            return not self.model.is_learned(weight)
        return candidate.follows_kernel

    def _parts_to_test(self, weight: Weight) -> Sequence[np.ndarray | None]:
        """The features of each of a fused kernel's parts, or None for the whole."""
        if self.placed[weight].sources is not None:
            call, _ = self._kernel_calls[weight]
            parts = parts_of(np.arange(call.width), call.cuts)
            if 0 < len(parts) <= _MOST_PARTS_TESTED:
                return parts
        return [None]

    def has_effect(
        self, weight: Weight, features: np.ndarray | None, measurement: Measurement
    ) -> bool:
        """Whether other values in a weight would have shown in a measurement."""
        before = [self.runner.value(array) for array in measurement.arrays]
        values = np.array(self._values_of(weight.array), order="C")
        entries: Any = slice(None)
        if features is not None:
            entries = self._kernel_calls[weight][0].entries_of(features)
        flat = values.reshape(-1)
        flat[entries] = np.roll(flat[entries], 1)
        if flat.dtype.kind not in "iub":
            flat[entries] *= 1.5
        self._disturbed[weight.array] = values
        self.runner.forget(weight.array)
        after = [self.runner.value(array) for array in measurement.arrays]
        del self._disturbed[weight.array]
        self.runner.forget(weight.array)
        visible = 3 * max(measurement.difference, ROUNDING)
        return any(change > visible for change in map(_change, after, before))


def _change(after: np.ndarray, before: np.ndarray) -> float:
    is_finite = np.isfinite(before)
    return relative_difference(1.0 * after[is_finite], 1.0 * before[is_finite])


def _shapes_of(weights: Sequence[Weight]) -> tuple[object, ...]:
    return tuple(weight.array.shape for weight in weights)


def _text_of(candidate: Candidate | None) -> str | None:
    if candidate is None or candidate.formula is None:
        return None
    return candidate.formula.text
