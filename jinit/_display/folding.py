"""Numbered names: splitting and sorting them, and writing many as blocks/{0..11}/bias.

To fold names, start with a group for each. Then go through the places where a number
stands, from the last, and join the groups that differ only there. So a folded name
covers exactly the names that went into it.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

_DIGITS = re.compile(r"(\d+)")

# Names by their pieces: the texts at even places, and the digits or ranges at odd ones.
_NameGroups: TypeAlias = dict[tuple[str, ...], list[str]]


class NumberedName(NamedTuple):
    """A name as its numbers and the texts around them, of which there is one more."""

    texts: tuple[str, ...]
    numbers: tuple[int, ...]


def split_numbers(name: str) -> NumberedName:
    """Splits "h_3/fc1" into the texts ("h_", "/fc", "") and the numbers (3, 1)."""
    pieces = _DIGITS.split(name)
    return NumberedName(tuple(pieces[::2]), tuple(map(int, pieces[1::2])))


def pattern_of(name: str) -> str:
    """The name with # for each number."""
    return _DIGITS.sub("#", name)


def natural(name: str) -> list[tuple[str, int]]:
    """A sort key that puts layer_2 before layer_10."""
    texts, numbers = split_numbers(name)
    # No number follows the last text. With -1 there, "a" sorts before "a0".
    return list(zip(texts, (*numbers, -1), strict=True))


def ranges(numbers: Iterable[int]) -> str:
    """Numbers in short: "0..3,7" for runs, and "0,2..10" for even steps."""
    ordered = sorted(set(numbers))
    steps = {after - before for before, after in itertools.pairwise(ordered)}
    if len(ordered) > 3 and len(steps) == 1 and steps != {1}:
        return f"{ordered[0]},{ordered[1]}..{ordered[-1]}"
    present = set(ordered)
    starts = [number for number in ordered if number - 1 not in present]
    ends = [number for number in ordered if number + 1 not in present]
    runs = zip(starts, ends, strict=True)
    return ",".join(
        f"{start}..{end}" if start < end else f"{end}" for start, end in runs
    )


def _join_at(place: int, groups: _NameGroups) -> _NameGroups:
    """Joins the groups whose pieces differ only in the number at this place."""
    alike: dict[Any, dict[str, list[str]]] = defaultdict(dict)
    for pieces, names in groups.items():
        alike[pieces[:place], pieces[place + 1 :]][pieces[place]] = names
    joined = {}
    for (before, after), names_by_digits in alike.items():
        piece, *others = names_by_digits
        if others:
            piece = "{" + ranges(map(int, names_by_digits)) + "}"
        joined[*before, piece, *after] = list(
            itertools.chain(*names_by_digits.values())
        )
    return joined


def folded_groups(names: Iterable[str]) -> list[tuple[str, list[str]]]:
    """Folded names that cover exactly these names, each with those that it covers."""
    by_texts: dict[tuple[str, ...], _NameGroups] = defaultdict(dict)
    for name in sorted(names, key=natural):
        pieces = tuple(_DIGITS.split(name))
        by_texts[pieces[::2]][pieces] = [name]
    result = []
    for texts, groups in by_texts.items():
        for place in reversed(range(1, 2 * len(texts) - 1, 2)):
            groups = _join_at(place, groups)
        for pieces, members in groups.items():
            result.append(("".join(pieces), sorted(members, key=natural)))
    return result


def folded(names: Iterable[str]) -> list[str]:
    """Folded names that cover exactly these names."""
    return [folded_name for folded_name, _ in folded_groups(names)]
