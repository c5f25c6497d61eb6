"""A short `rename=` that takes each of some names to where it should go."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from jinit._checkpoints.names import Key, Renames, Run, key_of, renamed
from jinit._checkpoints.suggestions.families import Layer, stem_and_number
from jinit._checkpoints.suggestions.pairing import Pair

_Rule: TypeAlias = tuple[Run, tuple[Run, ...]]
_MOST_SHORTENED = 5000  # goals, beyond which a long answer is better than a slow one


@dataclasses.dataclass(frozen=True, eq=False)
class Goal:
    """Where a layer of the source should go. Its leaves' names may follow `run`."""

    run: Run
    results: tuple[Run, ...]
    keys: Sequence[frozenset[Key]]  # for each result, all that are as good
    leaf: Run = ()

    def is_met(self, renames: Renames) -> bool:
        found = renamed(self.run + self.leaf, renames)
        return len(found) == len(self.keys) and all(
            key_of(run) in keys for run, keys in zip(found, self.keys, strict=True)
        )


def _written(layer: Layer) -> Run:
    at = layer.stack_at
    return (*layer.run[:at], *map(str, layer.place), *layer.run[at:])


def _keys(layer: Layer) -> frozenset[Key]:
    keys = [key_of(each) for each in layer.aliases]
    if not layer.place:
        return frozenset(keys)
    return frozenset(
        (*key[:n], *layer.place, *key[n:]) for key in keys for n in range(len(key) + 1)
    )


def _without_number(old: Run, new: tuple[Run, ...]) -> _Rule | None:
    """The same rule for every number, if both sides end with one and the same."""
    if len(old) < 2 or not old[-1].isdecimal() or not all(new):
        return None
    ends = [stem_and_number(each[-1]) for each in new]
    if any(number != int(old[-1]) for _, number in ends):
        return None
    stems = (tuple(filter(None, [stem.rstrip("_")])) for stem, _ in ends)
    return old[:-1], tuple(a[:-1] + b for a, b in zip(new, stems, strict=True))


def _levels(run: Run) -> list[Run]:
    """The run, cut after each number."""
    ends = [n + 1 for n, each in enumerate(run[:-1]) if each[-1].isdecimal()]
    return [run[a:b] for a, b in itertools.pairwise((0, *ends, len(run)))]


def _for_blocks(old: Run, new: Run) -> list[_Rule]:
    """Blocks within blocks, such as experts, take one rule for each level."""
    theirs, ours = _levels(old), _levels(new)
    rules = [_without_number(a, (b,)) for a, b in zip(theirs, ours, strict=False)]
    if len(theirs) == len(ours) and all(rules):
        return list(filter(None, rules))
    return [_without_number(old, (new,)) or (old, (new,))]


def _steps(pair: Pair) -> Iterator[tuple[Goal, list[_Rule]]]:
    """For each member: its goal, and rules for its block and for the rest of it."""
    members = zip(pair.theirs.members, *(f.members for f in pair.ours), strict=False)
    for theirs, *ours in members:
        results = tuple(map(_written, ours))
        goal = Goal(theirs.run, results, [_keys(each) for each in ours])
        head, our_head = pair.theirs.head, pair.ours[0].head
        if ours[0].place:
            our_head = max(our_head, ours[0].stack_at) + len(ours[0].place)
        if not our_head or not 0 < head < len(theirs.run):
            whole = (theirs.run, results)
            yield goal, [_without_number(*whole) or whole]
            continue
        rest = (theirs.run[head:], tuple(each[our_head:] for each in results))
        yield goal, [*_for_blocks(theirs.run[:head], results[0][:our_head]), rest]


def _shared(runs: Sequence[Run]) -> int:
    """With how many equal segments they all start."""
    columns = zip(*runs, strict=False)
    return sum(1 for _ in itertools.takewhile(lambda each: len({*each}) == 1, columns))


def _shorter(old: Run, new: tuple[Run, ...]) -> Iterator[_Rule | None]:
    """What a rule might be replaced by, the shortest first. None is no rule."""
    yield None
    starts = range(_shared([old, *new]) + 1)
    ends = range(_shared([each[::-1] for each in (old, *new)]) + 1)
    for start, end in sorted(itertools.product(starts, ends), key=sum, reverse=True):
        if 0 < start + end < len(old) and start + end <= min(map(len, new)):
            cut = (each[start : len(each) - end] for each in new)
            yield old[start : len(old) - end], tuple(cut)
    if rule := _without_number(old, new):
        yield rule


def _shortened(
    renames: dict[Run, tuple[Run, ...]], goals: Sequence[Goal], given: Renames
) -> dict[Run, tuple[Run, ...]]:
    for old in sorted(renames, key=len, reverse=True):
        if given.get(old) == renames[old]:
            continue
        for rule in _shorter(old, renames[old]):
            if rule and renames.get(rule[0], rule[1]) != rule[1]:
                continue
            items = (rule if each[0] == old else each for each in renames.items())
            trial = dict(filter(None, items))
            segment = (rule[0] if rule else old)[0]
            if all(g.is_met(trial) for g in goals if segment in g.run + g.leaf):
                renames = trial
                break
    return renames


def renames_for(
    pairs: Sequence[Pair], settled: Sequence[Goal], given: Renames
) -> dict[Run, tuple[Run, ...]]:
    """`given`, changed so as to join the pairs, and to keep what is `settled`."""
    goals, renames = list(settled), dict(given)
    proposed: dict[Run, list[tuple[Run, ...]]] = {}
    for goal, rules in itertools.chain.from_iterable(map(_steps, pairs)):
        goals.append(goal)
        for old, new in rules:
            proposed.setdefault(old, []).append(new)
    for old, options in proposed.items():
        renames[old] = max(dict.fromkeys(options), key=options.count)
    # A rule for a whole name beats all others there, but may disturb longer names.
    spelled_out: set[Goal] = set()
    while failing := [
        g for g in goals if g not in spelled_out and not g.is_met(renames)
    ]:
        renames |= {goal.run: goal.results for goal in failing}
        spelled_out.update(failing)
    goals = [each for each in goals if each.is_met(renames)]
    while len(goals) <= _MOST_SHORTENED:
        shorter = _shortened(renames, goals, given)
        if shorter == renames:
            break
        renames = shorter
    return renames
