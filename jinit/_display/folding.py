"""Names that differ only in their numbers, as one: blocks/{0..11}/bias."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

_NUMBER = re.compile(r"(\d+)")


def pattern_of(name: str) -> str:
    return _NUMBER.sub("#", name)


def ranges(numbers: Iterable[int]) -> str:
    ordered = sorted(set(numbers))
    steps = {b - a for a, b in itertools.pairwise(ordered)}
    if len(ordered) > 3 and len(steps) == 1 and steps != {1}:
        return f"{ordered[0]},{ordered[1]}..{ordered[-1]}"
    runs = itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])
    ends = [(run[0][1], run[-1][1]) for run in (list(group) for _, group in runs)]
    return ",".join(f"{a}" if a == b else f"{a}..{b}" for a, b in ends)


def fold_paths(paths: Sequence[str]) -> list[tuple[str, list[int]]]:
    """Patterns that cover exactly these paths, which differ only in their numbers."""
    boxes: list[tuple[list[tuple[str, ...]], list[int]]]
    boxes = [
        ([(each,) for each in _NUMBER.split(path)], [n]) for n, path in enumerate(paths)
    ]
    for place in reversed(range(1, len(boxes[0][0]), 2)):
        merged: dict[object, tuple[list[tuple[str, ...]], list[int]]] = {}
        for tokens, members in boxes:
            rest = (*tokens[:place], *tokens[place + 1 :])
            if rest in merged:
                merged[rest][0][place] = tuple(
                    sorted(merged[rest][0][place] + tokens[place])
                )
                merged[rest][1].extend(members)
            else:
                merged[rest] = (tokens, members)
        boxes = list(merged.values())
    return [
        (
            "".join(
                t[0] if len(t) == 1 else f"{{{ranges(map(int, t))}}}" for t in tokens
            ),
            members,
        )
        for tokens, members in boxes
    ]


def natural(path: str) -> list[object]:
    return [int(each) if n % 2 else each for n, each in enumerate(_NUMBER.split(path))]


def folded_groups(names: Iterable[str]) -> list[tuple[str, list[str]]]:
    """Patterns that cover exactly these names, each with those that it covers."""
    alike = defaultdict(list)
    for name in sorted(set(names), key=natural):
        alike[tuple(_NUMBER.split(name)[::2])].append(name)
    return [
        (pattern, [own[member] for member in sorted(members)])
        for own in alike.values()
        for pattern, members in fold_paths(own)
    ]


def folded(names: Iterable[str]) -> list[str]:
    return [pattern for pattern, _ in folded_groups(names)]
