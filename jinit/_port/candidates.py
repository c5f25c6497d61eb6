"""What each of our weights might be made of, the likeliest first.

Nothing here decides anything: a candidate counts only once the run agrees with it. Its
`cost` says how unlikely it is, which sets the order of the search.

- A kernel takes output features from the reference's kernels that had the same input.
- A vector that acts on a kernel's features takes the entries that act on theirs.
- Any other weight takes a tensor of its size, with the axes in any order.
"""

import dataclasses
import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from jinit._core.geometry import Shape
from jinit._port.comparing import axis_orders
from jinit._port.formula import Formula, concat, gathered, squeezed
from jinit._port.graph import Weight
from jinit._port.layers import LARGEST_VECTOR, KernelCall, VectorLink, WeightUsage

# Costs beside the likeliest candidate's 0. A swap among siblings is the usual surprise.
_SWAP, TIE, _OFFSET, _UNLIKELY = 1, 2, 4, 6
_MOST_FOR_A_KERNEL, _MOST_TENSORS = 400, 8

# The features of one of their calls, or the entries of one of their weights.
Taking: TypeAlias = tuple[KernelCall | Weight, np.ndarray | slice]
_EVERYTHING = slice(None)


class Sibling(NamedTuple):
    """A call in the reference whose input equals that of one of ours."""

    call: KernelCall
    order: np.ndarray | None  # their input feature for each of ours, if it is another


class FeatureSources(NamedTuple):
    """For each output feature of a kernel of ours, their call and its feature there."""

    calls: Sequence[KernelCall]
    which: np.ndarray
    features: np.ndarray


@dataclasses.dataclass(eq=False)
class Candidate:
    build: Callable[[], Formula] | None  # None: the weight keeps its own values
    cost: int = 0
    takes: Sequence[Taking] = ()
    sources: FeatureSources | None = None  # of a kernel
    follows_kernel: bool = False

    @functools.cached_property
    def formula(self) -> Formula | None:
        return None if self.build is None else self.build()


class Ledger:
    """Counts how often each feature and entry of the reference has been taken."""

    def __init__(self) -> None:
        self._counts: dict[KernelCall | Weight, np.ndarray] = {}

    def counts(self, owner: KernelCall | Weight) -> np.ndarray:
        if owner not in self._counts:
            if isinstance(owner, KernelCall):
                size = owner.width
            else:  # A large tensor is only ever taken whole.
                size = owner.array.size if owner.array.size <= LARGEST_VECTOR else 1
            self._counts[owner] = np.zeros(size, np.int32)
        return self._counts[owner]

    def add(self, candidate: Candidate, amount: int) -> None:
        for owner, places in candidate.takes:
            self.counts(owner)[places] += amount

    def is_touched(self, owner: KernelCall | Weight) -> bool:
        return owner in self._counts and bool(self._counts[owner].any())

    def is_used_up(self, owner: KernelCall | Weight) -> bool:
        return owner in self._counts and bool(self._counts[owner].all())

    def is_free(self, candidate: Candidate) -> bool:
        return not any(self.counts(owner)[at].any() for owner, at in candidate.takes)


# Kernels.


