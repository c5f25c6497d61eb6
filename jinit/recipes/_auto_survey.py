"""What `auto` must know of a whole model before it can choose for one layer."""

import math

from jinit._core.geometry import Shape
from jinit._params.param import Param, site_of, spec_of
from jinit._params.site import Site
from jinit._rules.actions import Scope
from jinit._schemes.arranged import flax_shape
from jinit.recipes._auto_gains import (
    Function,
    Opened,
    Reading,
    critical_size,
    gate_of,
    slope_at_zero,
    symmetry_of,
)
from jinit.recipes._depth import branch_count

DEEP = 6  # kernels in a plain stack, from which they are orthogonal
VERY_DEEP = 10  # and from which the stack starts as a nearly linear map
HEAD_SIZE = 0.35  # the std of the first logits
_GATED_DEEP = 4  # a product of two signals squares every change of size
_FEWEST_UNITS = 4  # that can spare half of themselves, or their mean


def site(part: Param) -> Site:
    return site_of(part) or Site()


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


class Survey:
    """The model's plain stacks, its branches, and the size of its stream."""

    def __init__(self, scope: Scope) -> None:
        parts = sorted(scope.parts, key=lambda part: site(part).order)
        self._kernels = {
            site(part).order: part
            for part in parts
            if part.role == "kernel" and part.fan_in and site(part).before
        }
        self._readers: dict[int, list[Param]] = {order: [] for order in self._kernels}
        for part in self._kernels.values():
            for order in self._feeders(part):
                self._readers[order].append(part)
        self.has_kernels = any(part.role.endswith("kernel") for part in parts)
        self._lengths = self._stack_lengths()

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

    def _feeders(self, part: Param) -> list[int]:
        own = site(part)
        return [n for n in own.feeders if n in self._kernels and n < own.order]

    def _stack_lengths(self) -> dict[int, int]:
        """For each kernel, the most kernels in a row that it is one of."""
        upto: dict[int, int] = {}
        for order, part in self._kernels.items():
            upto[order] = 1 + max((upto[n] for n in self._feeders(part)), default=0)
        onward: dict[int, int] = {}
        for order in reversed(self._kernels):
            later = (1 + onward[site(part).order] for part in self._readers[order])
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

    def _is_deep_gated(self, part: Param) -> bool:
        """Whether a kernel reads a unit such as silu(a) * b, in a stack of several."""
        own = site(part)
        is_plain = len(self._feeders(part)) == len(own.feeders)
        is_deep = self.stack_length(part) >= _GATED_DEEP
        return own.sources == ("kernel", "kernel") and is_plain and is_deep

    def _gate(self, part: Param) -> int | None:
        """The `order` of the feeder that needs a bias of 1, for a signal to pass."""
        before, feeders = site(part).before, self._feeders(part)
        if before is None or not self._is_deep_gated(part) or len(feeders) != 2:
            return None
        if critical_size(before, "whole", 2, self.stack_length(part) - 1):
            return None
        gate = feeders[gate_of(before)]
        return gate if gate in self._biased else None

    def is_open_gate(self, part: Param) -> bool:
        order = site(part).order
        return any(self._gate(each) == order for each in self._readers.get(order, []))

    def before(self, part: Param) -> Function | None:
        """The function that feeds a kernel, with the biases that it will have."""
        before = site(part).before
        is_opened = before and self._gate(part) is not None
        return Opened(before, gate_of(before)) if before and is_opened else before

    def output_size(self, part: Param) -> float:
        """The std at which the functions after a kernel keep the gradient's size."""
        sizes = []
        for reader in self._readers.get(site(part).order, []):
            before, sources = self.before(reader), site(reader).sources
            if before and (sources == ("kernel",) or self._is_deep_gated(reader)):
                reading, layers = self.reading(reader), self.stack_length(reader) - 1
                sizes.append(critical_size(before, reading, len(sources), layers) or 1)
        return min(sizes, default=1.0)

    def source_sizes(self, part: Param) -> tuple[float, ...]:
        """The std of each array that the function before a kernel takes."""
        feeders = [self._kernels[order] for order in self._feeders(part)]
        known = {
            "kernel": min(map(self.output_size, feeders), default=1.0),
            "embedding": self.embedding_size,
            "stream": self.stream_size,
        }
        return tuple(known.get(source, 1.0) for source in site(part).sources)
