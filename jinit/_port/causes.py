"""Saying where the JAX model's forward pass parts from PyTorch's, and why.

"Ours" is the JAX model's, and "theirs" the reference's. The search compares the two at
*stops*: each kernel's input, and the outputs. The steps between the last stop that
agreed and the first that didn't are a *segment*. Here both sides' segments are read for
the usual mistakes. Activations and attention are known by their values, so it doesn't
matter how they are written.
"""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
import scipy

from jinit._core.errors import bullets
from jinit._port.graph import (
    ENTRYWISE,
    GraphArray,
    GraphStep,
    GraphWeight,
    steps_before,
)
from jinit._port.layers import ROOTS, KernelCall, WeightUsage
from jinit._port.recording import AttentionSummary, attention_summary, sample_of
from jinit._port.search import Search, Stop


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
    "the quick GELU (x * sigmoid(1.702 * x))": lambda z: z / (1 + np.exp(-1.702 * z)),
    "silu": lambda z: z * scipy.special.expit(z),
    "mish": lambda z: z * np.tanh(np.logaddexp(z, 0)),
    "hard_swish": lambda z: z * np.clip(z + 3, 0, 6) / 6,
    "softplus": lambda z: np.logaddexp(z, 0),
    "sigmoid": lambda z: scipy.special.expit(z),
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


def first_to_differ(stops: Sequence[Stop]) -> Stop:
    """The last stop, or an earlier one whose difference is enough to explain it."""
    first = stops[-1]
    least = first.measurement.difference / 30
    for stop in stops[-2::-1]:
        # A factor that was let pass is to blame if the step behind it didn't undo it.
        is_scaled = stop.measurement.factor != 1
        is_next = stop.call is not None and stop.call.weight in first.weights
        is_large = stop.is_jump and stop.measurement.difference >= least
        if is_large or (is_scaled and (is_next or not first.weights)):
            first = stop
    return first


class _ActivationSpan(NamedTuple):
    """A known activation, and the steps that compute it."""

    name: str
    steps: frozenset[GraphStep]


class _Segment:
    """One side's steps between the last agreement and a stop.

    Args:
        usage: What that side does with its weights.
        weights: Those that the search tried to place at the stop.
        end: The array that was compared there.
        sample: Gives some values of an array, or None if they are not known.
    """

    def __init__(
        self,
        usage: WeightUsage,
        weights: Sequence[GraphWeight],
        end: GraphArray,
        sample: Callable[[GraphArray], np.ndarray | None],
    ) -> None:
        self.end, self._usage, self._sample = end, usage, sample
        self.calls = [call for call in usage.calls if call.weight in weights]
        kernels = usage.kernels.intersection(weights)
        start = min(map(usage.first_step_number, kernels), default=0)

        def is_earlier(array: GraphArray) -> bool:
            return array.is_data and bool(array.step and array.step.number < start)

        self.steps = steps_before([end], is_earlier)

    def weights(self) -> list[GraphWeight]:
        """The weights that are first used here, in running order."""
        steps, uses = set(self.steps), self._usage.uses
        weights = [weight for weight, use in uses.items() if use.step in steps]
        return sorted(weights, key=self._usage.first_step_number)

    def epsilons(self) -> Iterator[tuple[float, str]]:
        """Each small number that is added before a root, with its norm's name."""
        for step in self.steps:
            for epsilon in epsilons_in([step]):
                yield epsilon, self._scale_after(step)

    def _scale_after(self, step: GraphStep) -> str:
        """The name of the first weight that multiplies the data after a step."""
        for weight in self.weights():
            use = self._usage.uses[weight]
            if use.role == "multiply" and use.step.number > step.number:
                return weight.name
        return "a norm"

    def activations(self) -> list[_ActivationSpan]:
        """The known activations here. The sigmoid inside a silu doesn't count."""
        spans: list[_ActivationSpan] = []
        for step in self.steps[::-1]:
            is_inside = any(step in span.steps for span in spans)
            if step.kind in ENTRYWISE and step.outputs[0].is_data and not is_inside:
                span = self._activation_ending_in(step.outputs[0])
                if span is not None:
                    spans.append(span)
        return spans[::-1]

    @np.errstate(all="ignore")
    def _activation_ending_in(self, result: GraphArray) -> _ActivationSpan | None:
        """The known activation that makes an array's values from an earlier one's."""

        def is_start(array: GraphArray, source: GraphArray | None = None) -> bool:
            is_entrywise = array.step is not None and array.step.kind in ENTRYWISE
            return array is source or not is_entrywise or array.shape != result.shape

        values = self._sample(result)
        sources = [
            step.inputs
            for step in steps_before([result], is_start)
            if step in self.steps
        ]
        # From the earliest, since an activation of its own result may change nothing.
        for source in dict.fromkeys(itertools.chain(*sources)):
            before = self._sample(source) if source.shape == result.shape else None
            if before is None or values is None or np.array_equal(before, values):
                continue
            errors = {
                name: np.abs(function(before.astype(float)) - values).max()
                for name, function in _ACTIVATIONS.items()
            }
            name = min(errors, key=errors.__getitem__)
            size, change = np.abs(values).max(), np.abs(before - values).max()
            if errors[name] < min(2e-6 * size, change / 10):
                inside = steps_before(
                    [result], functools.partial(is_start, source=source)
                )
                return _ActivationSpan(name, frozenset(inside))
        return None

    def has_product_of_data(self) -> bool:
        """Whether two signals are multiplied as matrices, as queries and keys are."""
        products = [step.inputs for step in self.steps if step.kind == "contract"]
        return any(left.is_data and right.is_data for left, right, *_ in products)

    def factor(self) -> float:
        """The product of the constants that multiply the data, outside activations."""
        inside = set(itertools.chain(*(span.steps for span in self.activations())))
        factor = 1.0
        for step in self.steps:
            source = step.inputs[0].step
            while source is not None and source.kind == "move":
                source = source.inputs[0].step
            # A sum that is divided by its count is a mean, and no scale.
            is_mean = source is not None and source.name == "sum"
            if step.scalar and step not in inside and not is_mean:
                if step.kind == "multiply":
                    factor *= step.scalar
                elif step.kind == "divide":
                    factor /= step.scalar
        return factor


