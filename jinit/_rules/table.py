"""The rows of a printed plan, with repeated blocks folded into one."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jinit._core.arguments import show
from jinit._display.table import Table, figure
from jinit._params.param import site_of, spec_of
from jinit._rules.planned import PlannedLeaf, PlannedPart

_NUMBER = re.compile(r"(\d+)")
_LONG_DECIMAL = re.compile(r"\d+\.\d{5,}(e-?\d+)?")


class _Row(NamedTuple):
    path: str
    parts: Sequence[PlannedPart]
    planned: PlannedLeaf


def _ranges(numbers: Iterable[int]) -> str:
    ordered = sorted(set(numbers))
    steps = {b - a for a, b in itertools.pairwise(ordered)}
    if len(ordered) > 3 and len(steps) == 1 and steps != {1}:
        return f"{ordered[0]},{ordered[1]}..{ordered[-1]}"
    runs = itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])
    ends = [(run[0][1], run[-1][1]) for run in (list(group) for _, group in runs)]
    return ",".join(f"{a}" if a == b else f"{a}..{b}" for a, b in ends)


def _action(part: PlannedPart) -> str:
    if part.rule is None:
        return "(no rule)"
    return _LONG_DECIMAL.sub(lambda found: f"{float(found[0]):.3g}", show(part.action))


def _likeness(part: PlannedPart) -> tuple[object, ...]:
    """Equal for parts that can share a row. One rule's numbers may vary with depth."""
    action = _action(part)
    is_chosen = part.rule is not None and part.rule.action is not part.action
    return (
        (action.partition("(")[0] if is_chosen else action),
        part.fan_in,
        part.fan_out,
        part.reason,
    )


def _leaf_rows(planned: PlannedLeaf) -> list[_Row]:
    groups: dict[object, list[PlannedPart]] = defaultdict(list)
    for part in planned.parts:
        groups[_likeness(part)].append(part)
    rows = []
    for parts in groups.values():
        labels = []
        for field in ("index", "role", "gate", "projection"):
            own, every = (
                {getattr(p.param, field): 0 for p in ps}
                for ps in (parts, planned.parts)
            )
            if len(own) < len(every):
                labels.append(
                    _ranges(own) if field == "index" else ",".join(map(str, own))
                )
        path = " = ".join(planned.paths) + "".join(f" [{label}]" for label in labels)
        rows.append(_Row(path, parts, planned))
    return rows


def _fold_paths(paths: Sequence[str]) -> list[tuple[str, list[int]]]:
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
                t[0] if len(t) == 1 else f"{{{_ranges(map(int, t))}}}" for t in tokens
            ),
            members,
        )
        for tokens, members in boxes
    ]


def _natural(path: str) -> list[object]:
    return [int(each) if n % 2 else each for n, each in enumerate(_NUMBER.split(path))]


def _uses(parts: Sequence[PlannedPart]) -> list[str]:
    """What the computation does with these parts, besides their depth."""
    params = [part.param for part in parts if site_of(part.param)]
    words = [param.projection for param in params]
    words += ["residual" for param in params if param.residual]
    words += ["head" for param in params if param.head]
    words += [f"offset {param.offset:g}" for param in params if param.offset]
    return list(dict.fromkeys(filter(None, words)))


def _place(parts: Sequence[PlannedPart]) -> str:
    depths = [part.param.depth for part in parts if part.param.depth is not None]
    return ", ".join(_uses(parts) + [f"depth {_ranges(depths)}"] * bool(depths))


def _cells(path: str, rows: Sequence[_Row]) -> list[str]:
    parts = [part for row in rows for part in row.parts]
    first, last, leaf = parts[0], parts[-1], rows[0].planned.param
    stds = dict.fromkeys(figure(part.std) for part in (first, last))
    varies = any(_action(part) != _action(first) for part in parts)
    fans = "/".join(
        figure(fan) for fan in (first.fan_in, first.fan_out) if fan is not None
    )
    return [
        path,
        f"{leaf.shape}".replace(" ", "")
        + ("" if leaf.dtype == "float32" else f" {leaf.dtype}"),
        _place(parts),
        _action(first) + " ..." * varies,
        first.reason,
        fans + ("*" if spec_of(leaf).inferred else " "),
        "..".join(stds),
        f"{sum(math.prod(part.param.shape) for part in parts):,}",
    ]


def _totals(plans: Sequence[PlannedLeaf]) -> str:
    counts = {"initialized": 0, "kept by a rule": 0, "matched by no rule": 0}
    leaves = [each for each in plans if not each.is_statistic]
    for part in (part for each in leaves for part in each.parts):
        untouched = "kept by a rule" if part.rule else "matched by no rule"
        counts["initialized" if part.changes else untouched] += math.prod(
            part.param.shape
        )
    size = sum(
        math.prod(each.param.shape) * each.param.dtype.itemsize for each in leaves
    )
    power = min(max(size.bit_length() - 1, 0) // 10, 4)
    memory = f"{size / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
    shares = ", ".join(f"{count:,} {label}" for label, count in counts.items() if count)
    total = f"{sum(counts.values()):,} parameters in {len(leaves):,} leaves"
    return f"{total} ({memory}): {shares or 'none'}."


def plan_table(plans: Sequence[PlannedLeaf]) -> Table:
    alike: dict[object, list[_Row]] = defaultdict(list)
    for planned in sorted(plans, key=lambda each: _natural(each.param.path)):
        leaf = planned.param
        for row in _leaf_rows(planned):
            stem, _, labels = row.path.partition(" [")
            look = (
                _NUMBER.sub("#", stem),
                labels,
                leaf.shape,
                leaf.dtype,
                spec_of(leaf).inferred,
                *_uses(row.parts),
            )
            alike[look, _likeness(row.parts[0])].append(row)
    folded = [
        ([rows[member] for member in sorted(members)], path)
        for rows in alike.values()
        for path, members in _fold_paths([row.path for row in rows])
    ]
    folded.sort(key=lambda each: _natural(each[0][0].planned.param.path))
    notes = [_totals(plans)]
    if any(spec_of(each.param).inferred for each in plans):
        notes.append("* Inferred from names and shapes, not read from a known layer.")
    headers = ["path", "shape", "place", "rule", "why", "fan in/out", "std", "params"]
    cells = [_cells(path, rows) for rows, path in folded]
    for optional in ("place", "why"):
        column = headers.index(optional)
        if not any(row[column] for row in cells):
            for line in (headers, *cells):
                del line[column]
    return Table(tuple(headers), tuple(headers[-3:]), cells, notes)
