"""What each weight of the JAX model might be made of, the likeliest first.

"Ours" is the JAX model's, and "theirs" the PyTorch reference's. Nothing here decides
anything: a candidate counts only once the run agrees with it. Its `cost` says how
unlikely it is, which sets the order of the search.

- A kernel takes output features from its *siblings*: their kernels with the same input.
- A vector that acts on a kernel's features takes the entries that act on theirs.
- Any other weight takes a tensor of its size, with the axes in any order.
"""

import dataclasses
import functools
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from jinit._core.geometry import Shape
from jinit._port.comparing import axis_orders
from jinit._port.formula import TensorFormula, concat, gathered, squeezed
from jinit._port.graph import GraphWeight
from jinit._port.layers import (
    LARGEST_VECTOR,
    KernelCall,
    Sibling,
    VectorLink,
    WeightUsage,
)

# Costs beside the likeliest candidate's 0. A swap among siblings is the usual surprise.
_SWAP, TIE, OFFSET, _UNLIKELY = 1, 2, 4, 6
_MOST_FOR_A_KERNEL, _MOST_TENSORS = 400, 8

# Some features of one of their calls, or some entries of one of their weights.
Taking: TypeAlias = tuple[KernelCall | GraphWeight, np.ndarray | slice]
_EVERYTHING = slice(None)


class FeatureSources(NamedTuple):
    """Output feature n of our `call` is `features[n]` of `siblings[which[n]]`."""

    call: KernelCall
    siblings: Sequence[Sibling]
    which: np.ndarray
    features: np.ndarray

    def formula(self) -> TensorFormula:
        """Our stored kernel, gathered from the columns of the siblings' matrices."""
        matrices = []
        for theirs, order in self.siblings:
            assert theirs.layout is not None
            matrix = theirs.layout.to_matrix(theirs.weight.formula)
            matrices.append(matrix if order is None else matrix.take(order, 0))
        assert self.call.layout is not None
        return self.call.layout.to_stored(
            gathered(matrices, self.which, self.features, 1)
        )


@dataclasses.dataclass(eq=False)
class Candidate:
    """One way to fill a weight. Without a formula, it keeps its initial values."""

    given_formula: TensorFormula | None = None
    cost: int = 0
    takes: Sequence[Taking] = ()  # what it uses up of the reference
    sources: FeatureSources | None = None  # a kernel has these, and no given formula
    follows_kernel: bool = False  # a vector that its kernel's sources have chosen

    @functools.cached_property
    def formula(self) -> TensorFormula | None:
        """A kernel's is built only on demand, as most of its candidates go untried."""
        return self.sources.formula() if self.sources else self.given_formula

    @property
    def text(self) -> str | None:
        """Its formula's text, by which equal candidates are recognized."""
        return self.formula.text if self.formula else None


UNPLACED = Candidate()  # stands in for the candidate of a weight that has none yet


class Ledger:
    """The candidates in place, and how often they take each part of the reference."""

    def __init__(self) -> None:
        self.placed: dict[GraphWeight, Candidate] = {}
        self._counts: dict[KernelCall | GraphWeight, np.ndarray] = {}

    def candidate_of(self, weight: GraphWeight) -> Candidate:
        return self.placed.get(weight, UNPLACED)

    def put(self, weight: GraphWeight, candidate: Candidate) -> None:
        """Places a candidate for a weight that has none."""
        self.placed[weight] = candidate
        for owner, places in candidate.takes:
            self.counts(owner)[places] += 1

    def lift(self, weight: GraphWeight) -> Candidate:
        """Removes a weight's candidate, and returns it."""
        candidate = self.placed.pop(weight, UNPLACED)
        for owner, places in candidate.takes:
            self.counts(owner)[places] -= 1
        return candidate

    def counts(self, owner: KernelCall | GraphWeight) -> np.ndarray:
        """How often each feature of a call, or each entry of a weight, is taken."""
        if owner not in self._counts:
            if isinstance(owner, KernelCall):
                size = owner.width
            else:  # A large tensor is only ever taken whole.
                size = owner.array.size if owner.array.size <= LARGEST_VECTOR else 1
            self._counts[owner] = np.zeros(size, np.int32)
        return self._counts[owner]

    def is_touched(self, owner: KernelCall | GraphWeight) -> bool:
        """Whether any of its features or entries is taken."""
        return owner in self._counts and bool(self._counts[owner].any())

    def is_used_up(self, owner: KernelCall | GraphWeight) -> bool:
        """Whether all of them are."""
        return owner in self._counts and bool(self._counts[owner].all())

    def is_free(self, candidate: Candidate) -> bool:
        """Whether nothing that a candidate would take is taken."""
        return not any(self.counts(owner)[at].any() for owner, at in candidate.takes)


# Kernels.


