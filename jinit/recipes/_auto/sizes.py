"""Following a signal's size through the model.

A *size* is a root mean square. The *flow* is the computation as a list of nodes, a
*place* is an index into it, and a *run* is a place at which a kernel is applied.

The flow is walked in running order. At each kernel the size of its input is known by
then, and its output gets the size that `SizeTargets` asks for. A size that can't be
known is None, and so is all that depends on it.
"""

import functools
import math

import numpy as np

from jinit._params.context import FlowInput, FlowNode
from jinit._params.param import Param
from jinit._rules.actions import ModelView
from jinit.recipes._auto.functions import (
    InputMode,
    PartialFunction,
    Signal,
    largest_of,
    signal_after,
    signal_of,
    size_after,
)
from jinit.recipes._auto.parts import ModelParts, context, output_factor
from jinit.recipes._auto.stacks import PlainStacks
from jinit.recipes._auto.targets import SizeTargets

# A cell's state starts small, and grows as its gates learn. A layer that made up for
# the small state would soon be too large, so the state counts as at least this large.
_STATE_SIZE = 0.5
_SHUT = 0.1  # a learned factor below this is meant to grow, and is not to be undone


class ModelSizes:
    """The signal at each place in a model's flow, as it will be under `auto`."""

    def __init__(self, view: ModelView) -> None:
        self.model = ModelParts(view.parts)
        self.stacks = PlainStacks(self.model)
        self.targets = SizeTargets(
            self.model, self.stacks, self._evaluate, self._stream_start
        )
        self._flow = self.model.flow
        self._signals: dict[int, Signal | None] = {}
        self._stream_starts: dict[int, float] = {}  # by the places of joins
        # The size of what each shared kernel has added to the stream, by its first run.
        self._added_so_far: dict[int, float] = {}
        self.input_size = functools.cache(self._input_size)
        for place in range(len(self._flow)):
            self._signal(place)

    def why_unknown(self, kernel: Param) -> str | None:
        """Why a kernel's gain can't be chosen, or None if it can."""
        layer = context(kernel)
        if not layer.runs or not kernel.fan_in or not self.model.is_in_flow(kernel):
            return "place unknown"
        if math.isnan(layer.multiplier):
            return "its factor unknown"
        if layer.runs[0] not in self.stacks.kernels:
            return None  # a cell's recurrent kernel needs no size
        if layer.runs[0] in self.stacks.unstable:
            return "a stable size unknown"
        return None if self.input_size(layer.runs[0]) else "input size unknown"

    def _input_size(self, first_run: int) -> float | None:
        """The input size that a kernel's gain is chosen for: that of a typical run."""
        stacks = self.stacks
        size = self._size_read_by(first_run)
        run = stacks.typical_run(first_run)
        if size is None or run == first_run or stacks.gated_units.get(first_run):
            return size
        if stacks.gated_units.get(run):
            return self._size_read_by(run)
        # By a later run, the kernels before it have the sizes that they should have.
        function, sources, _ = stacks.inputs[run]
        feeder = stacks.kernels[stacks.feeders[run][0]]
        std = self.targets.of_kernel(feeder).size or 1
        return size_after(function, [std] * len(sources), stacks.input_mode(run))

    def _size_read_by(self, run: int) -> float | None:
        """The size of a kernel's input in one run, less what the kernel cancels."""
        flow_input = self._flow[run].inputs[0]
        if not flow_input.sources:
            # The flow takes a softmax as 1/n, but a peaked one is √n times larger.
            return None
        signal = self._evaluate(flow_input, self.stacks.input_mode(run))
        unit = self.stacks.gated_units.get(run)
        if signal and unit:
            # The flow doesn't know that the unit's halves differ in size and in bias.
            return size_after(unit.function, unit.sizes)
        if signal is None or not signal.size or self._is_shut(flow_input, signal):
            return None
        # A kernel may sum over experts as well as over its inputs.
        summed, fan_in = self._flow[run].number, self.model.kernel_at[run].fan_in or 1
        if summed > fan_in:
            return signal.size * math.sqrt(summed / fan_in)
        return signal.size

    def _is_shut(self, flow_input: FlowInput, signal: Signal) -> bool:
        """Whether a signal is small because the author starts a factor on it small."""
        as_ones = {}
        for source in flow_input.sources:
            if self._flow[source].kind != "parameter" or not self.model.is_kept(source):
                continue
            part, factor = self.model.parameter_at.get(source), self._signal(source)
            is_factor = part is None or part.role == "scale"
            if is_factor and factor and factor.size < _SHUT:
                as_ones[source] = Signal(1.0, 0.0)
        if not as_ones:
            return False
        opened = self._evaluate(flow_input, replaced=as_ones)
        return opened is not None and signal.size < _SHUT * opened.size

    def _stream_start(self, join: FlowNode, stream: Signal) -> float:
        """The size that a join's stream would have without its earlier branches."""
        sources = join.inputs[1].sources
        varying = [place for place in sources if self.model.number_at(place) is None]
        if len(varying) == 1:
            earlier = self._signal(varying[0])
            if earlier and earlier.size and varying[0] in self._stream_starts:
                return self._stream_starts[varying[0]] * stream.size / earlier.size
        return stream.size

    def _evaluate(
        self,
        flow_input: FlowInput,
        mode: InputMode = "whole",
        replaced: dict[int, Signal] | None = None,
    ) -> Signal | None:
        """The signal that a formula gives. None if an unknown source matters to it.

        `replaced` holds signals to use in place of those of some sources.
        """
        replaced = replaced or {}
        sources = flow_input.sources
        signals = [replaced.get(source) or self._signal(source) for source in sources]

        def with_unknowns_at(std: float) -> Signal:
            known = [signal or Signal(0.0, std) for signal in signals]
            numbers = tuple(None if signal.std else signal.mean for signal in known)
            varying = tuple(signal for signal in known if signal.std)
            function = PartialFunction(flow_input.formula, numbers)
            return signal_after(function, varying, mode)

        # An unknown source doesn't matter if very small and very large give the same.
        small = with_unknowns_at(0.01)
        large = with_unknowns_at(100.0) if None in signals else small
        is_settled = math.isclose(small.size, large.size, rel_tol=0.01)
        return small if is_settled and math.isfinite(small.size) else None

    def _signal(self, place: int) -> Signal | None:
        """The signal at a place in the flow, worked out once. None if unknown."""
        if place not in self._signals:
            self._signals[place] = None  # unknown, should it depend on itself
            self._signals[place] = self._node_signal(place, self._flow[place])
        return self._signals[place]

    def _node_signal(self, place: int, node: FlowNode) -> Signal | None:
        """The signal that a node of the flow makes of its inputs."""
        match node.kind:
            case "input" | "norm":
                return Signal(0.0, node.number)
            case "constant":
                return signal_of(node.values)
            case "parameter":
                return self._parameter_signal(place)
            case "kernel":
                return self._kernel_signal(place)
            case "join":
                return self._join_signal(place, node)
        signals = [self._evaluate(flow_input) for flow_input in node.inputs]
        known = [signal for signal in signals if signal]
        if not known or None in signals:
            return None
        match node.kind:
            case "centring":
                return Signal(0.0, known[0].std)
            case "max":
                # Neighbours are alike, so only some of them count as independent.
                return largest_of(known[0], math.sqrt(node.number))
            case "states" if known[0].size < _STATE_SIZE:
                return Signal(0.0, _STATE_SIZE)
            case "concat":
                return _concatenated(known, node.values)
        return known[0]

    def _parameter_signal(self, place: int) -> Signal | None:
        """The signal of the values that a bias, a scale or a table will store."""
        number = self.model.number_at(place)
        if number is not None:
            return Signal(number, 0.0)
        if self.model.is_kept(place):
            return signal_of(self._flow[place].values)
        part = self.model.parameter_at[place]
        multiplier = abs(context(part).multiplier) or 1
        if part.role == "scale":
            size = self.targets.of_scale(part).size
            if size is not None:
                return Signal(size / multiplier - part.offset, 0.0)
        elif part.role == "embedding":
            size = self.targets.of_embedding(part).size
            if size is not None:
                return Signal(0.0, size / multiplier)
        return None

    def _kernel_signal(self, run: int) -> Signal | None:
        """The signal of a kernel's product, before any bias or factor."""
        part = self.model.kernel_at.get(run)
        if part is None and self._flow[run].values == (0.0,):
            return Signal(0.0, 0.0)  # an adapter's last factor, which starts at zero
        if part is None or part.role == "embedding":
            return None
        if self.model.reason_to_keep(part):
            return self._kept_kernel_signal(run, part)
        read_size = self._size_read_by(run)
        if self.why_unknown(part):
            return None
        if run not in self.stacks.kernels:  # a cell's, whose first state is zero
            state = self._evaluate(self._flow[run].inputs[0])
            return Signal(0.0, state.size / output_factor(part)) if state else None
        # A shared kernel's gain is chosen for one run, and the others may read more.
        size = self.targets.of_kernel(part).size
        typical_size = self.input_size(context(part).runs[0])
        if not (size and read_size and typical_size):
            return None
        if self.stacks.gated_units.get(self.stacks.typical_run(run)):
            read_size = typical_size
        return Signal(0.0, size / output_factor(part) * read_size / typical_size)

    def _kept_kernel_signal(self, run: int, part: Param) -> Signal | None:
        """The signal of the product with a kernel that keeps its author's values."""
        weights = signal_of(context(part).own_value.quantiles)
        if weights is None or not weights.size:
            return weights
        read_size = self._size_read_by(run)
        std = weights.size * abs(context(part).multiplier)
        gain = std * math.sqrt(part.fan_in or 1)
        return Signal(0.0, gain * read_size) if read_size else None

    def _join_signal(self, place: int, join: FlowNode) -> Signal | None:
        """The signal of a residual stream after a branch is added to it."""
        total, stream = map(self._evaluate, join.inputs)
        if total is None or stream is None or join.repeats == math.inf:
            return None
        self._stream_starts[place] = self._stream_start(join, stream)
        factor = join.number  # on the stream
        for run in self._added_so_far:
            self._added_so_far[run] *= factor
        part = self.model.last_kernel_at.get(place)
        if part is None or part.calls == 1:
            return total
        # A shared layer adds much the same each time, so the sizes of its outputs add
        # up, and not their squares. One join may stand for many steps of a loop.
        added = math.sqrt(max(total.std**2 - (factor * stream.std) ** 2, 0))
        variance, first_run = stream.std**2, context(part).runs[0]
        earlier = self._added_so_far.get(first_run, 0.0)
        for step in range(int(join.repeats)):
            if step:
                earlier *= factor
            variance = variance * (factor * factor) + added * (added + 2 * earlier)
            earlier += added
        self._added_so_far[first_run] = earlier
        return Signal(total.mean, math.sqrt(variance))


def _concatenated(pieces: list[Signal], lengths: tuple[float, ...]) -> Signal:
    """The signal of a concatenation, from those of its pieces and their lengths."""
    moments = [(piece.mean, piece.size**2) for piece in pieces]
    mean, mean_square = np.average(moments, axis=0, weights=lengths).tolist()
    return Signal(mean, math.sqrt(max(mean_square - mean * mean, 0)))
