"""What `auto` must know of a whole model before it can choose for one layer."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from jinit._core.geometry import Shape
from jinit._params.context import LayerContext
from jinit._params.param import Param, context_of, spec_of
from jinit._rules.actions import ModelView
from jinit._schemes.arranged import flax_shape
from jinit.recipes._auto_gains import (
    Function,
    Opened,
    Reading,
    Ungated,
    critical_size,
    gate_of,
    is_product,
    size_after,
    slope_at_zero,
    symmetry_of,
)
from jinit.recipes._depth import branch_count

DEEP = 6  # kernels in a plain stack, from which they are orthogonal
VERY_DEEP = 10  # and from which the stack starts as a nearly linear map
HEAD_SIZE = 0.35  # the std of the first logits
_GATE_SIZE = 0.1  # the stds of all the gates in a stack, added up
_GATED_DEEP = 4  # a product of two signals squares every change of size
_FEWEST_UNITS = 4  # that can spare half of themselves, or their mean


def site(part: Param) -> LayerContext:
    return context_of(part) or LayerContext()


def is_stacked(part: Param) -> bool:
    """Whether it is a kernel, and not that of a cell's state."""
    is_looped = part.role == "recurrent_kernel" and site(part).is_looped
    return part.role == "kernel" or is_looped


def _runs(part: Param) -> int:
    """How often a kernel runs in a row. The reading doesn't count a loop's steps."""
    return max(site(part).turns, VERY_DEEP) if site(part).is_looped else 1


def _matrix(part: Param) -> Shape:
    return flax_shape(spec_of(part).weight)[-2:]


def logit_slope(head: Param) -> float:
    """How much the model magnifies small outputs of its head, or 1 if it does not."""
    after = site(head).after
    return max(1.0, slope_at_zero(after)) if after else 1.0


def tied_std(table: Param) -> float:
    """The std of a table that is also the head.

    A token's own row may still be all that the head reads, and its logit is then the
    width times this. That may add an eighth to the softmax's sum.
    """
    rows, width = _matrix(table)
    std = min(math.log1p(rows / 8) / width, HEAD_SIZE / math.sqrt(width))
    return std / logit_slope(table)


def _has_halves(part: Param) -> bool:
    spec = spec_of(part)
    is_whole = spec.share is None and not spec.corner
    return is_whole and len(spec.weight.out_axes or ()) == 1 and part.groups == 1


class _Unit(NamedTuple):
    """A gated unit that starts nearly linear. The lists follow its arguments."""

    function: Function
    sizes: tuple[float, ...]
    makers: list[tuple[int, int]]  # a kernel's `order`, and which of its halves
    opened: tuple[int, int] | None  # the maker that gets a bias of 1


