"""Plain stacks: kernels that follow one another, with no join or attention between.

Small errors multiply along such a stack, so its kernels need more than the right size.
This file finds the stacks, and the function through which each kernel reads its input.

The *flow* is the computation as a list of nodes, and a *place* is an index into it. A
*run* is a place at which a kernel is applied, so a shared kernel has several. In
`relu(x @ a) @ b`, the run of `a` is a *feeder* of that of `b`, which is its *reader*.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from jinit._graph.nodes import reachable
from jinit._params.context import FlowNode
from jinit._params.param import Param, spec_of
from jinit.recipes._auto.functions import (
    ArrayFunction,
    InputMode,
    PartialFunction,
    critical_size,
    curve_of,
    degree,
    gate_of,
    is_lifted,
    size_after,
    with_bias_at,
    with_zero_at,
)
from jinit.recipes._auto.parts import ModelParts, context, matrix_shape, output_factor

DEEP = 6  # kernels in a plain stack, from which they are orthogonal
VERY_DEEP = 10  # and from which the stack starts as a nearly linear map
_GATED_DEEP = 4  # a product of two signals squares every change of size
_GATE_SIZE = 0.1  # the stds of all the gates in a stack, added up
_FEWEST_UNITS = 4  # that can spare half of themselves, or their mean
_MOST_DEGREE = 6  # two squares in a row train, and three do not
_RECTIFIERS = {"relu", "rectifier", "softplus"}  # curves that are larger above 0


class KernelInput(NamedTuple):
    """What a kernel reads: a function of the signals at some places in the flow."""

    function: ArrayFunction
    sources: list[int]
    kinds: list[str]  # of the nodes at those places


class GatedUnit(NamedTuple):
    """A unit like silu(a) * b that starts nearly linear. Tuples are by argument."""

    function: ArrayFunction
    sizes: tuple[float, ...]
    halves: tuple[tuple[int, int], ...]  # a kernel's run, and which half of its outputs
    opened: tuple[int, int] | None  # the half that gets a bias of 1


def _find_feeders(flow: Sequence[FlowNode]) -> dict[int, frozenset[int]]:
    """For each run, the runs that make its input, if those ran side by side.

    An input that mixes kernels of different levels, as a squeeze-and-excitation gate
    or a highway does, has a way around some of them. It starts a new stack.
    """
    feeders: dict[int, frozenset[int]] = {}
    levels: dict[int, int] = {}
    # For each place, the runs that it is made of. None if a stack can't go through it.
    made_of: list[frozenset[int] | None] = []
    for place, node in enumerate(flow):
        sources = [made_of[source] for source in node.sources]
        runs = frozenset[int]().union(*filter(None, sources))
        is_plain = None not in sources and len({levels[run] for run in runs}) <= 1
        if node.kind == "kernel":
            feeders[place] = runs if is_plain else frozenset()
            levels[place] = 1 + max((levels[run] for run in runs), default=0)
            made_of.append(frozenset([place]))
        elif node.kind in ("input", "join", "attention", "unknown") or not is_plain:
            made_of.append(None)
        else:
            made_of.append(runs)
    return feeders


class PlainStacks:
    """A model's plain stacks. Each dict is by run.

    Attributes:
        kernels: The kernels. Tied tables are left out, and so are recurrent kernels
            unless they feed only themselves.
        feeders: The runs that make each one's input.
        inputs: What each one reads.
        lengths: The number of runs in the longest stack through each one.
        gated_units: The nearly linear gated unit that each one reads, or None.
        unstable: The runs in stacks for which no size is stable.
    """

    def __init__(self, model: ModelParts) -> None:
        self._model, self._flow = model, model.flow
        feeders = _find_feeders(model.flow)
        self.kernels: dict[int, Param] = {}
        for run, part in sorted(model.kernel_at.items()):
            last_feeders = map(model.kernel_at.get, feeders[context(part).runs[-1]])
            is_looped = {feeder is part for feeder in last_feeders} == {True}
            if part.role == "kernel" or (part.role == "recurrent_kernel" and is_looped):
                self.kernels[run] = part
        self.inputs = {run: self._input_of(run) for run in model.kernel_at}
        self.feeders: dict[int, list[int]] = {}
        self._readers: dict[int, list[int]] = defaultdict(list)
        for run in self.kernels:
            self.feeders[run] = sorted(self.kernels.keys() & feeders[run])
            for feeder in self.feeders[run]:
                self._readers[feeder].append(run)
        # By a kernel's first run, the typical run of each kernel that reads it.
        self._layer_readers: dict[int, dict[int, None]] = defaultdict(dict)
        for run, part in self.kernels.items():
            readers = map(self.typical_run, self._readers[run])
            self._layer_readers[context(part).runs[0]] |= dict.fromkeys(readers)
        self._runs_with_bias: set[int] = set()  # a bias that `auto` may set
        for bias in model.with_role("bias"):
            if not model.reason_to_keep(bias):
                self._runs_with_bias.update(context(bias).runs)
        self.input_mode = functools.cache(self._input_mode)
        self.lengths = self._stack_lengths()
        self.gated_units = {run: self._gated_unit(run) for run in self.kernels}
        self.unstable = self._unstable_runs()

    def _stack_lengths(self) -> dict[int, int]:
        """For each run, the number of runs in the longest stack through it."""
        counts: dict[int, float] = {}  # a run in a loop stands for many steps
        up_to: dict[int, float] = {}
        after: dict[int, float] = {}
        for run, feeders in self.feeders.items():
            counts[run] = 1
            if any(self.kernels[feeder] is self.kernels[run] for feeder in feeders):
                counts[run] = min(self._flow[run].repeats, 100)
            before = max((up_to[feeder] for feeder in feeders), default=0)
            up_to[run] = before + counts[run]
        for run in reversed(self.kernels):
            lengths = [counts[reader] + after[reader] for reader in self._readers[run]]
            after[run] = max(lengths, default=0)
        return {run: int(up_to[run] + after[run]) for run in self.kernels}

    def _input_of(self, run: int) -> KernelInput:
        """What a run reads, with constant slopes, scales and biases filled in."""
        formula, sources = self._flow[run].inputs[0]
        numbers = {source: self._model.number_at(source) for source in sources}
        varying = [source for source in sources if numbers[source] is None]
        # A kernel's size is measured after its fixed factor, so that is divided out.
        factors = tuple(map(self._factor_at, varying))
        function = PartialFunction(formula, tuple(map(numbers.get, sources)), factors)
        kinds: list[str] = [self._flow[source].kind for source in varying]
        return KernelInput(function, varying, kinds)

    def _factor_at(self, place: int) -> float:
        """The fixed factor on a kernel's output, or on some of its units. Else 1."""
        node = self._flow[place]
        runs = node.sources if node.kind == "units" else [place]
        parts = [self.kernels[run] for run in runs if run in self.kernels]
        return output_factor(parts[0]) if parts else 1.0

    def _reads_only_kernels(self, run: int) -> bool:
        return set(self.inputs[run].kinds) <= {"kernel", "units"}

    def typical_run(self, run: int) -> int:
        """The run that a shared kernel is chosen for: its last, if that reads kernels.

        Its first may read another layer's output, without the activation.
        """
        runs = context(self.kernels[run]).runs
        if self._reads_only_kernels(runs[-1]) and self.feeders.get(runs[-1]):
            return runs[-1]
        return runs[0]

    def _input_mode(self, run: int) -> InputMode:
        """Whether a run's kernel is to cancel part of the activation before it."""
        if run not in self.kernels:
            return "whole"
        run = self.typical_run(run)
        function, sources, _ = self.inputs[run]
        if len(sources) != 1 or matrix_shape(self.kernels[run])[0] < _FEWEST_UNITS:
            return "whole"
        if self._can_mirror(run):
            return "mirrored"
        return "centred" if is_lifted(function) else "whole"

    def only_feeder(self, run: int) -> Param | None:
        """The one kernel that a run reads through a function or a norm, or None."""
        is_direct = self.inputs[run].kinds in (["kernel"], ["norm"])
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
        curves = {curve_of(self.inputs[run].function).kind, context(feeder).activation}
        is_dense = feeder.groups == part.groups == 1
        return are_paired and is_dense and not _RECTIFIERS.isdisjoint(curves)

    def _readers_of(self, part: Param) -> list[int]:
        """The typical run of each kernel that reads this part's layer."""
        runs = context(part).runs
        return list(self._layer_readers[runs[0]]) if runs else []

    def mirrors_outputs(self, part: Param) -> bool:
        """Whether a kernel's reader needs its units in pairs of opposite sign."""
        return "mirrored" in map(self.input_mode, self._readers_of(part))

    def _half_at(self, place: int) -> tuple[int, int] | None:
        """The run whose output is at a place, and which half of it: 0 if all of it."""
        node = self._flow[place]
        if place in self.kernels:
            return place, 0
        if node.kind != "units" or node.number not in (0, 1):
            return None
        runs = [source for source in node.sources if source in self.kernels]
        if len(runs) != 1:
            return None
        weight = spec_of(self.kernels[runs[0]]).weight
        is_matrix = len(weight.out_axes or ()) == 1 and weight.groups == 1
        if weight.sections or not is_matrix:
            return None
        return runs[0], int(node.number)

    def _gated_unit(self, run: int) -> GatedUnit | None:
        """What a run reads, if that is like silu(a) * b, in a stack of several."""
        if self.lengths[run] < _GATED_DEEP or self.kernels[run].residual:
            return None
        function, sources, _ = self.inputs[run]
        halves = tuple(filter(None, map(self._half_at, sources)))
        if not self.feeders[run] or not len(sources) == len(set(halves)) == 2:
            return None
        gate = gate_of(function)
        if gate is None:
            return None
        # With a small gate, the unit is nearly linear in its other argument. A gate
        # that passes nothing at 0, as SiLU's, needs a bias that opens it.
        opened = None
        if size_after(with_zero_at(function, gate), [1.0]) == 0:
            function, opened = with_bias_at(function, gate), halves[gate]
        ungated = with_zero_at(function, gate)
        lacks_bias = opened is not None and opened[0] not in self._runs_with_bias
        if lacks_bias or size_after(ungated, [1.0]) == 0:
            return None
        layers = self.lengths[run] - 1
        sizes = [min(critical_size(ungated, "whole", layers), layers**-0.5)] * 2
        sizes[gate] = _GATE_SIZE / layers
        return GatedUnit(function, tuple(sizes), halves, opened)

    def gated_halves(self, part: Param) -> list[tuple[float, bool]]:
        """For each half of a layer in a gated unit, its size and if a bias opens it."""
        halves = {}
        for unit in filter(None, map(self.gated_units.get, self._readers_of(part))):
            for (run, half), size in zip(unit.halves, unit.sizes, strict=True):
                if context(self.kernels[run]).runs[0] == context(part).runs[0]:
                    halves[half] = (size, (run, half) == unit.opened)
        return [halves[half] for half in sorted(halves)]

    def output_sizes(self, part: Param) -> list[float]:
        """The output std at which the activation after a kernel keeps gradients steady.

        There are two where the kernel's halves make a gated unit.
        """
        sizes = [size for size, _ in self.gated_halves(part)] or [1.0]
        for reader in self._readers_of(part):
            function, _, kinds = self.inputs[reader]
            if kinds == ["kernel"]:
                layers = max(self.lengths[reader] - 1, 1)
                most = critical_size(function, self.input_mode(reader), layers)
                sizes[0] = min(sizes[0], most)
        return sizes

    def _degree(self, run: int) -> float:
        """How fast a run's activation grows: 2 for a square, 1 unless well over 1."""
        if not self._reads_only_kernels(run):
            return 1.0
        function, sources, _ = self.inputs[run]
        sizes, unit = (1.0,) * len(sources), self.gated_units[run]
        if unit:
            function, sizes = unit.function, unit.sizes
        power = degree(function, sizes, self.input_mode(run))
        # Activations such as GELU grow a little faster, but only on small signals.
        return power if power > 1.4 else 1.0

    def grows_fast(self, run: int) -> bool:
        """Whether a run reads a function such as a square, or a gated unit."""
        return run in self.kernels and self._degree(run) > 1

    def _unstable_runs(self) -> set[int]:
        """The runs of the stacks for which no size is stable.

        Those are stacks of functions that grow faster than their inputs, and very deep
        stacks of a function that loses its input's sign, as abs does.
        """
        degrees = dict.fromkeys(self.kernels, 1.0)  # of all functions since a norm
        unstable = []
        for run, feeders in self.feeders.items():
            function, _, kinds = self.inputs[run]
            if not feeders or self.lengths[run] < 3 or "norm" in kinds:
                continue
            degrees[run] = self._degree(run) * max(map(degrees.__getitem__, feeders))
            is_very_deep = kinds == ["kernel"] and self.lengths[run] >= VERY_DEEP
            loses_sign = is_very_deep and not size_after(function, [1.0], "mirrored")
            if loses_sign or degrees[run] >= _MOST_DEGREE:
                unstable.append(run)
        whole = reachable(unstable, lambda run: self.feeders[run] + self._readers[run])
        return set(whole)
