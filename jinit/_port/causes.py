"""Saying where two forward passes part, and why.

The search tells between which two layers it happens. Here that stretch is read on both
sides for the usual mistakes. Activations and attention are known by their values, so it
doesn't matter how they are written.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import scipy

from jinit._core.errors import bullets
from jinit._port.graph import ENTRYWISE, GraphArray, GraphStep, Weight, steps_before
from jinit._port.layers import ROOTS, KernelCall, WeightUsage
from jinit._port.recording import AttentionSummary, attention_summary, sample_of
from jinit._port.search import Search, Stop


def _sigmoid(values: np.ndarray) -> np.ndarray:
    return np.asarray(scipy.special.expit(values))


def _tanh_gelu(values: np.ndarray) -> np.ndarray:
    inner = math.sqrt(2 / math.pi) * (values + 0.044715 * values**3)
    return np.asarray(values * (1 + np.tanh(inner)) / 2)


_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "relu": lambda z: np.maximum(z, 0),
    "relu6": lambda z: np.clip(z, 0, 6),
    "squared relu": lambda z: np.maximum(z, 0) ** 2,
    "leaky_relu with slope 0.01": lambda z: np.maximum(z, 0.01 * z),
    "leaky_relu with slope 0.1": lambda z: np.maximum(z, 0.1 * z),
    "leaky_relu with slope 0.2": lambda z: np.maximum(z, 0.2 * z),
    "elu": lambda z: np.where(z > 0, z, np.expm1(np.minimum(z, 0))),
    "the exact GELU (gelu with approximate=False)": lambda z: z * scipy.special.ndtr(z),
    "the tanh GELU (gelu with approximate=True)": _tanh_gelu,
    "the quick GELU (x * sigmoid(1.702 * x))": lambda z: z * _sigmoid(1.702 * z),
    "silu": lambda z: z * _sigmoid(z),
    "mish": lambda z: z * np.tanh(np.logaddexp(z, 0)),
    "hard_swish": lambda z: z * np.clip(z + 3, 0, 6) / 6,
    "softplus": lambda z: np.logaddexp(z, 0),
    "sigmoid": _sigmoid,
    "tanh": np.tanh,
}


def epsilons_in(steps: Sequence[GraphStep]) -> list[float]:
    """The small numbers that these steps add before a root, in rising order."""
    epsilons = []
    for step in steps:
        is_small = step.kind == "add" and 0 < (step.scalar or 0) < 1
        if is_small and any(reader.name in ROOTS for reader in step.outputs[0].readers):
            epsilons.append(float(f"{step.scalar:.3g}"))
    return sorted(epsilons)


class _ActivationSpan(NamedTuple):
    name: str
    steps: frozenset[GraphStep]


class _Segment:
    """One side's steps between the last agreement and a stop."""

    def __init__(
        self,
        usage: WeightUsage,
        weights: Sequence[Weight],
        end: GraphArray | None,
        sample: Callable[[GraphArray], np.ndarray | None],
    ) -> None:
        self.usage, self._sample = usage, sample
        self.calls = [call for call in usage.calls if call.weight in weights]
        kernels = [usage.uses[w].step.number for w in weights if w in usage.kernels]
        start = min(kernels, default=0)

        def is_earlier(array: GraphArray) -> bool:
            return array.is_data and bool(array.step and array.step.number < start)

        self.steps = steps_before([end] if end else [], is_earlier)

    def weights(self) -> list[Weight]:
        """Those that are first used here, in running order."""
        steps, uses = set(self.steps), self.usage.uses
        weights = [weight for weight, use in uses.items() if use.step in steps]
        return sorted(weights, key=lambda weight: uses[weight].step.number)

    def epsilons(self) -> list[tuple[float, str]]:
        """Each small number that is added before a root, with its norm's scale."""
        epsilons = []
        scales = [w for w in self.weights() if self.usage.uses[w].role == "multiply"]
        for step in self.steps:
            for epsilon in epsilons_in([step]):
                later = [
                    w for w in scales if self.usage.uses[w].step.number > step.number
                ]
                norm = later[0].name if later else "a norm"
                epsilons.append((epsilon, norm))
        return epsilons

    def activations(self) -> list[_ActivationSpan]:
        """The known functions that lie between two arrays, without their own parts."""
        spans: list[_ActivationSpan] = []
        for step in self.steps[::-1]:
            is_inside = any(step in span.steps for span in spans)
            if step.kind in ENTRYWISE and step.outputs[0].is_data and not is_inside:
                span = self._activation_ending_in(step.outputs[0])
                if span is not None:
                    spans.append(span)
        return spans[::-1]

    def _activation_ending_in(self, result: GraphArray) -> _ActivationSpan | None:
        def is_start(array: GraphArray) -> bool:
            is_entrywise = array.step is not None and array.step.kind in ENTRYWISE
            return not is_entrywise or array.shape != result.shape

        values = self._sample(result)
        steps = [
            step for step in steps_before([result], is_start) if step in self.steps
        ]
        # From the earliest, since an activation of its own result may change nothing.
        for source in dict.fromkeys(array for step in steps for array in step.inputs):
            before = self._sample(source) if source.shape == result.shape else None
            if before is None or values is None or np.array_equal(before, values):
                continue
            errors = {}
            with np.errstate(all="ignore"):
                for name, function in _ACTIVATIONS.items():
                    errors[name] = np.abs(function(np.float64(before)) - values).max()
                size, change = np.abs(values).max(), np.abs(before - values).max()
            name = min(errors, key=errors.__getitem__)
            if errors[name] < min(2e-6 * size, change / 10):
                inside = steps_before([result], lambda a: a is source or is_start(a))  # noqa: B023
                return _ActivationSpan(name, frozenset(inside))
        return None

    def has_product_of_data(self) -> bool:
        """Whether two signals are multiplied as matrices, as queries and keys are."""
        products = [step for step in self.steps if step.kind == "contract"]
        return any(all(array.is_data for array in step.inputs) for step in products)

    def factor(self) -> float:
        """The product of the constants that multiply the data, outside activations."""
        inside = {step for span in self.activations() for step in span.steps}
        factor = 1.0
        for step in self.steps:
            source = step.inputs[0].step
            while source is not None and source.kind == "move":
                source = source.inputs[0].step
            is_mean = source is not None and source.name == "sum"
            if step.scalar and step not in inside and not is_mean:
                if step.kind == "multiply":
                    factor *= step.scalar
                elif step.kind == "divide":
                    factor /= step.scalar
        return factor