def parts_of(features: np.ndarray, cuts: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The largest cuts within these features, and what they leave. Empty if uncut."""
    parts, rest = [], features
    for cut in cuts:
        if len(cut) < len(features) and np.isin(cut, rest).all():
            parts.append(cut)
            rest = np.setdiff1d(rest, cut)
    if parts and len(rest):
        parts.append(rest)
    return sorted(parts, key=lambda part: part[0])


class _FeatureChoices:
    """The ways to fill a kernel's features from its siblings', numbered end to end."""

    def __init__(self, call: KernelCall, siblings: Sequence[KernelCall]) -> None:
        self._cuts = call.cuts
        self.starts = np.cumsum([0] + [sibling.width for sibling in siblings])
        self._pieces: list[np.ndarray] = []
        for start, sibling in zip(self.starts, siblings, strict=False):
            self._pieces.append(start + np.arange(sibling.width))
            self._pieces += [start + cut for cut in sibling.cuts]

    def sibling_of(self, features: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.starts, features, "right") - 1

    def fill(
        self, features: np.ndarray, is_free: np.ndarray, after: int = -1
    ) -> Iterator[tuple[np.ndarray, int]]:
        """Their features for these of ours, with a cost. `after` was taken last."""
        pieces = [piece for piece in self._pieces if is_free[piece].all()]
        fitting = [piece for piece in pieces if len(piece) == len(features)]
        # What continues the last piece is likelier than the first that is free.
        fitting.sort(key=lambda piece: piece[0] <= after)
        for rank, piece in enumerate(fitting):
            yield piece, _SWAP if rank else 0

        cost = _SWAP if fitting else 0
        parts = parts_of(features, self._cuts)
        if parts:
            order = np.argsort(np.concatenate(parts))
            for chosen, parts_cost in self._fill_parts(parts, is_free, after):
                yield np.concatenate(chosen)[order], cost + parts_cost
        if fitting or parts:
            cost = _UNLIKELY
        for rank, joined in enumerate(_joined(pieces, len(features))):
            yield joined, cost + min(rank, _SWAP)

    def _fill_parts(
        self, parts: Sequence[np.ndarray], is_free: np.ndarray, after: int
    ) -> Iterator[tuple[list[np.ndarray], int]]:
        if not parts:
            yield [], 0
            return
        for first, cost in self.fill(parts[0], is_free, after):
            still_free = is_free.copy()
            still_free[first] = False
            for rest, rest_cost in self._fill_parts(parts[1:], still_free, first[0]):
                yield [first, *rest], cost + rest_cost


def _joined(pieces: Sequence[np.ndarray], width: int) -> Iterator[np.ndarray]:
    """Runs of equal pieces that fill a width, as a layer for each head or expert do."""
    by_size = defaultdict(list)
    for piece in pieces:
        if len(piece) < width and width % len(piece) == 0:
            by_size[len(piece)].append(piece)
    for size, equals in by_size.items():
        count = width // size
        runs = len(equals) // count
        for run in range(runs):
            yield np.concatenate(equals[run::runs][:count])
        for run in range(runs):
            yield np.concatenate(equals[run * count : (run + 1) * count])


def kernel_candidates(
    call: KernelCall, siblings: Sequence[Sibling], ledger: Ledger
) -> list[Candidate]:
    """The ways to make a kernel from the features that its siblings have left."""
    if not siblings or call.layout is None or not call.layout.is_whole:
        return []

    # A layer that is begun is likelier to go on than another, and least likely is one
    # that was taken at another time step.
    def rank(sibling: Sibling) -> tuple[bool, bool]:
        is_begun = ledger.is_touched(sibling.call)
        return not is_begun, ledger.is_touched(sibling.call.weight)

    siblings = sorted(siblings, key=rank)
    calls = [sibling.call for sibling in siblings]
    choices = _FeatureChoices(call, calls)
    is_free = np.concatenate([ledger.counts(theirs) == 0 for theirs in calls])
    fills = choices.fill(np.arange(call.width), is_free)
    candidates: dict[bytes, Candidate] = {}
    for chosen, cost in itertools.islice(fills, _MOST_FOR_A_KERNEL):
        if chosen.tobytes() in candidates or np.bincount(chosen).max() > 1:
            continue
        which = choices.sibling_of(chosen)
        sources = FeatureSources(calls, which, chosen - choices.starts[which])
        takes: list[Taking] = []
        for number in np.unique(which):
            takes.append((calls[number], sources.features[which == number]))
            takes.append((calls[number].weight, _EVERYTHING))
        build = functools.partial(_kernel_formula, call, siblings, sources)
        candidates[chosen.tobytes()] = Candidate(build, cost, takes, sources)
    return sorted(candidates.values(), key=lambda candidate: candidate.cost)


def _kernel_formula(
    call: KernelCall, siblings: Sequence[Sibling], sources: FeatureSources
) -> Formula:
    matrices = []
    for theirs, order in siblings:
        assert theirs.layout is not None
        assert theirs.weight.formula is not None
        matrix = theirs.layout.to_matrix(theirs.weight.formula)
        matrices.append(matrix if order is None else matrix.take(order, 0))
    assert call.layout is not None
    return call.layout.to_stored(gathered(matrices, sources.which, sources.features, 1))


# Other weights.


class _ShiftedVector(NamedTuple):
    """One of their vectors, as the source of some of the entries of ours."""

    weight: Weight
    shift: float


class TensorFinder:
    """Finds the candidates for weights that no layer's input pairs."""

    def __init__(self, ours: WeightUsage, theirs: WeightUsage, ledger: Ledger) -> None:
        self._ours, self._theirs, self._ledger = ours, theirs, ledger
        self._by_size: dict[int, list[list[Weight]]] = defaultdict(list)
        # Tensors whose names differ in one number may fill a stack, as of experts.
        families = defaultdict(list)
        for weight in theirs.graph.weights:
            self._by_size[weight.array.size].append([weight])
            for number in re.finditer(r"(?<![^.])\d+(?![^.])", weight.name):
                around = weight.name[: number.start()], weight.name[number.end() :]
                families[around, weight.array.shape].append(weight)
        for family in families.values():
            if len(family) > 1:
                self._by_size[family[0].array.size * len(family)].append(family)

    def following(
        self, link: VectorLink, call: KernelCall, sources: FeatureSources
    ) -> list[Candidate]:
        """For a vector that acts on a kernel's features, those that act on theirs."""
        entries, features = np.unique(link.entries, return_index=True)
        features = features[entries >= 0]
        if len(features) != link.weight.array.size:
            return []
        candidates: list[Candidate] = []
        for rank in range(2):
            options = [True, False] if self._has_shifts(call, sources) else [True]
            for with_shifts in options:
                candidate = self._follower(
                    link.weight, call, features, sources, rank, with_shifts
                )
                if candidate is not None:
                    candidate.cost = TIE if candidates else 0
                    candidates.append(candidate)
        return candidates

    @staticmethod
    def _has_shifts(call: KernelCall, sources: FeatureSources) -> bool:
        return any(kernel.shifts.any() for kernel in (call, *sources.calls))

    def _follower(
        self,
        weight: Weight,
        call: KernelCall,
        features: np.ndarray,
        sources: FeatureSources,
        rank: int,
        with_shifts: bool,
    ) -> Candidate | None:
        """Gives each entry the free one of this rank that acts on the same feature."""
        use = self._ours.uses[weight]
        vectors: list[_ShiftedVector] = []
        which, entries = np.full((2, len(features)), -1)
        for number in np.unique(sources.which[features]):
            their_call = sources.calls[number]
            places = np.flatnonzero(sources.which[features] == number)
            their_features = sources.features[features[places]]
            shifts = np.zeros(len(places))
            if with_shifts and use.role == "add":
                shifts = (
                    their_call.shifts[their_features] - call.shifts[features[places]]
                )
            passed = np.zeros(len(places), int)
            for link in self._theirs.links(their_call):
                their_use = self._theirs.uses[link.weight]
                if their_use.role != use.role:
                    continue
                offered = link.entries[their_features]
                is_free = self._ledger.counts(link.weight)[offered] == 0
                is_offered = (offered >= 0) & is_free
                is_chosen = is_offered & (passed == rank)
                passed += is_offered
                for shift in np.unique(shifts[is_chosen]):
                    chosen = is_chosen & (shifts == shift)
                    source = _ShiftedVector(
                        link.weight, shift + their_use.offset - use.offset
                    )
                    if source not in vectors:
                        vectors.append(source)
                    which[places[chosen]] = vectors.index(source)
                    entries[places[chosen]] = offered[chosen]
        if which.min() < 0:
            return None

        def build() -> Formula:
            flat = []
            for vector, shift in vectors:
                assert vector.formula is not None
                flat.append(
                    vector.formula.reshaped((vector.array.size,)).shifted(shift)
                )
            return gathered(flat, which, entries, 0).reshaped(weight.array.shape)

        takes = [(vectors[n].weight, entries[which == n]) for n in range(len(vectors))]
        return Candidate(build, takes=takes, follows_kernel=True)

    def whole(
        self, weight: Weight, placed: Mapping[Weight, Candidate]
    ) -> list[Candidate]:
        """Their tensors of a weight's size, by how alike their use and place are."""
        use, shape = self._ours.uses[weight], weight.array.shape
        before = self._ours.call_before(use.step)
        their_calls: list[KernelCall | None] = [None]
        if before is not None and before.weight in placed:
            takes = placed[before.weight].takes
            their_calls = [call for call, _ in takes if isinstance(call, KernelCall)]

        ranked = []
        for family in self._by_size[weight.array.size]:
            first, their_use = family[0], self._theirs.uses.get(family[0])
            is_taken = any(map(self._ledger.is_touched, family))
            is_stack = len(family) > 1
            if is_stack and squeezed(shape)[0] != len(family):
                continue
            # Two of ours may share a tensor only if the reference uses it twice.
            if is_taken and len(first.array.readers) < 2:
                continue
            their_shape = squeezed((len(family), *first.array.shape))
            doubts = (
                is_taken,
                their_use is None or their_use.role != use.role,
                sorted(their_shape) != sorted(squeezed(shape)),
                their_use is None
                or self._theirs.call_before(their_use.step) not in their_calls,
            )
            ranked.append((doubts, their_use.step.number if their_use else 0, family))
        ranked.sort(key=lambda entry: entry[:2])

        candidates: list[Candidate] = []
        for doubts, _, family in ranked[:_MOST_TENSORS]:
            their_use = self._theirs.uses.get(family[0])
            shift = (their_use.offset if their_use else 0) - use.offset
            for formula in _arrangements(family, shape):
                cost = TIE if doubts == ranked[0][0] else _UNLIKELY
                build = functools.partial(formula.shifted, shift)
                takes = [(member, _EVERYTHING) for member in family]
                candidates.append(Candidate(build, cost if candidates else 0, takes))
        return candidates + self._same_parts(weight, _UNLIKELY if candidates else 0)

    def _same_parts(self, weight: Weight, cost: int) -> list[Candidate]:
        """For a slice of a leaf, the same slice of a tensor of the leaf's shape."""
        if weight.part_of is None:
            return []
        shape, (axis, start, stop) = weight.part_of
        candidates: list[Candidate] = []
        for theirs, *others in self._by_size[int(np.prod(shape))]:
            if not others and squeezed(theirs.array.shape) == squeezed(shape):
                assert theirs.formula is not None
                part = theirs.formula.reshaped(shape).take(np.arange(start, stop), axis)
                build = functools.partial(part.reshaped, weight.array.shape)
                candidates.append(Candidate(build, cost + (TIE if candidates else 0)))
        return candidates

    def has_opaque_tensor(self, weight: Weight) -> bool:
        """Whether a tensor that is no plain kernel in the reference may be this one."""
        our_shape = sorted(squeezed(weight.array.shape))
        for family in self._by_size[weight.array.size]:
            first = family[0]
            if first not in self._theirs.uses or self._ledger.is_touched(first):
                continue
            shape = sorted(squeezed((len(family), *first.array.shape)))
            is_stack = len(shape) == 3 and shape == our_shape
            is_matrix = len(shape) > 1 and len(family) == 1
            if is_stack or (is_matrix and first not in self._theirs.kernels):
                return True
        return False


def _arrangements(family: Sequence[Weight], shape: Shape) -> Iterator[Formula]:
    """A tensor, or a stack of several, with its axes in each order that may fit."""
    members = [member.formula for member in family if member.formula is not None]
    source = members[0]
    if len(members) > 1:
        source = concat([member.reshaped((1, *member.shape)) for member in members], 0)
    source = source.reshaped(squeezed(source.shape))
    orders = axis_orders(source.shape, squeezed(shape))
    for order in orders or itertools.permutations(range(len(source.shape))):
        yield source.transposed(order).reshaped(shape)


def with_offsets(candidates: Sequence[Candidate]) -> list[Candidate]:
    """For a scale: also 1 less and 1 more, which `x + x * scale` may call for."""
    more = []
    for shift in (-1, 1):
        for first in candidates[:1]:
            assert first.formula is not None
            build = functools.partial(first.formula.shifted, shift)
            more.append(dataclasses.replace(first, build=build, cost=_OFFSET))
    return [*candidates, *more]
