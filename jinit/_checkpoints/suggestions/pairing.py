"""Guesses which leftover of the source is which of ours: by shape, name and order."""

import dataclasses
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jinit._checkpoints.names import Run
from jinit._checkpoints.suggestions.families import Family, Layer, families, patterns
from jinit._checkpoints.suggestions.words import likeness, spelled_alike

_IMPOSSIBLE = -1e6
MOST_COMPARISONS = 10**6  # of each with each, beyond which they take too long
_FUSED = (("query", "key", "value"), ("gate", "up"))

_Fits = Callable[[Family, Family], bool]
_Patterns = dict[Run, Run] | None


@dataclasses.dataclass(frozen=True)
class Pair:
    theirs: Family
    ours: Sequence[Family]  # several, for a fused tensor
    is_by_order: bool = False  # names and shapes would allow another pairing


def _same_shapes(theirs: Family, ours: Family) -> bool:
    pairs = zip(theirs.members, ours.members, strict=False)
    return all(a.outline == b.outline for a, b in pairs)


def _same(theirs: Family, ours: Family) -> bool:
    return len(theirs.members) == len(ours.members) and _same_shapes(theirs, ours)


def _of_other_depth(
    their_layers: Sequence[Layer], our_layers: Sequence[Layer]
) -> _Fits:
    """With as many layers of a shape on both sides, only the blocks may differ."""
    surplus = Counter(each.outline for each in their_layers)
    surplus.subtract(each.outline for each in our_layers)

    def fits(theirs: Family, ours: Family) -> bool:
        both_repeat = min(len(theirs.members), len(ours.members)) > 1
        is_named_alike = likeness(theirs.words, ours.words) >= 0.5
        is_uneven = surplus[theirs.first.outline] != 0
        is_likely = both_repeat or (is_named_alike and is_uneven)
        return is_likely and _same_shapes(theirs, ours)

    return fits


def _of_other_size(adapts: bool) -> _Fits:
    def fits(theirs: Family, ours: Family) -> bool:
        (kind, sizes), (our_kind, our_sizes) = theirs.first.outline, ours.first.outline
        repeats = {len(each.members) > 1 for each in (theirs, ours)}
        is_alike = kind == our_kind and len(repeats) == 1
        if adapts:
            return is_alike and min(len(sizes), 3) == min(len(our_sizes), 3)
        is_named_alike = likeness(theirs.words, ours.words) >= 0.5
        return is_alike and is_named_alike and len(sizes) == len(our_sizes)

    return fits


def _evidence(theirs: Family, ours: Family) -> float:
    a, b = theirs.first, ours.first
    score = 4 * likeness(theirs.words, ours.words)
    score += spelled_alike(a.run[-1:], b.run[-1:]) / 4
    score += 2 * (a.bias == b.bias) + 2 * ((a.bias is None) == (b.bias is None))
    # An encoder's block goes with an encoder's, whatever they are called.
    fewer, more = sorted((theirs.block_size, ours.block_size))
    score += 3 * fewer / more
    return score + (a.sizes == b.sizes) + (a.has_statistics == b.has_statistics)


def _in_several_blocks(some: Sequence[Family]) -> set[object]:
    homes = {(each.first.outline, each.block) for each in some}
    counts = Counter(outline for outline, _ in homes)
    return {outline for outline, count in counts.items() if count > 1}


def _places(some: Sequence[Family], by_block: set[object]) -> list[float]:
    """Where each comes, from 0 to 1, among those that its shape can't tell it from."""
    rivals: dict[object, list[Family]] = defaultdict(list)
    for family in some:
        block = family.block if family.first.outline in by_block else ()
        rivals[family.first.outline, len(family.members), block].append(family)
    places: dict[Family, float] = {}
    for own in rivals.values():
        if all(each.first.depth is not None for each in own):
            own.sort(key=lambda each: each.first.depth or 0)
        places |= {each: (n + 0.5) / len(own) for n, each in enumerate(own)}
    return [places[each] for each in some]