def parts_of(features: np.ndarray, cuts: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The largest cuts within these features, and what they leave. Empty if uncut.

    A cut is a set of features that the model slices out. `cuts` has the largest first.
    """
    parts, rest = [], features
    for cut in cuts:
        if len(cut) < len(features) and np.isin(cut, rest).all():
            parts.append(cut)
            rest = np.setdiff1d(rest, cut)
    if parts and len(rest):
        parts.append(rest)
    return sorted(parts, key=lambda part: part[0])


class _FeatureChoices:
    """The ways to fill a kernel's features from its siblings', numbered end to end.

    They are taken in *pieces*: a sibling's features, or some that its model cuts out.
    """

    def __init__(self, call: KernelCall, siblings: Sequence[KernelCall]) -> None:
        self._cuts = call.cuts
        self.starts = np.cumsum([0] + [sibling.width for sibling in siblings])
        self._pieces: list[np.ndarray] = []
        for start, sibling in zip(self.starts, siblings, strict=False):
            self._pieces.append(start + np.arange(sibling.width))
            self._pieces += [start + cut for cut in sibling.cuts]

    def fill(
        self, features: np.ndarray, is_free: np.ndarray, after: int = -1
    ) -> Iterator[tuple[np.ndarray, int]]:
        """Yields their features for these of ours, with a cost.

        They are one piece, a piece for each of our cuts, or several equal pieces.
        `after` is the first feature of the piece that was taken last.
        """
        pieces = [piece for piece in self._pieces if is_free[piece].all()]
        fitting = [piece for piece in pieces if len(piece) == len(features)]
        # What continues the last piece is likelier than the first that is free.
        fitting.sort(key=lambda piece: piece[0] <= after)
        for rank, piece in enumerate(fitting):
            yield piece, min(rank, _SWAP)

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
        """Yields their features for each part, none taken twice, with the cost."""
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
    for size in dict.fromkeys(map(len, pieces)):
        if size < width and width % size == 0:
            equals = [piece for piece in pieces if len(piece) == size]
            count = width // size
            runs = len(equals) // count
            for run in range(runs):  # as in q, k, v, q, k, v
                yield np.concatenate(equals[run::runs][:count])
            for run in range(runs):  # as in q, q, k, k, v, v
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
        which = np.searchsorted(choices.starts, chosen, "right") - 1
        sources = FeatureSources(call, siblings, which, chosen - choices.starts[which])
        takes: list[Taking] = []
        for number in np.unique(which):
            takes.append((calls[number], sources.features[which == number]))
            takes.append((calls[number].weight, _EVERYTHING))
        candidates[chosen.tobytes()] = Candidate(None, cost, takes, sources)
    return sorted(candidates.values(), key=lambda candidate: candidate.cost)


# Other weights.

# One of their tensors, or several whose names differ in one number, as experts' do.
_Family: TypeAlias = list[GraphWeight]


def _shape_of(family: _Family) -> Shape:
    """The shape of these tensors in a stack, without its axes of size 1."""
    return squeezed((len(family), *family[0].array.shape))


class TensorFinder:
    """Finds the candidates for weights that no layer's input pairs."""

    def __init__(self, ours: WeightUsage, theirs: WeightUsage, ledger: Ledger) -> None:
        self._ours, self._theirs, self._ledger = ours, theirs, ledger
        self._by_size: dict[int, list[_Family]] = defaultdict(list)
        families = defaultdict(list)
        for weight in theirs.graph.weights:
            self._by_size[weight.array.size].append([weight])
            for number in re.finditer(r"(?<![^.])\d+(?![^.])", weight.name):
                around = weight.name[: number.start()], weight.name[number.end() :]
                families[around, weight.array.shape].append(weight)
        for family in families.values():
            if len(family) > 1:
                self._by_size[math.prod(_shape_of(family))].append(family)

    def following(self, link: VectorLink, sources: FeatureSources) -> list[Candidate]:
        """For a vector that acts on a kernel's features, those that act on theirs."""
        entries, features = np.unique(link.entries, return_index=True)
        features = features[entries >= 0]
        if len(features) != link.weight.array.size:
            return []
        calls = [sources.call, *(sibling.call for sibling in sources.siblings)]
        has_shifts = any(call.shifts.any() for call in calls)
        shift_options = [True, False] if has_shifts else [True]
        candidates: list[Candidate] = []
        for rank, with_shifts in itertools.product(range(2), shift_options):
            candidate = self._follower(
                link.weight, features, sources, rank, with_shifts
            )
            if candidate is not None:
                candidate.cost = TIE if candidates else 0
                candidates.append(candidate)
        return candidates

    def _follower(
        self,
        weight: GraphWeight,
        features: np.ndarray,
        sources: FeatureSources,
        rank: int,
        with_shifts: bool,
    ) -> Candidate | None:
        """Gives each entry of a vector one of theirs that acts on the same feature.

        Args:
            weight: Our vector.
            features: For each of its entries, our kernel's feature that it acts on.
            sources: Where that kernel's features come from.
            rank: 0 takes their nearest free entry with the same role, and 1 the next.
            with_shifts: Lets a bias make up for constants that only one side adds.
        """
        use = self._ours.uses[weight]
        # Each of their vectors, with what is added to it, gets a number for `which`.
        numbers: dict[tuple[GraphWeight, float], int] = {}
        which, entries = np.full((2, len(features)), -1)
        for sibling in np.unique(sources.which[features]):
            their_call = sources.siblings[sibling].call
            places = np.flatnonzero(sources.which[features] == sibling)
            their_features = sources.features[features[places]]
            shifts = np.zeros(len(places))
            if with_shifts and use.role == "add":
                our_shifts = sources.call.shifts[features[places]]
                shifts = their_call.shifts[their_features] - our_shifts
            passed = np.zeros(len(places), int)
            for link in self._theirs.links(their_call):
                their_use = self._theirs.uses[link.weight]
                if their_use.role != use.role:
                    continue
                offered = link.entries[their_features]
                is_free = self._ledger.counts(link.weight)[offered] == 0
                is_offered = (offered >= 0) & is_free
                is_chosen = is_offered & (passed == rank)
                passed[is_offered] += 1
                for shift in np.unique(shifts[is_chosen]):
                    chosen = is_chosen & (shifts == shift)
                    source = (link.weight, shift + their_use.offset - use.offset)
                    which[places[chosen]] = numbers.setdefault(source, len(numbers))
                    entries[places[chosen]] = offered[chosen]
        if which.min() < 0:
            return None

        flat, takes = [], []
        for (vector, shift), number in numbers.items():
            flat.append(vector.formula.reshaped((vector.array.size,)).shifted(shift))
            takes.append((vector, entries[which == number]))
        formula = gathered(flat, which, entries, 0).reshaped(weight.array.shape)
        return Candidate(formula, takes=takes, follows_kernel=True)

    def whole(self, weight: GraphWeight) -> list[Candidate]:
        """Their tensors of a weight's size, the most alike in use and place first."""
        use, shape = self._ours.uses[weight], squeezed(weight.array.shape)
        # The calls of theirs that match the last kernel before this weight.
        before = self._ours.call_before(use.step)
        their_calls: list[KernelCall | None] = [None]
        if before is not None and before.weight in self._ledger.placed:
            takes = self._ledger.placed[before.weight].takes
            their_calls = [call for call, _ in takes if isinstance(call, KernelCall)]

        ranked = []
        for family in self._by_size[weight.array.size]:
            their_use = self._theirs.uses.get(family[0])
            is_taken = any(map(self._ledger.is_touched, family))
            # Two of ours may share a tensor only if the reference uses it twice.
            is_spent = is_taken and len(family[0].array.readers) < 2
            if is_spent or (len(family) > 1 and shape[0] != len(family)):
                continue
            doubts = (
                is_taken,
                their_use is None or their_use.role != use.role,
                sorted(_shape_of(family)) != sorted(shape),
                their_use is None
                or self._theirs.call_before(their_use.step) not in their_calls,
            )
            step_number = their_use.step.number if their_use else 0
            their_offset = their_use.offset if their_use else 0
            ranked.append((doubts, step_number, their_offset - use.offset, family))
        ranked.sort(key=lambda entry: entry[:2])

        candidates: list[Candidate] = []
        for doubts, _, shift, family in ranked[:_MOST_TENSORS]:
            takes = [(member, _EVERYTHING) for member in family]
            later_cost = TIE if doubts == ranked[0][0] else _UNLIKELY
            for formula in _arrangements(family, weight.array.shape):
                cost = later_cost if candidates else 0
                candidates.append(Candidate(formula.shifted(shift), cost, takes))
        return candidates + self._same_parts(weight, _UNLIKELY if candidates else 0)

    def _same_parts(self, weight: GraphWeight, cost: int) -> list[Candidate]:
        """For a slice of a leaf, the same slice of a tensor of the leaf's shape."""
        if weight.part_of is None:
            return []
        shape, (axis, start, stop) = weight.part_of
        candidates: list[Candidate] = []
        for theirs, *others in self._by_size[math.prod(shape)]:
            if not others and squeezed(theirs.array.shape) == squeezed(shape):
                part = theirs.formula.reshaped(shape).take(np.arange(start, stop), axis)
                formula = part.reshaped(weight.array.shape)
                candidates.append(
                    Candidate(formula, cost + TIE if candidates else cost)
                )
        return candidates

    def has_opaque_tensor(self, weight: GraphWeight) -> bool:
        """Whether a free tensor that is no plain kernel of theirs may be this one."""
        our_shape = sorted(squeezed(weight.array.shape))
        for family in self._by_size[weight.array.size]:
            first, shape = family[0], sorted(_shape_of(family))
            is_free = first in self._theirs.uses and not self._ledger.is_touched(first)
            is_stack = len(shape) == 3 and shape == our_shape
            is_matrix = len(shape) > 1 and len(family) == 1
            if is_free and (
                is_stack or (is_matrix and first not in self._theirs.kernels)
            ):
                return True
        return False


def _arrangements(family: _Family, shape: Shape) -> Iterator[TensorFormula]:
    """A tensor, or a stack of several, with its axes in each order that may fit."""
    rows = [member.formula.reshaped((1, *member.array.shape)) for member in family]
    source = concat(rows, 0).reshaped(_shape_of(family))
    for order in axis_orders(source.shape, squeezed(shape)):
        yield source.transposed(order).reshaped(shape)