class Explanation:
    """Compares both sides' segments before a stop, and words the error.

    Each method that yields looks for one kind of mistake, and yields a line for each.
    """

    def __init__(self, search: Search, stop: Stop) -> None:
        self._search, self._stop, self._ledger = search, stop, search.ledger
        self._their_sizes = {weight.array.size for weight in search.recording.weights}
        self._untouched_calls = [
            call
            for call in search.theirs.calls
            if not self._ledger.is_touched(call.weight)
        ]
        self._their_call = self._partner()
        their_end = stop.measurement.theirs or next(
            iter(search.recording.outputs.values())
        )
        if self._their_call is not None:
            their_end = self._their_call.data
        their_weights = []
        for weight in stop.weights:
            takes = self._ledger.candidate_of(weight).takes
            their_weights += [
                owner for owner, _ in takes if isinstance(owner, GraphWeight)
            ]
        our_end = stop.measurement.arrays[0]
        self._ours = _Segment(search.ours, stop.weights, our_end, self._our_sample)
        self._theirs = _Segment(
            search.theirs, their_weights, their_end, search.recording.samples.get
        )

    def _our_sample(self, array: GraphArray) -> np.ndarray | None:
        """Some values of an array of ours, if it is data and holds floats."""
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
        is_repeated = call.weight in self._ledger.placed
        if not near or (measurement.difference > 0.02 and not is_repeated):
            near = self._untouched_calls
        alike = [theirs for theirs in near if theirs.fan_in == call.fan_in]
        return next(iter(alike or near), None)

    def message(self) -> str:
        """The whole error: where the models differ, by how much, and why."""
        misfit = self._misfit()
        if misfit is not None:
            return misfit
        stop, measurement = self._stop, self._stop.measurement
        if math.isinf(measurement.difference):
            shapes = f"{self._ours.end.shape} against {self._theirs.end.shape}"
            size = f"in shape ({shapes}), or by NaNs"
        elif measurement.factor == 1:
            size = f"by {measurement.difference:.1e}"
        else:
            size = f"by a factor of {measurement.factor:.4g}"
        place = "in the outputs"
        if stop.call is not None:
            theirs = self._their_call.weight.name if self._their_call else "its output"
            place = (
                f"at the input of our {stop.call.weight.name}, which in the reference "
                f"is {theirs}"
            )
        lines = [f"The forward passes first differ {place}, {size}."]
        causes = [
            *self._mode(),
            *self._windows(),
            *self._epsilon(),
            *self.activation(),
            *self._attention_or_scale(),
            *self._leftovers(),
        ]
        if causes:
            lines.append("The cause:" + bullets(causes))
        if not stop.weights and not self._ours.end.upstream:
            lines.append(
                "No weight comes before that, so compare the two inputs and what is "
                "first done to them."
            )
        else:
            ours = ", ".join(weight.name for weight in stop.weights)
            theirs = ", ".join(weight.name for weight in self._theirs.weights())
            since = [f"ours: {ours or 'none'}", f"the reference's: {theirs or 'none'}"]
            lines.append("The weights since they last agreed:" + bullets(since))
        return "\n".join(lines)

    def _misfit(self) -> str | None:
        """The message for a kernel that is wider or narrower than their next one."""
        for call, their_call in itertools.product(
            self._ours.calls, self._untouched_calls[:1]
        ):
            ours, theirs = call.weight, their_call.weight
            is_placed = self._ledger.candidate_of(ours).formula is not None
            has_counterpart = is_placed or ours.array.size in self._their_sizes
            if not has_counterpart and call.fan_in == their_call.fan_in:
                return (
                    "The forward passes first differ in a layer's size: the reference "
                    f"has nothing for our {ours.name} {ours.array.shape}. Its next "
                    f"layer is {theirs.name} {theirs.array.shape}. If ours is new, "
                    "claim it with rules=."
                )
        return None

    def _mode(self) -> Iterator[str]:
        """Our model runs in training mode, or in 16 bits."""
        model = self._search.model
        if model.graph.draws_random_numbers or model.ignores_statistics:
            yield (
                "our model seems to be in training mode, with dropout or a batch's own "
                "statistics. Pass a forward= that runs it for evaluation"
            )
        if model.graph.has_low_precision:
            yield "our model computes in 16 bits. Port in float32, or raise tolerance="

    def _windows(self) -> Iterator[str]:
        """A convolution or a pooling slides in another way."""
        for call in self._ours.calls:
            sources = self._ledger.candidate_of(call.weight).sources
            if sources is not None:
                theirs = sources.siblings[sources.which[0]].call
                yield from _window_differences(call, theirs)
        # A padding that differs may even change what counts as the layer's input.
        last, their_last = self._stop.call, self._their_call
        if last and their_last and last.is_dense != their_last.is_dense:
            yield from _window_differences(last, their_last)
        if any("pool" in step.name for step in self._theirs.steps):
            yield "perhaps the pooling: compare its kind, window, stride and padding"

    def epsilon_gap(self) -> float:
        """The most by which the epsilons differ, if both sides have as many norms."""
        ours, theirs = epsilons_in(self._ours.steps), epsilons_in(self._theirs.steps)
        if len(ours) != len(theirs):
            return 0.0
        return float(np.abs(np.subtract(ours, theirs)).max(initial=0))

    def _epsilon(self) -> Iterator[str]:
        """Only one side has a norm, or the norms' epsilons differ."""
        ours, theirs = list(self._ours.epsilons()), list(self._theirs.epsilons())
        if bool(ours) != bool(theirs):
            owner = "the reference" if theirs else "our model"
            yield f"only {owner} has a norm with an epsilon inside its root there"
        elif self.epsilon_gap():
            for (value, norm), (their_value, their_norm) in zip(
                ours, theirs, strict=True
            ):
                if value != their_value:
                    yield (
                        f"a norm's epsilon: ours is {value:g} ({norm}), and the "
                        f"reference's is {their_value:g} ({their_norm})"
                    )

    def activation(self) -> Iterator[str]:
        """The two sides have different activations."""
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
        """The summary of our first softmax here, which JAX ends with a division."""
        for step in self._ours.steps:
            if step.kind == "divide" and step.outputs[0].is_data:
                summary = attention_summary(self._search.runner.value(step.outputs[0]))
                if summary is not None:
                    return summary
        return None

    def _attention_or_scale(self) -> Iterator[str]:
        """The attention's mask or logits differ. Without a softmax, a factor does."""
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
        """One side has a weight that the other lacks, or that the example misses."""
        stop, placed = self._stop, self._ledger.placed
        is_placed = [weight in placed for weight in stop.weights]
        for weight in stop.weights:
            if weight in placed:
                is_kept = placed[weight].formula is None
                is_lacking = is_kept and self._search.model.is_learned(weight)
            else:
                has_right_size = weight.array.size in self._their_sizes
                is_lacking = not any(is_placed) and not has_right_size
            if is_lacking:
                yield (
                    f"the reference has nothing for our {weight.name} "
                    f"{weight.array.shape} there. If it is new, claim it with rules="
                )
        for weight in self._theirs.weights():
            if all(is_placed) and not self._ledger.is_touched(weight):
                yield f"we have nothing for the reference's {weight.name} there"
        sought = [stop.call.weight] if stop.call else stop.weights
        sizes = {weight.array.size for weight in sought}
        for weight in self._search.recording.weights:
            if not weight.array.readers and weight.array.size in sizes:
                yield (
                    f"perhaps the example, which doesn't reach the reference's "
                    f"{weight.name}. Pass a larger one"
                )
                return


def _window_differences(ours: KernelCall, theirs: KernelCall) -> Iterator[str]:
    """A line for each difference in two layers' strides, dilation and padding."""
    if ours.convolution is None or theirs.convolution is None:
        return
    fields = ["strides", "dilation"]
    # Padding that is done beforehand shows in the size of the input instead.
    if ours.data.size == theirs.data.size:
        fields.append("padding")
    for field in fields:
        our_value = jax.tree.map(int, tuple(getattr(ours.convolution, field)))
        their_value = jax.tree.map(int, getattr(theirs.convolution, field))
        if our_value != their_value:
            yield (
                f"{field}: our {ours.weight.name} has {our_value}, and the "
                f"reference's {theirs.weight.name} has {their_value}"
            )
