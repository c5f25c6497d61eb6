"""Leftover layers on either side, with those that repeat from block to block as one."""

import dataclasses
import functools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from jinit._checkpoints.names import Place, Run
from jinit._checkpoints.suggestions.words import running_order, words_of
from jinit._core.geometry import Shape

_NUMBERED = re.compile(r"(.*?)(\d+)")


@dataclasses.dataclass(frozen=True, eq=False)
class Layer:
    """A layer, or a lone tensor, under the name by which a rename would reach it."""

    run: Run
    sizes: Shape  # of its main tensor, the outputs first
    bias: int | None = None
    kind: str = ""  # only layers of one kind can pair: "cell", or "" for the rest
    has_statistics: bool = False
    # Of ours only:
    aliases: tuple[Run, ...] = ()  # every name that reaches it
    place: Place = ()  # in its stack
    stack_at: int = 0  # after how many segments that place is best written
    words: frozenset[str] = frozenset()  # what the computation says
    depth: int | None = None

    @functools.cached_property
    def outline(self) -> tuple[str, Shape]:
        return self.kind, tuple(sorted(size for size in self.sizes if size > 1))


@dataclasses.dataclass(frozen=True, eq=False)
class Family:
    members: Sequence[Layer]  # in the order of their numbers
    head: int  # how many segments reach to the last number that counts repeats
    block: Run  # the pattern of what holds it
    block_size: int = 0  # how many families that holds

    @property
    def first(self) -> Layer:
        return self.members[0]

    @functools.cached_property
    def words(self) -> frozenset[str]:
        return words_of(self.first.run) | self.first.words


def stem_and_number(segment: str) -> tuple[str, int | None]:
    found = _NUMBERED.fullmatch(segment)
    return (found[1], int(found[2])) if found else (segment, None)


def patterns(
    runs: Iterable[Run], *, nested: bool, to_the_end: bool = False
) -> dict[Run, Run]:
    """Each run with a * for the numbers that count repeats: of alike sublayers."""
    found = {run: run for run in runs}
    for depth in range(max(map(len, found), default=0)):
        below: dict[Run, dict[int, set[Run]]] = defaultdict(lambda: defaultdict(set))
        numbered = {}
        for run, pattern in found.items():
            stem, number = stem_and_number("".join(run[depth : depth + 1]))
            is_free = nested or pattern == run
            if number is not None and is_free and (to_the_end or depth + 1 < len(run)):
                numbered[run] = (*pattern[:depth], f"{stem}*")
                below[numbered[run]][number].add(run[depth + 1 :])
        repeats = {
            start
            for start, each in below.items()
            if len(each) > 1
            and 2 * len(set.intersection(*each.values()))
            >= min(map(len, each.values()))
        }
        for run, start in numbered.items():
            if start in repeats:
                found[run] = (*start, *run[depth + 1 :])
    return found


def families(layers: Iterable[Layer], by_run: dict[Run, Run] | None) -> list[Family]:
    """In running order. Without patterns, each layer stands alone."""
    alike: dict[object, list[Layer]] = defaultdict(list)
    for layer in layers:
        alike[layer if by_run is None else (by_run[layer.run], layer.kind)].append(
            layer
        )
    found = []
    for members in alike.values():
        members.sort(key=lambda each: (running_order(each.run), each.place))
        run = members[0].run
        pattern = run if by_run is None else by_run[run]
        head = max((n + 1 for n, s in enumerate(pattern) if s.endswith("*")), default=0)
        found.append(Family(members, head, pattern[: head or -1]))
    sizes = Counter(f.block[:n] for f in found for n in range(len(f.block) + 1))
    found = [dataclasses.replace(f, block_size=sizes[f.block]) for f in found]
    return sorted(found, key=lambda f: (f.first.place, running_order(f.first.run)))
