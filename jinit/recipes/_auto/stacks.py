"""Plain stacks: kernels that follow one another, with no join or attention between.

Small errors multiply along such a stack, so its kernels need more than the right size.
This file finds the stacks, and what each run of a kernel reads. A run is known by its
place in the flow, and a kernel that several layers share has several runs.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from jinit._core.geometry import Shape
from jinit._graph.nodes import reachable
from jinit._params.context import FlowNode
from jinit._params.param import Param, spec_of
from jinit._schemes.arranged import flax_shape
from jinit.recipes._auto.functions import (
    Bound,
    Function,
    InputMode,
    Opened,
    Ungated,
    critical_size,
    curve_of,
    degree,
    gate_of,
    is_lifted,
    is_rectifier,
    size_after,
)
from jinit.recipes._auto.own import context

DEEP = 6  # kernels in a plain stack, from which they are orthogonal
VERY_DEEP = 10  # and from which the stack starts as a nearly linear map
_GATED_DEEP = 4  # a product of two signals squares every change of size
_GATE_SIZE = 0.1  # the stds of all the gates in a stack, added up
_FEWEST_UNITS = 4  # that can spare half of themselves, or their mean
_MOST_DEGREE = 6  # two squares in a row train, and three do not


class KernelInput(NamedTuple):
    """What a kernel reads: a function of the signals at some places in the flow."""

    function: Function
    sources: tuple[int, ...]


class GatedUnit(NamedTuple):
    """A unit like silu(a) * b that starts nearly linear. Tuples are by argument."""

    function: Function
    sizes: tuple[float, ...]
    makers: tuple[tuple[int, int], ...]  # a kernel's run, and which of its halves
    opened: tuple[int, int] | None  # the maker that gets a bias of 1


def matrix_shape(part: Param) -> Shape:
    """A kernel's inputs and outputs, without its window."""
    return flax_shape(spec_of(part).weight)[-2:]


def _kernels_behind(flow: Sequence[FlowNode]) -> dict[int, frozenset[int]]:
    """For each run, the runs that make its input, if those ran side by side.

    An input that mixes kernels of different levels, as a squeeze-and-excitation gate
    or a highway does, has a way around some of them. It starts a new stack.
    """
    feeders: dict[int, frozenset[int]] = {}
    levels: dict[int, int] = {}
    behind: list[frozenset[int] | None] = []  # None: not kernels of one level alone
    for place, node in enumerate(flow):
        sources = [behind[source] for source in node.sources]
        runs = frozenset[int]().union(*filter(None, sources))
        is_plain = None not in sources and len({levels[run] for run in runs}) <= 1
        if node.kind == "kernel":
            feeders[place] = runs if is_plain else frozenset()
            levels[place] = 1 + max((levels[run] for run in runs), default=0)
            behind.append(frozenset([place]))
        elif node.kind in ("input", "join", "attention", "unknown") or not is_plain:
            behind.append(None)
        else:
            behind.append(runs)
    return feeders