class Survey:
    """The model's plain stacks, its branches, and the size of its stream."""

    def __init__(self, scope: ModelView) -> None:
        parts = sorted(scope.parts, key=lambda part: site(part).order)
        self._kernels = {
            site(part).order: part
            for part in parts
            if is_stacked(part) and part.fan_in and site(part).before
        }
        self._readers: dict[int, list[Param]] = {order: [] for order in self._kernels}
        for part in self._kernels.values():
            for order in self._feeders(part):
                self._readers[order].append(part)
        self.has_kernels = any(part.role.endswith("kernel") for part in parts)
        self._lengths = self._stack_lengths()
        for order, part in self._kernels.items():
            self._readers[order] += [part] * site(part).is_looped

        biases = [part for part in parts if part.role == "bias"]
        self._biased = {site(part).order for part in biases}
        carries = filter(None, (site(part).carry for part in biases))
        self.highways = sum(not carry.is_in_cell for carry in carries)
        self.branches = max(branch_count(scope), 1)

        norms = [p for p in parts if p.role == "scale" and p.layer == "norm"]
        self._ending_in_norm = {part.depth for part in norms if part.residual}
        self._guarded = {p.depth for p in norms} | {
            p.depth for p in self._kernels.values() if "norm" in site(p).sources
        }

        tied = [part for part in parts if part.role == "embedding" and part.head]
        self._tied = {site(part).order: part for part in tied}
        self.embedding_size = min(
            (tied_std(part) * abs(site(part).output_factor) for part in tied),
            default=1.0,
        )
        # The stream starts as the embedding, unless a layer stands between them.
        layers = (p for p in parts if p.role in ("kernel", "scale") and not p.head)
        is_embedding = next((p.depth is not None for p in layers), False)
        self.stream_size = self.embedding_size if is_embedding else 1.0

    @property
    def kernels(self) -> list[Param]:
        """In running order."""
        return list(self._kernels.values())

    def _feeders(self, part: Param) -> list[int]:
        own = site(part)
        return [n for n in own.feeders if n in self._kernels and n < own.order]

    def _stack_lengths(self) -> dict[int, int]:
        """For each kernel, the most kernels in a row that it is one of."""
        upto: dict[int, int] = {}
        for order, part in self._kernels.items():
            upto[order] = _runs(part) + max(
                (upto[n] for n in self._feeders(part)), default=0
            )
        onward: dict[int, int] = {}
        for order in reversed(self._kernels):
            later = (_runs(x) + onward[site(x).order] for x in self._readers[order])
            onward[order] = max(later, default=0)
        return {order: upto[order] + onward[order] for order in upto}

    def stack_length(self, part: Param) -> int:
        return self._lengths.get(site(part).order, 1)

    def is_guarded(self, part: Param) -> bool:
        """Whether a norm bounds what the part's branch adds to the stream."""
        return part.depth in self._guarded

    def ends_in_norm(self, part: Param) -> bool:
        return part.depth in self._ending_in_norm

    def tied_table(self, part: Param) -> Param | None:
        """The embedding that a weight is, under any path, if that is the head too."""
        return self._tied.get(site(part).order) if part.head else None

    def feeder(self, part: Param) -> Param | None:
        """The one kernel that a kernel reads, through a function or a norm."""
        feeders = self._feeders(part)
        is_alone = len(feeders) == 1 and site(part).sources in (("kernel",), ("norm",))
        return self._kernels[feeders[0]] if is_alone else None

    def reading(self, part: Param) -> Reading:
        """What a kernel keeps of the function that feeds it."""
        before = site(part).before
        if before is None or len(site(part).sources) != 1:
            return "whole"
        if _matrix(part)[0] < _FEWEST_UNITS:
            return "whole"
        if self._can_mirror(part):
            return "mirrored"
        return "centred" if symmetry_of(before).is_lifted else "whole"

    def _can_mirror(self, part: Param) -> bool:
        feeder = self.feeder(part)
        if feeder is None or part.head or self.stack_length(part) < VERY_DEEP:
            return False
        are_paired = _matrix(feeder)[1] == _matrix(part)[0]
        # A norm may stand before the activation, or after it.
        functions: list[Function | None]
        functions = [site(part).before, site(feeder).after]
        rectifies = any(f and symmetry_of(f).is_rectifier for f in functions)
        return are_paired and rectifies and feeder.groups == part.groups == 1

    def mirrors_outputs(self, part: Param) -> bool:
        readers = self._readers.get(site(part).order, [])
        return any(self.reading(reader) == "mirrored" for reader in readers)

    def _unit(self, part: Param) -> _Unit | None:
        """What a kernel reads, if that is like silu(a) * b, in a stack of several."""
        own, feeders = site(part), self._feeders(part)
        is_plain = own.sources == ("kernel", "kernel") and [*own.feeders] == feeders
        if not own.before or not is_plain or self.stack_length(part) < _GATED_DEEP:
            return None
        if part.residual or not is_product(own.before):
            return None
        if len(feeders) == 2:
            makers = [(order, 0) for order in feeders]
        elif own.first_half is not None and _has_halves(self._kernels[feeders[0]]):
            makers = [(feeders[0], n ^ own.first_half) for n in range(2)]
        else:
            return None
        function, gate = own.before, gate_of(own.before)
        is_opened = not size_after(Ungated(function, gate), (1.0,))
        if is_opened:
            function = Opened(function, gate)
        value = Ungated(function, gate)
        is_shut = is_opened and makers[gate][0] not in self._biased
        if is_shut or not size_after(value, (1.0,)):
            return None
        layers = self.stack_length(part) - 1
        sizes = [min(critical_size(value, "whole", layers), layers**-0.5)] * 2
        sizes[gate] = _GATE_SIZE / layers
        return _Unit(
            function, tuple(sizes), makers, makers[gate] if is_opened else None
        )

    def _pieces(self, part: Param) -> Iterator[tuple[int, float, bool]]:
        """Each of a layer's pieces in a gated unit, its size, and if it is opened."""
        order = site(part).order
        for unit in filter(None, map(self._unit, self._readers.get(order, []))):
            for maker, size in zip(unit.makers, unit.sizes, strict=True):
                if maker[0] == order:
                    yield maker[1], size, maker == unit.opened

    def feeds_gated_unit(self, part: Param) -> bool:
        return any(self._pieces(part))

    def open_gates(self, part: Param) -> list[bool]:
        """For a bias, or for each of its halves: whether a signal needs it to be 1."""
        pieces = {piece: opens for piece, _, opens in self._pieces(part)}
        return [pieces[piece] for piece in sorted(pieces)]

    def before(self, part: Param) -> Function | None:
        """The function that feeds a kernel, with the biases that it will have."""
        unit = self._unit(part)
        return unit.function if unit else site(part).before

    def output_sizes(self, part: Param) -> list[float]:
        """The std at which the functions after a kernel keep the gradient's size.

        There are two where its halves make a gated unit.
        """
        sizes = {piece: size for piece, size, _ in self._pieces(part)} or {0: 1.0}
        for reader in self._readers.get(site(part).order, []):
            if (before := site(reader).before) and site(reader).sources == ("kernel",):
                layers = self.stack_length(reader) - 1
                most = critical_size(before, self.reading(reader), layers)
                sizes[0] = min(sizes[0], most)
            if site(reader).is_looped and reader is not part:
                sizes[0] = min(sizes[0], *self.output_sizes(reader))
        return [sizes[piece] for piece in sorted(sizes)]

    def source_sizes(self, part: Param) -> tuple[float, ...]:
        """The std of each array that the function before a kernel takes."""
        if unit := self._unit(part):
            return unit.sizes
        feeders = [self._kernels[order] for order in self._feeders(part)]
        if site(part).is_looped:
            feeders = [part]
        known = {
            "kernel": min((max(self.output_sizes(x)) for x in feeders), default=1.0),
            "embedding": self.embedding_size,
            "stream": self.stream_size,
        }
        return tuple(known.get(source, 1.0) for source in site(part).sources)