def _assigned(
    theirs: Sequence[Family], ours: Sequence[Family], fits: _Fits
) -> Iterator[Pair]:
    from scipy.optimize import linear_sum_assignment

    if not theirs or not ours or len(theirs) * len(ours) > MOST_COMPARISONS:
        return
    evidence = np.array(
        [[_evidence(a, b) if fits(a, b) else _IMPOSSIBLE for b in ours] for a in theirs]
    )
    disorder = sum(
        np.subtract.outer(_places(theirs, each), _places(ours, each)) ** 2
        for each in (set(), _in_several_blocks(theirs) & _in_several_blocks(ours))
    )
    rows, columns = linear_sum_assignment(evidence - disorder, maximize=True)
    unchosen = np.delete(evidence, rows, 0).max(0, initial=_IMPOSSIBLE)
    chosen = evidence[np.ix_(rows, columns)]
    # What the evidence would lose if two pairs swapped their partners.
    losses = np.add.outer(chosen.diagonal(), chosen.diagonal()) - chosen - chosen.T
    is_real = chosen.diagonal() > _IMPOSSIBLE
    for n, (row, column) in enumerate(zip(rows, columns, strict=True)):
        if is_real[n]:
            is_by_order = ((losses[n] < 1) & is_real).sum() > 1
            is_by_order |= evidence[row, column] - unchosen[column] < 0.5
            yield Pair(theirs[row], [ours[column]], bool(is_by_order))


def _fused_groups(ours: Sequence[Family]) -> Iterator[list[Family]]:
    by_module: dict[Run, list[Family]] = defaultdict(list)
    for family in ours:
        by_module[family.first.run[:-1]].append(family)
    for siblings in by_module.values():
        for words in _FUSED:
            group = [
                [each for each in siblings if word in each.words] for word in words
            ]
            if words == ("gate", "up") and len(group[1]) == 2:
                group = [group[1][:1], group[1][1:]]  # the computation calls both "up"
            if all(len(each) == 1 for each in group) and group[0] != group[1]:
                yield [each[0] for each in group]


def _fused(theirs: Sequence[Family], ours: Sequence[Family]) -> Iterator[Pair]:
    free = list(theirs)
    for group in _fused_groups(ours):
        first, width = group[0].first, sum(sum(f.first.sizes[:1]) for f in group)
        whole = dataclasses.replace(first, sizes=(width, *first.sizes[1:]))
        words = frozenset.intersection(*(each.words for each in group))
        own_words = group[0].words - words
        if any(_same(each, group[0]) and each.words & own_words for each in free):
            continue
        fitting = [
            each
            for each in free
            if each.first.outline == whole.outline
            and (len(each.members) > 1) == (len(group[0].members) > 1)
            and each.first.bias in (None, width)
            and likeness(each.words, words) >= 0
        ]
        if fitting:
            best = max(fitting, key=lambda each: likeness(each.words, words))
            free.remove(best)
            yield Pair(best, group)


def _surest(
    theirs: Sequence[Layer], ours: Sequence[Layer], both: Sequence[_Patterns]
) -> list[Pair]:
    a, b = families(theirs, both[0]), families(ours, both[1])
    pairs = list(_fused(a, b))
    done = {family for pair in pairs for family in (pair.theirs, *pair.ours)}
    a, b = ([each for each in side if each not in done] for side in (a, b))
    return [*pairs, *_assigned(a, b, _same)]


def _readings(runs: Sequence[Run]) -> list[_Patterns]:
    """A number within a block may count blocks again, or tell its parts apart."""
    flat, nested = (patterns(runs, nested=each) for each in (False, True))
    return [flat] if flat == nested else [flat, nested]


def paired(
    theirs: Sequence[Layer],
    ours: Sequence[Layer],
    their_runs: Sequence[Run],
    our_runs: Sequence[Run],
    adapts: bool,
) -> list[Pair]:
    """The runs are those of all layers, left over or not, and show what repeats."""
    runs = [
        [*their_runs, *(each.run for each in theirs)],
        [*our_runs, *(each.run for each in ours)],
    ]
    readings = itertools.product(*map(_readings, runs))
    pairs, both = max(
        ((_surest(theirs, ours, both), both) for both in readings),
        key=lambda each: (sum(len(p.theirs.members) for p in each[0]), -len(each[0])),
    )
    to_the_end = patterns(runs[0], nested=True, to_the_end=True)
    less_sure: list[tuple[Sequence[_Patterns], _Fits]] = [
        ((to_the_end, both[1]), _same),
        (both, _of_other_depth(theirs, ours)),
        ((None, None), _same),
        (both, _of_other_size(adapts)),
    ]
    for (their_patterns, our_patterns), fits in less_sure:
        done = {m for p in pairs for f in (p.theirs, *p.ours) for m in f.members}
        a = families((each for each in theirs if each not in done), their_patterns)
        b = families((each for each in ours if each not in done), our_patterns)
        pairs += _assigned(a, b, fits)
    return pairs
