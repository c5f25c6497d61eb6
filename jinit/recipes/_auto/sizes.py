"""Following a signal's size through the model, and choosing each layer's on the way.

A size is a root mean square. The flow is walked in running order. At each kernel the
size of its input is known by then, so it gets the gain that gives its output the size
that it should have. A size that can't be known is None, and so is all that depends on
it. The layers there keep their author's values.
"""

import functools
import math
from typing import NamedTuple

from jinit._graph.nodes import reachable
from jinit._params.context import FlowInput, FlowNode
from jinit._params.param import Param
from jinit._rules.actions import ModelView
from jinit.recipes._auto.functions import (
    Bound,
    InputMode,
    Signal,
    largest_of,
    signal_after,
    signal_of,
    size_after,
)
from jinit.recipes._auto.own import OwnStart, context, is_kernel
from jinit.recipes._auto.stacks import PlainStacks, matrix_shape

HEAD_SIZE = 0.35  # the std of the first outputs
_ATTENTION_SIZE = 0.5  # and of the first attention logits
_MOST_IMBALANCE = 5  # between fixed positions and the tokens that they are added to
# A cell's state starts small, and grows as its gates learn. A layer that made up for
# the small state would soon be too large, so it counts as at least this.
_STATE_SIZE = 0.5
_SHUT = 0.1  # a learned factor below this is meant to grow, and is not to be undone


class SizeTarget(NamedTuple):
    """The size that an array should have, or None if that is unknown; and why."""

    size: float | None
    reason: str


class _Scores(NamedTuple):
    """An attention's scores, with the fixed factors on its kernels' outputs."""

    node: FlowNode
    is_normed: bool  # whether its queries or keys pass a norm
    factor: float  # that of the queries times that of the keys
    key_factor: float  # 0 if no kernel makes the keys alone


def tied_std(table: Param) -> float:
    """The std of a table that is also the head.

    A token's own row may still be all that the head reads, and its logit is then the
    width times this. That may add an eighth to the softmax's sum.
    """
    rows, width = matrix_shape(table)
    std = min(math.log1p(rows / 8) / width, HEAD_SIZE / math.sqrt(width))
    place = context(table)
    return std * abs(place.multiplier) / (place.head_factor or 1) / max(place.slope, 1)


def is_chosen_by_auto(part: Param) -> bool:
    """Whether `auto` has a start for this kind of parameter."""
    is_norm_scale = part.role == "scale" and part.layer == "norm"
    is_known = is_kernel(part) or is_norm_scale or part.role in ("embedding", "bias")
    return is_known and part.layer != "lora"


def _makes_logits(part: Param) -> bool:
    return part.projection in ("query", "key")