class PlainStacks:
    """The model's plain stacks.

    Args:
        flow: The model's flow.
        kernels: The part at each run of a kernel.
        biased: The runs that have a bias which `auto` sets.
        number_at: The one number at a place in the flow, such as a slope, or None.
    """

    def __init__(
        self,
        flow: Sequence[FlowNode],
        kernels: Mapping[int, Param],
        biased: set[int],
        number_at: Callable[[int], float | None],
    ) -> None:
        self._flow, self._biased, self._number_at = flow, biased, number_at
        behind = _kernels_behind(flow)
        self.kernels: dict[int, Param] = {}  # without tied tables and cells' states
        for run, part in sorted(kernels.items()):
            earlier = behind[context(part).runs[-1]]
            is_looped = bool(earlier) and all(
                kernels.get(feeder) is part for feeder in earlier
            )
            if part.role == "kernel" or (part.role == "recurrent_kernel" and is_looped):
                self.kernels[run] = part
        self.feeders = {
            run: sorted(filter(self.kernels.__contains__, behind[run]))
            for run in self.kernels
        }
        self._readers: dict[int, list[int]] = defaultdict(list)
        for run, feeders in self.feeders.items():
            for feeder in feeders:
                self._readers[feeder].append(run)
        self.input_of = functools.cache(self._input_of)
        # The typical runs of the kernels that read a kernel, by its first run.
        self._layer_readers: dict[int, list[int]] = defaultdict(list)
        for run, part in self.kernels.items():
            readers = self._layer_readers[context(part).runs[0]]
            for reader in map(self.typical_run, self._readers[run]):
                if reader not in readers:
                    readers.append(reader)
        self.lengths = self._lengths()
        self._units = {run: self._gated_unit(run) for run in self.kernels}
        self.unstable = self._unstable()

    def _lengths(self) -> dict[int, int]:
        """For each run, the most runs in a row that it is one of."""
        counts: dict[int, float] = {}
        up_to: dict[int, float] = {}
        onward: dict[int, float] = {}
        for run in self.kernels:
            repeats = self._flow[run].repeats
            is_chained = any(
                self.kernels[feeder] is self.kernels[run]
                for feeder in self.feeders[run]
            )
            counts[run] = min(repeats, 100) if is_chained else 1
            up_to[run] = counts[run] + max(
                (up_to[feeder] for feeder in self.feeders[run]), default=0
            )
        for run in reversed(self.kernels):
            later = (counts[reader] + onward[reader] for reader in self._readers[run])
            onward[run] = max(later, default=0)
        return {run: int(up_to[run] + onward[run]) for run in self.kernels}

    def _input_of(self, run: int) -> KernelInput:
        """What a run reads, with the slopes, scales and biases that are numbers set."""
        formula, sources = self._flow[run].inputs[0]
        numbers = tuple(map(self._number_at, sources))
        free = [
            source
            for source, number in zip(sources, numbers, strict=True)
            if number is None
        ]
        # Sizes are those after a kernel's fixed factor, so that is taken out.
        factors = tuple(map(self._factor_at, free))
        return KernelInput(Bound(formula, numbers, factors), tuple(free))

    def _factor_at(self, place: int) -> float:
        """The fixed factor on a kernel's output, or on some of its units. Else 1."""
        node = self._flow[place]
        runs = node.sources if node.kind == "units" else [place]
        parts = [self.kernels[run] for run in runs if run in self.kernels]
        return abs(context(parts[0]).output_factor) if parts else 1.0

    def _source_kinds(self, run: int) -> list[str]:
        """The kinds of the flow nodes that a run reads."""
        return [self._flow[source].kind for source in self.input_of(run).sources]

    def typical_run(self, run: int) -> int:
        """The run that a shared kernel is chosen for: its last, if that reads kernels.

        Its first may read another layer's output, without the activation.
        """
        runs = context(self.kernels[run]).runs
        is_direct = set(self._source_kinds(runs[-1])) <= {"kernel", "units"}
        return runs[-1] if is_direct and self.feeders.get(runs[-1]) else runs[0]

    def input_mode(self, run: int) -> InputMode:
        """What a run's kernel keeps of the function that feeds it."""
        run = self.typical_run(run)
        function, sources = self.input_of(run)
        if len(sources) != 1 or matrix_shape(self.kernels[run])[0] < _FEWEST_UNITS:
            return "whole"
        if self._can_mirror(run):
            return "mirrored"
        return "centred" if is_lifted(function) else "whole"

    def only_feeder(self, run: int) -> Param | None:
        """The one kernel that a run reads, through a function or a norm."""
        is_direct = self._source_kinds(run) in (["kernel"], ["norm"])
        if is_direct and len(self.feeders[run]) == 1:
            return self.kernels[self.feeders[run][0]]
        return None

    def _can_mirror(self, run: int) -> bool:
        """Whether a run reads a rectifier, deep in a stack, from units it can pair."""
        part, feeder = self.kernels[run], self.only_feeder(run)
        if feeder is None or part.head or self.lengths[run] < VERY_DEEP:
            return False
        are_paired = matrix_shape(feeder)[1] == matrix_shape(part)[0]
        # A norm may stand before the activation, or after it.
        kinds = (curve_of(self.input_of(run).function).kind, context(feeder).activation)
        is_dense = feeder.groups == part.groups == 1
        return are_paired and is_dense and any(map(is_rectifier, kinds))

    def _typical_readers(self, part: Param) -> list[int]:
        """The typical run of each kernel that reads this one."""
        runs = context(part).runs
        return self._layer_readers[runs[0]] if runs else []

    def mirrors_outputs(self, part: Param) -> bool:
        """Whether a kernel's reader needs its units in pairs of opposite sign."""
        return any(
            self.input_mode(reader) == "mirrored"
            for reader in self._typical_readers(part)
        )

    def _maker(self, source: int) -> tuple[int, int] | None:
        """The run whose output a place in the flow is, and which half of that."""
        node = self._flow[source]
        if node.kind == "kernel":
            return (source, 0) if source in self.kernels else None
        if node.kind != "units" or node.number not in (0, 1):
            return None
        wholes = [source for source in node.inputs[0].sources if source in self.kernels]
        if len(wholes) != 1:
            return None
        spec = spec_of(self.kernels[wholes[0]])
        is_whole = not spec.weight.sections
        is_matrix = len(spec.weight.out_axes or ()) == 1 and spec.weight.groups == 1
        return (wholes[0], int(node.number)) if is_whole and is_matrix else None

    def _gated_unit(self, run: int) -> GatedUnit | None:
        """What a run reads, if that is like silu(a) * b, in a stack of several."""
        if self.lengths[run] < _GATED_DEEP or self.kernels[run].residual:
            return None
        function, sources = self.input_of(run)
        makers = tuple(filter(None, map(self._maker, sources)))
        if not self.feeders[run] or not len(sources) == len(set(makers)) == 2:
            return None
        gate = gate_of(function)
        if gate is None:
            return None
        is_shut = size_after(Ungated(function, gate), [1.0]) == 0
        if is_shut:
            function = Opened(function, gate)
        value = Ungated(function, gate)
        can_open = makers[gate][0] in self._biased
        if (is_shut and not can_open) or size_after(value, [1.0]) == 0:
            return None
        layers = self.lengths[run] - 1
        sizes = [min(critical_size(value, "whole", layers), layers**-0.5)] * 2
        sizes[gate] = _GATE_SIZE / layers
        return GatedUnit(
            function, tuple(sizes), makers, makers[gate] if is_shut else None
        )

    def gated_unit(self, run: int) -> GatedUnit | None:
        """The nearly linear gated unit that a run reads, if it reads one."""
        return self._units.get(run)

    def gated_halves(self, part: Param) -> dict[int, tuple[float, bool]]:
        """For each half of a layer in a gated unit, its size and if it is opened."""
        halves = {}
        runs = context(part).runs
        for unit in filter(None, map(self.gated_unit, self._typical_readers(part))):
            for maker, size in zip(unit.makers, unit.sizes, strict=True):
                if context(self.kernels[maker[0]]).runs[0] == runs[0]:
                    halves[maker[1]] = (size, maker == unit.opened)
        return dict(sorted(halves.items()))

    def output_sizes(self, part: Param) -> list[float]:
        """The std at which the functions after a kernel keep the gradient's size.

        There are two where its halves make a gated unit.
        """
        sizes = [size for size, _ in self.gated_halves(part).values()] or [1.0]
        for reader in self._typical_readers(part):
            if self._source_kinds(reader) == ["kernel"]:
                function, layers = (
                    self.input_of(reader).function,
                    self.lengths[reader] - 1,
                )
                most = critical_size(function, self.input_mode(reader), max(layers, 1))
                sizes[0] = min(sizes[0], most)
        return sizes

    def _degree(self, run: int) -> float:
        """The power of its size that a run's input grows as, if that is well over 1."""
        kinds, unit = self._source_kinds(run), self.gated_unit(run)
        if not set(kinds) <= {"kernel", "units"}:
            return 1.0
        function, sizes = self.input_of(run).function, [1.0] * len(kinds)
        if unit:
            function, sizes = unit.function, list(unit.sizes)
        power = degree(function, sizes, self.input_mode(run))
        # Activations such as GELU grow a little faster, but only on small signals.
        return power if power > 1.4 else 1.0

    def grows_fast(self, run: int) -> bool:
        """Whether a run reads a function such as a square, or a gated unit."""
        return run in self.kernels and self._degree(run) > 1

    def _unstable(self) -> set[int]:
        """The runs of the stacks for which no size is stable.

        Those are stacks of functions that grow faster than their inputs, and very deep
        stacks of a function that loses its input's sign, as abs does.
        """
        degrees = dict.fromkeys(self.kernels, 1.0)  # since the last norm
        ends = []
        for run, feeders in self.feeders.items():
            kinds = self._source_kinds(run)
            if not feeders or self.lengths[run] < 3 or "norm" in kinds:
                continue
            degrees[run] = self._degree(run) * max(
                degrees[feeder] for feeder in feeders
            )
            if degrees[run] >= _MOST_DEGREE:
                ends.append(run)
            if kinds == ["kernel"] and self.lengths[run] >= VERY_DEEP:
                odd_part = size_after(self.input_of(run).function, [1.0], "mirrored")
                ends += [] if odd_part else [run]
        return set(reachable(ends, lambda run: self.feeders[run] + self._readers[run]))