class Explanation:
    """Reads the two segments that end at a stop."""

    def __init__(self, search: Search, stop: Stop) -> None:
        self._search, self._stop = search, stop
        self._their_call = self._partner()
        their_end = stop.measurement.theirs
        if self._their_call is not None:
            their_end = self._their_call.data
        elif their_end is None:
            their_end = next(iter(search.recording.outputs.values()))
        their_weights = []
        for weight in stop.weights:
            takes = search.placed[weight].takes if weight in search.placed else ()
            their_weights += [owner for owner, _ in takes if isinstance(owner, Weight)]
        self._our_end, self._their_end = stop.measurement.arrays[0], their_end
        self._ours = _Segment(
            search.ours, stop.weights, self._our_end, self._our_sample
        )
        self._theirs = _Segment(
            search.theirs, their_weights, their_end, search.recording.samples.get
        )

    def _our_sample(self, array: GraphArray) -> np.ndarray | None:
        if not array.is_data:
            return None
        values = self._search.runner.value(array)
        return sample_of(values) if values.dtype.kind == "f" else None

    def _partner(self) -> KernelCall | None:
        """Their layer at the stop: one whose input is near, or else the next to run."""
        call, measurement = self._stop.call, self._stop.measurement
        if call is None:
            return None
        calls = self._search.theirs.calls
        near = [theirs for theirs in calls if theirs.data is measurement.theirs]
        is_repeated = call.weight in self._search.placed
        if not near or (measurement.difference > 0.02 and not is_repeated):
            ledger = self._search.ledger
            near = [theirs for theirs in calls if not ledger.is_touched(theirs.weight)]
        alike = [theirs for theirs in near if theirs.fan_in == call.fan_in]
        return next(iter(alike or near), None)

    def _misfit(self) -> str | None:
        """The message for a kernel that is wider or narrower than their next one."""
        search = self._search
        untouched = [
            call
            for call in search.theirs.calls
            if not search.ledger.is_touched(call.weight)
        ]
        for call in self._ours.calls:
            candidate = search.placed.get(call.weight)
            is_placed = candidate is not None and candidate.formula is not None
            if is_placed or not untouched or search.has_candidates(call.weight):
                continue
            ours, theirs = call.weight, untouched[0].weight
            if call.fan_in == untouched[0].fan_in:
                return (
                    "The forward passes first differ in a layer's size: the reference "
                    f"has nothing for our {ours.name} {ours.array.shape}. Its next "
                    f"layer is {theirs.name} {theirs.array.shape}. If ours is new, "
                    "claim it with rules=."
                )
        return None

    def message(self) -> str:
        misfit = self._misfit()
        if misfit is not None:
            return misfit
        difference, factor = (
            self._stop.measurement.difference,
            self._stop.measurement.factor,
        )
        size = f"by {difference:.1e}" if factor == 1 else f"by a factor of {factor:.4g}"
        if math.isinf(difference):
            shapes = f"{self._our_end.shape} against {self._their_end.shape}"
            size = f"in shape ({shapes}), or by NaNs"
        place = "in the outputs"
        if self._stop.call is not None:
            theirs = self._their_call.weight.name if self._their_call else "its output"
            place = (
                f"at the input of our {self._stop.call.weight.name}, which in the "
                f"reference is {theirs}"
            )
        lines = [f"The forward passes first differ {place}, {size}."]
        causes = list(self.causes())
        if causes:
            lines.append("The cause:" + bullets(causes))
        if not self._stop.weights and not self._our_end.upstream:
            lines.append(
                "No weight comes before that, so compare the two inputs and what is "
                "first done to them."
            )
        else:
            ours = ", ".join(weight.name for weight in self._stop.weights)
            theirs = ", ".join(weight.name for weight in self._theirs.weights())
            since = [f"ours: {ours or 'none'}", f"the reference's: {theirs or 'none'}"]
            lines.append("The weights since they last agreed:" + bullets(since))
        return "\n".join(lines)

    def causes(self) -> Iterator[str]:
        yield from self._mode()
        yield from self._windows()
        yield from self._epsilon()
        yield from self.activation()
        yield from self._attention_or_scale()
        yield from self._leftovers()

    def _mode(self) -> Iterator[str]:
        model = self._search.model
        unread = [
            weight
            for weight in model.wanted
            if weight not in model.usage.uses and model.is_running_average(weight)
        ]
        if model.graph.draws_random_numbers or unread:
            yield (
                "our model seems to be in training mode, with dropout or a batch's own "
                "statistics. Pass a forward= that runs it for evaluation"
            )
        if model.graph.has_low_precision:
            yield "our model computes in 16 bits. Port in float32, or raise tolerance="

    def _windows(self) -> Iterator[str]:
        for call in self._ours.calls:
            candidate = self._search.placed.get(call.weight)
            if candidate is None or candidate.sources is None:
                continue
            theirs = candidate.sources.calls[candidate.sources.which[0]]
            yield from self._window(call, theirs)
        # A padding that differs may even change what counts as the layer's input.
        last, their_last = self._stop.call, self._their_call
        if last and their_last and last.is_dense != their_last.is_dense:
            yield from self._window(last, their_last)
        if any("pool" in step.name for step in self._theirs.steps):
            yield "perhaps the pooling: compare its kind, window, stride and padding"

    @staticmethod
    def _window(call: KernelCall, theirs: KernelCall) -> Iterator[str]:
        if call.convolution is None or theirs.convolution is None:
            return
        # Padding that is done beforehand shows in the size of the input instead.
        is_padded_before = call.data.size != theirs.data.size
        for field in ("strides", "dilation", "padding"):
            our_value = getattr(call.convolution, field)
            their_value = getattr(theirs.convolution, field)
            if our_value != their_value and not (
                field == "padding" and is_padded_before
            ):
                yield (
                    f"{field}: our {call.weight.name} has {our_value}, and the "
                    f"reference's {theirs.weight.name} has {their_value}"
                )

    def epsilon_gap(self) -> float:
        """The most by which the epsilons differ, if both sides have as many norms."""
        ours, theirs = epsilons_in(self._ours.steps), epsilons_in(self._theirs.steps)
        if len(ours) != len(theirs):
            return 0.0
        return float(np.abs(np.subtract(ours, theirs)).max(initial=0))

    def _epsilon(self) -> Iterator[str]:
        ours, theirs = self._ours.epsilons(), self._theirs.epsilons()
        if len(ours) != len(theirs):
            if not ours or not theirs:
                owner = "the reference" if theirs else "our model"
                yield f"only {owner} has a norm with an epsilon inside its root there"
            return
        if sorted(value for value, _ in ours) == sorted(value for value, _ in theirs):
            return
        for (value, norm), (their_value, their_norm) in zip(ours, theirs, strict=True):
            if value != their_value:
                yield (
                    f"a norm's epsilon: ours is {value:g} ({norm}), and the "
                    f"reference's is {their_value:g} ({their_norm})"
                )

    def activation(self) -> Iterator[str]:
        ours = Counter(span.name for span in self._ours.activations())
        theirs = Counter(span.name for span in self._theirs.activations())
        if ours != theirs:
            our_names = " and ".join(ours - theirs) or "none that is usual"
            their_names = " and ".join(theirs - ours) or "none that is usual"
            yield (
                f"the activation: ours is {our_names}, and the reference's "
                f"{their_names}"
            )

    def _our_attention(self) -> AttentionSummary | None:
        for step in self._ours.steps:
            if step.kind == "divide" and step.outputs[0].is_data:
                summary = attention_summary(self._search.runner.value(step.outputs[0]))
                if summary is not None:
                    return summary
        return None

    def _attention_or_scale(self) -> Iterator[str]:
        attention = self._search.recording.attention
        summaries = (attention.get(step.outputs[0]) for step in self._theirs.steps)
        ours, theirs = self._our_attention(), next(filter(None, summaries), None)
        if ours is None and theirs is None:
            factors = self._ours.factor(), self._theirs.factor()
            if not math.isclose(*factors, rel_tol=1e-4):
                yield (
                    f"a scale: we multiply by {factors[0]:.4g}, and the reference by "
                    f"{factors[1]:.4g}"
                )
        elif ours is None or theirs is None:
            yield f"only {'our model' if ours else 'the reference'} has a softmax there"
        elif not self._ours.has_product_of_data():
            return  # A router's or a classifier's softmax is no attention.
        elif abs(ours.masked_share - theirs.masked_share) > 0.02:
            yield (
                f"the attention's mask: ours hides {ours.masked_share:.0%} of the "
                f"pairs, and the reference's {theirs.masked_share:.0%}"
            )
        elif not 0.75 * theirs.spread <= ours.spread <= 1.33 * theirs.spread:
            ratio = ours.spread / max(theirs.spread, 1e-30)
            yield (
                f"the attention's scale: our logits are about {ratio:.2g} times the "
                "reference's"
            )
        elif not math.isclose(ours.spread, theirs.spread, rel_tol=1e-5):
            yield (
                "the attention's weights: compare the rotary positions, the number of "
                "heads, and what is done to the logits"
            )

    def _leftovers(self) -> Iterator[str]:
        search = self._search
        for weight in self._stop.weights:
            candidate = search.placed.get(weight)
            if candidate is None and len(search.placed.keys() & self._stop.weights):
                continue
            is_kept = candidate is not None and candidate.formula is None
            if (is_kept and search.model.is_learned(weight)) or (
                candidate is None and not search.has_candidates(weight)
            ):
                yield (
                    f"the reference has nothing for our {weight.name} "
                    f"{weight.array.shape} there. If it is new, claim it with rules="
                )
        for weight in self._theirs.weights():
            is_placed = search.placed.keys() >= set(self._stop.weights)
            if is_placed and not search.ledger.is_touched(weight):
                yield f"we have nothing for the reference's {weight.name} there"
        sizes = {weight.array.size for weight in self._stop.weights}
        if self._stop.call is not None:
            sizes = {self._stop.call.weight.array.size}
        for weight in search.recording.weights:
            if not weight.array.readers and weight.array.size in sizes:
                yield (
                    f"perhaps the example, which doesn't reach the reference's "
                    f"{weight.name}. Pass a larger one"
                )
                return