class ModelSizes:
    """All that `auto` must know of a whole model to choose for one of its parts."""

    def __init__(self, scope: ModelView) -> None:
        parts = [part for part in scope.parts if is_chosen_by_auto(part)]
        flows = [context(part).flow for part in scope.parts]
        self._flow = max(flows, key=len, default=())
        self.own = OwnStart(parts)
        self._kernels: dict[int, Param] = {}  # by their runs
        self._parameters: dict[int, Param] = {}  # the others, by their reads
        self._last_kernels: dict[int, Param] = {}  # by their joins
        self._key_factors: dict[int, float] = {}  # by the runs that make keys
        # Of a fused kernel, what matters further on is not its queries or keys.
        for part in sorted(parts, key=_makes_logits, reverse=True):
            # A correction may have come from another reading of the model.
            if len(context(part).flow) == len(self._flow):
                self._note(part)

        biases = [part for part in parts if part.role == "bias"]
        free_biases = [part for part in biases if not self.own.purpose(part)]
        biased = set[int]().union(*(context(part).runs for part in free_biases))
        carries = [context(part).carry for part in biases]
        self.highways = sum(not carry.is_in_cell for carry in carries if carry)
        self.has_kernels = any(map(is_kernel, parts))
        turns = {
            part.depth: part.calls
            for part in parts
            if is_kernel(part) and part.residual
        }
        self._branches = max(sum(turns.values()), 1)

        scales = [part for part in parts if part.role == "scale"]
        self._ending_in_norm = {part.depth for part in scales if part.residual}
        self._normed = self._normed_depths(scales)

        tied = [part for part in parts if part.role == "embedding" and part.head]
        self.tied_tables = {context(part).runs: part for part in tied}
        sizes = [tied_std(part) * abs(context(part).output_factor) for part in tied]
        self.embedding_size = min(filter(math.isfinite, sizes), default=1.0)
        positions_size = self._positions_size(tied)
        self._is_drowned = positions_size > _MOST_IMBALANCE * self.embedding_size

        self._scores = self._attention_inputs()
        self.stacks = PlainStacks(self._flow, self._kernels, biased, self._number_at)
        self._signals: dict[int, Signal | None] = {}
        self._stream_starts: dict[int, float] = {}  # by joins
        self._shared_sums: dict[int, float] = {}  # by the first runs of shared kernels
        self.input_size = functools.cache(self._input_size)
        for place in range(len(self._flow)):
            self._signal(place)

    def _note(self, part: Param) -> None:
        """Files a part under its places in the flow."""
        place = context(part)
        self._parameters |= dict.fromkeys(place.reads, part)
        if is_kernel(part) or part.role == "embedding":
            self._kernels |= dict.fromkeys(place.runs, part)
            self._last_kernels |= dict.fromkeys(place.joins, part)
        if is_kernel(part) and part.projection == "key":
            self._key_factors |= dict.fromkeys(place.runs, abs(place.output_factor))

    def _normed_depths(self, scales: list[Param]) -> set[int | None]:
        """The branches that hold a norm, with a scale or without."""
        depths = {part.depth for part in scales}
        for run, part in self._kernels.items():
            sources = self._flow[run].inputs[0].sources
            if any(self._flow[source].kind == "norm" for source in sources):
                depths.add(part.depth)
        return depths

    def _positions_size(self, tables: list[Param]) -> float:
        """The size of the largest fixed array that meets a table: its positions."""
        reads = set[int]().union(*(context(table).reads for table in tables))
        largest = 0.0
        for node in self._flow:
            for source in () if reads.isdisjoint(node.sources) else node.sources:
                part = self._parameters.get(source)
                is_fixed = part is None or self.own.purpose(part)
                signal = signal_of(self._flow[source].values)
                if is_fixed and signal and signal.std and not self._flow[source].inputs:
                    largest = max(largest, signal.size)
        return largest

    def _attention_inputs(self) -> dict[int, _Scores]:
        """For each run that makes queries or keys, the scores that they go into."""

        def back(place: int) -> list[int]:
            node = self._flow[place]
            is_end = node.kind in ("kernel", "join", "attention")
            return [] if is_end else node.sources

        by_run: dict[int, _Scores] = {}
        for node in self._flow:
            if node.kind != "scores":
                continue
            queries, keys = (reachable(side.sources, back) for side in node.inputs)
            runs = [place for place in (*queries, *keys) if place in self._kernels]
            is_normed = any(
                self._flow[place].kind == "norm" for place in (*queries, *keys)
            )
            factors = [abs(context(self._kernels[run]).output_factor) for run in runs]
            key_factors = [
                self._key_factors[place] for place in keys if place in self._key_factors
            ]
            scores = _Scores(
                node, is_normed, math.prod(factors), max(key_factors, default=0)
            )
            for run in runs:
                by_run.setdefault(run, scores)
        return by_run

    # What each part should give.

    def target(self, part: Param, half: int = 0) -> SizeTarget:
        """The size of a kernel's output, after any fixed factor on it."""
        place = context(part)
        if place.activation == "exponential":
            # A factor such as the 0.5 of exp(0.5 * logvar) is not undone.
            most = min(1 / max(place.slope, 1), abs(place.output_factor))
            # Each enlarges what the next one reads, as a flow's couplings do.
            count = self._exponentials_in_a_row
            reason = "small, for an exponential"
            if count > 1:
                reason = f"small, for {count} exponentials in a row"
            return SizeTarget(HEAD_SIZE * most / count, reason)
        if part.head:
            return SizeTarget(HEAD_SIZE / max(place.slope, 1), "small first output")
        if part.residual and part.depth not in self._ending_in_norm:
            return self.branch_target(part)
        size = self.stacks.output_sizes(part)[half]
        if self.stacks.gated_halves(part):
            return SizeTarget(size, f"std {size:.2g}, for a nearly linear gated unit")
        if size < 1:
            return SizeTarget(size, f"critical at std {size:.2g}")
        return SizeTarget(size, "keeps the size")

    @functools.cached_property
    def _exponentials_in_a_row(self) -> int:
        """How many kernels that feed an exponential run one after the other."""
        turns_by_level = {}
        for part in self._kernels.values():
            if context(part).activation == "exponential":
                turns_by_level[context(part).level] = context(part).turns
        return max(sum(turns_by_level.values()), 1)

    def attention_target(self, part: Param) -> SizeTarget:
        """The size of queries or keys. The flow has them at their `target` instead."""
        usual, scores = self.target(part), self._scores.get(context(part).runs[0])
        if scores is None:
            return SizeTarget(None, "logits unknown")
        queries, keys = map(self._evaluate, scores.node.inputs)
        logits = math.nan
        if queries and keys:
            logits = scores.node.number * queries.size * keys.size
        is_query = part.projection == "query"
        if scores.is_normed and is_query and logits > 0:
            return SizeTarget(usual.size, f"normed, logits at std {logits:.2g}")
        if scores.is_normed:
            return usual
        if not logits > 0:
            return SizeTarget(None, "logits unknown")
        # Only the product of all factors counts, wherever the model has put them. If
        # it shrinks the logits, queries and keys make up for it equally.
        enlargement = max(1, (logits * scores.factor) ** -0.5)
        key_size = scores.key_factor * enlargement or 1
        if is_query:
            size = _ATTENTION_SIZE / logits / key_size
            return SizeTarget(size, f"logits at std {_ATTENTION_SIZE}")
        return SizeTarget(key_size, usual.reason)

    def branch_target(self, part: Param) -> SizeTarget:
        """What a branch's last kernel, or the scale after it, adds to the stream."""
        place = context(part)
        count, turns = self._branches, part.calls
        is_normed = part.depth in self._normed
        share, reason = count**-0.5, f"1/√{count} branches"
        if not is_normed:
            share, reason = 1 / count, f"1/{count} branches, no norm"
        if turns > 1:
            # What one layer adds again and again doesn't average out.
            share, reason = share / math.sqrt(turns), f"{reason}; 1/√{turns} runs"
        if not place.joins:  # the user has said that it is residual
            return SizeTarget(share, reason)
        join = self._flow[place.joins[0]]
        stream = self._evaluate(join.inputs[1])
        is_endless = self._flow[place.joins[-1]].repeats == math.inf
        if stream is None or not stream.size or is_endless:
            return SizeTarget(None, "stream unknown")
        start = self._stream_start(join, stream)
        size = share * start * max(join.number, 1)
        # Where each join shrinks the stream, as (h + y) / √2 does, the branch fills it
        # up. A small factor on a single join is one on the model's output.
        if join.number < 1 and (join.number >= 0.5 or self._shrinking_joins > 1):
            if not is_normed and self.stacks.grows_fast(place.runs[0]):
                return SizeTarget(None, "a stable size unknown")
            lost = math.sqrt(1 - join.number**2) if turns == 1 else 1 - join.number
            return SizeTarget(lost * start, "fills up the stream")
        return SizeTarget(size * min(join.number, 1), reason)

    @functools.cached_property
    def _shrinking_joins(self) -> int:
        """How many joins multiply their stream by less than 1."""
        return sum(node.kind == "join" and node.number < 1 for node in self._flow)

    def _stream_start(self, join: FlowNode, stream: Signal) -> float:
        """The size that a stream would have without what its branches have added."""
        sources = [
            source
            for source in join.inputs[1].sources
            if self._number_at(source) is None
        ]
        earlier = self._signal(sources[0]) if len(sources) == 1 else None
        if earlier is None or sources[0] not in self._stream_starts or not earlier.size:
            return stream.size
        return self._stream_starts[sources[0]] * stream.size / earlier.size

    def embedding_target(self, part: Param) -> SizeTarget:
        """The std of a table's entries, as the model sees them."""
        place = context(part)
        if math.isnan(place.multiplier):
            return SizeTarget(None, "its factor unknown")
        if part.head and self._is_drowned:
            # A table that gives small logits would be lost beside the positions.
            return SizeTarget(None, "a size for both tokens and logits unknown")
        if part.head:
            return SizeTarget(tied_std(part), "tied: small first output")
        if place.is_in_logits:
            size, reason = _ATTENTION_SIZE / 5, "small beside the attention logits"
        elif part.layer == "token":
            size, reason = self.embedding_size / 2, "half the signal's size"
        elif not self.has_kernels:
            size = min((part.fan_out or 1) ** -0.5, HEAD_SIZE)
            reason = "no kernel: small first output"
        else:
            size, reason = self.embedding_size, "the signal's size"
        factor = 1 if part.layer == "token" else abs(place.output_factor)
        return SizeTarget(size / factor, reason)

    def scale_target(self, part: Param) -> SizeTarget:
        """The value of a norm's scale, as the model sees it."""
        if not part.residual:
            return SizeTarget(1.0, "")
        size, reason = self.branch_target(part)
        return SizeTarget(size and size / abs(context(part).output_factor), reason)

    def carry_logit(self, part: Param) -> float:
        """1 in a cell. Each of a highway's n layers replaces 1/n of the signal."""
        carry = context(part).carry
        is_in_cell = carry is None or carry.is_in_cell
        return 1.0 if is_in_cell else max(math.log(self.highways), 1.0)

    # What a kernel reads.

    def doubt(self, part: Param) -> str | None:
        """Why a kernel's gain can't be chosen, if it can't."""
        place = context(part)
        if not place.runs or not part.fan_in or len(place.flow) != len(self._flow):
            return "place unknown"
        if math.isnan(place.multiplier):
            return "its factor unknown"
        if place.runs[0] not in self.stacks.kernels:
            return None  # a cell's kernel needs no size
        if place.runs[0] in self.stacks.unstable:
            return "a stable size unknown"
        return None if self.input_size(place.runs[0]) else "input size unknown"

    def _input_size(self, first_run: int) -> float | None:
        """The size of the input that a kernel's gain is chosen for."""
        size = self._size_read_by(first_run)
        run = self.stacks.typical_run(first_run)
        if size is None or run == first_run or self.stacks.gated_unit(first_run):
            return size
        if self.stacks.gated_unit(run):
            return self._size_read_by(run)
        # By a later run, the kernels before it have the sizes that they should have.
        function, sources = self.stacks.input_of(run)
        feeder = self.stacks.kernels[self.stacks.feeders[run][0]]
        std = self.target(feeder).size or 1
        return size_after(function, [std] * len(sources), self.stacks.input_mode(run))

    def _size_read_by(self, run: int) -> float | None:
        """The size of what a kernel keeps of its input, in one run."""
        is_stacked = run in self.stacks.kernels
        mode: InputMode = self.stacks.input_mode(run) if is_stacked else "whole"
        flow_input = self._flow[run].inputs[0]
        if not flow_input.sources:
            # The flow has a softmax as 1/n. If it is peaked, it is √n times larger.
            return None
        signal = self._evaluate(flow_input, mode)
        unit = self.stacks.gated_unit(run)
        if unit:
            # Its halves differ in size, and in their biases.
            return signal and size_after(unit.function, unit.sizes)
        if signal is None or not signal.size or self._is_shut(flow_input, signal):
            return None
        # A kernel may sum over experts as well as over its inputs.
        count, fan_in = self._flow[run].number, self._kernels[run].fan_in or 1
        if count > fan_in:
            return signal.size * math.sqrt(count / fan_in)
        return signal.size

    def _is_shut(self, flow_input: FlowInput, signal: Signal) -> bool:
        """Whether a signal is small because its author starts a factor small."""
        opened = {}
        for source in flow_input.sources:
            part, factor = self._parameters.get(source), self._signal(source)
            is_own = part is None or (part.role == "scale" and self.own.purpose(part))
            is_small = factor is not None and factor.size < _SHUT
            if self._flow[source].kind == "parameter" and is_own and is_small:
                opened[source] = Signal(1.0, 0.0)
        wide = self._evaluate(flow_input, "whole", opened) if opened else None
        return wide is not None and signal.size < _SHUT * wide.size

    # The signals.

    def _number_at(self, place: int) -> float | None:
        """The one number that a parameter or a constant is, if no size decides it."""
        node, part = self._flow[place], self._parameters.get(place)
        if node.kind not in ("parameter", "constant"):
            return None
        if part is None or self.own.purpose(part):
            return node.values[0] if len(node.values) == 1 else None
        carry = context(part).carry
        if part.role == "bias" and carry and not carry.is_in_cell:
            return carry.sign * self.carry_logit(part) - carry.shift
        if part.role == "scale" and not part.residual:
            return 1.0 - part.offset
        return 0.0 if part.role == "bias" else None

    def _evaluate(
        self,
        flow_input: FlowInput,
        mode: InputMode = "whole",
        replaced: dict[int, Signal] | None = None,
    ) -> Signal | None:
        """A formula's signal. It is unknown if an unknown source matters to it."""
        replaced = replaced or {}
        signals = [
            replaced.get(source) or self._signal(source)
            for source in flow_input.sources
        ]
        # An unknown source is tried both very small and very large.
        results = []
        for guess in (0.01, 100.0) if None in signals else (0.0,):
            guessed = [signal or Signal(0.0, guess) for signal in signals]
            numbers = tuple(None if signal.std else signal.mean for signal in guessed)
            varying = tuple(signal for signal in guessed if signal.std)
            function = Bound(flow_input.formula, numbers)
            results.append(signal_after(function, varying, mode))
        is_settled = math.isclose(results[0].size, results[-1].size, rel_tol=0.01)
        return results[0] if is_settled and math.isfinite(results[0].size) else None

    def _signal(self, place: int) -> Signal | None:
        """The signal at a place in the flow, worked out once. None if unknown."""
        if place not in self._signals:
            self._signals[place] = None  # unknown, should it depend on itself
            self._signals[place] = self._new_signal(place, self._flow[place])
        return self._signals[place]

    def _new_signal(self, place: int, node: FlowNode) -> Signal | None:
        """The signal that a flow node makes of its inputs."""
        match node.kind:
            case "input" | "norm":
                return Signal(0.0, node.number)
            case "constant":
                return signal_of(node.values)
            case "parameter":
                return self._parameter(place, node)
            case "kernel":
                return self._kernel_output(place)
            case "join":
                return self._join(place, node)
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
                return _side_by_side(known, node.values)
        return known[0]

    def _parameter(self, place: int, node: FlowNode) -> Signal | None:
        """The signal of a parameter's stored values."""
        part, number = self._parameters.get(place), self._number_at(place)
        if number is not None:
            return Signal(number, 0.0)
        if part is None or self.own.purpose(part):
            return signal_of(node.values)
        multiplier = abs(context(part).multiplier) or 1
        if part.role == "scale":
            size = self.scale_target(part).size
            if size is not None:
                return Signal(size / multiplier - part.offset, 0.0)
        size = self.embedding_target(part).size if part.role == "embedding" else None
        return None if size is None else Signal(0.0, size / multiplier)

    def _kernel_output(self, run: int) -> Signal | None:
        """The signal of a kernel's product, before any bias or factor."""
        part = self._kernels.get(run)
        if part is None and self._flow[run].values == (0.0,):
            return Signal(0.0, 0.0)  # an adapter's last factor, which starts at zero
        if part is None or part.role == "embedding":
            return None
        place = context(part)
        own = signal_of(place.own_value.quantiles) if self.own.purpose(part) else None
        if own and not own.size:
            return own
        read = self._size_read_by(run)
        if own and read:
            gain = own.size * abs(place.multiplier) * math.sqrt(part.fan_in or 1)
            return Signal(0.0, gain * read)
        if self.own.purpose(part) or self.doubt(part):
            return None
        if run not in self.stacks.kernels:  # a cell's, whose first state is zero
            state = self._evaluate(self._flow[run].inputs[0])
            return state and Signal(0.0, state.size / abs(place.output_factor))
        size, chosen_for = self.target(part).size, self.input_size(place.runs[0])
        if not (size and read and chosen_for):
            return None
        if self.stacks.gated_unit(self.stacks.typical_run(run)):
            read = chosen_for
        return Signal(0.0, size / abs(place.output_factor) * read / chosen_for)

    def _join(self, place: int, node: FlowNode) -> Signal | None:
        """The signal of a stream after a branch is added."""
        total, stream = map(self._evaluate, node.inputs)
        if total is None or stream is None or node.repeats == math.inf:
            return None
        self._stream_starts[place] = self._stream_start(node, stream)
        part = self._last_kernels.get(place)
        for run in self._shared_sums:
            self._shared_sums[run] *= node.number
        if part is None or part.calls == 1:
            return total
        # What a shared layer adds is in step with what it has added before.
        added = math.sqrt(max(total.std**2 - (node.number * stream.std) ** 2, 0))
        variance, first_run = stream.std**2, context(part).runs[0]
        earlier = self._shared_sums.get(first_run, 0.0)
        for step in range(int(node.repeats)):
            earlier *= node.number if step else 1
            variance *= node.number * node.number
            variance += added * (added + 2 * earlier)
            earlier += added
        self._shared_sums[first_run] = earlier
        return Signal(total.mean, math.sqrt(variance))


def _side_by_side(signals: list[Signal], sizes: tuple[float, ...]) -> Signal:
    """The signal of a concatenation, from those of its pieces and their sizes."""
    mean = mean_square = 0.0
    for signal, size in zip(signals, sizes, strict=True):
        mean += signal.mean * size / sum(sizes)
        mean_square += signal.size**2 * size / sum(sizes)
    return Signal(mean, math.sqrt(max(mean_square - mean * mean, 0)))
