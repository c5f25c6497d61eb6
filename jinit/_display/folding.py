"""Numbered names: splitting and sorting them, and writing many as blocks/{0..11}/bias.

To fold names, start with a group for each. Then go through the places where a number
stands, from the last, and join the groups that differ only there. So a folded name
covers exactly the names that went into it.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

_DIGITS = re.compile(r"\d+")

# For each place where a number stands, the numbers that a group of names has there.
_NumberSets: TypeAlias = tuple[frozenset[int], ...]


class NumberedName(NamedTuple):
    """A name as its numbers and the texts around them, of which there is one more."""

    texts: tuple[str, ...]
    numbers: tuple[int, ...]


def split_numbers(name: str) -> NumberedName:
    """Splits "h_3/fc1" into the texts ("h_", "/fc", "") and the numbers (3, 1)."""
    numbers = map(int, _DIGITS.findall(name))
    return NumberedName(tuple(_DIGITS.split(name)), tuple(numbers))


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
    runs: list[str] = []
    start = 0
    for index, number in enumerate(ordered):
        if index > 0 and number == ordered[index - 1] + 1:
            runs[-1] = f"{start}..{number}"
        else:
            start = number
            runs.append(str(number))
    return ",".join(runs)


def _join_at(
    place: int, groups: dict[_NumberSets, list[str]]
) -> dict[_NumberSets, list[str]]:
    """Joins the groups of names whose numbers differ only at this place."""
    numbers: dict[tuple[_NumberSets, _NumberSets], set[int]] = defaultdict(set)
    names = defaultdict(list)
    for number_sets, members in groups.items():
        other_places = (number_sets[:place], number_sets[place + 1 :])
        numbers[other_places].update(number_sets[place])
        names[other_places] += members
    return {
        (*before, frozenset(numbers[before, after]), *after): members
        for (before, after), members in names.items()
    }


def _folded_name(first_name: str, number_sets: _NumberSets) -> str:
    """The group's first name, with {ranges} wherever the group has several numbers."""
    remaining = iter(number_sets)

    def replace(digits: re.Match[str]) -> str:
        numbers = next(remaining)
        if len(numbers) == 1:
            return digits[0]
        return "{" + ranges(numbers) + "}"

    return _DIGITS.sub(replace, first_name)


def folded_groups(names: Iterable[str]) -> list[tuple[str, list[str]]]:
    """Folded names that cover exactly these names, each with those that it covers."""
    by_texts: dict[tuple[str, ...], dict[_NumberSets, list[str]]] = defaultdict(dict)
    for name in sorted(dict.fromkeys(names), key=natural):
        texts, numbers = split_numbers(name)
        number_sets = tuple(frozenset([number]) for number in numbers)
        by_texts[texts].setdefault(number_sets, []).append(name)

    result = []
    for texts, groups in by_texts.items():
        for place in reversed(range(len(texts) - 1)):
            groups = _join_at(place, groups)
        for number_sets, members in groups.items():
            members.sort(key=natural)
            result.append((_folded_name(members[0], number_sets), members))
    return result


def folded(names: Iterable[str]) -> list[str]:
    """Folded names that cover exactly these names."""
    return [folded_name for folded_name, _ in folded_groups(names)]
