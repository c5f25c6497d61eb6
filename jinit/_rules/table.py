"""The rows of a printed plan, with repeated blocks folded into one."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from jinit._core.arguments import show
from jinit._display.folding import fold_paths, folded, natural, pattern_of, ranges
from jinit._display.table import Table, figure
from jinit._params.param import context_of, spec_of
from jinit._rules.planned import PlannedLeaf, PlannedPart

_LONG_DECIMAL = re.compile(r"\d+\.\d{5,}(e-?\d+)?")


class _Row(NamedTuple):
    path: str
    parts: Sequence[PlannedPart]
    planned: PlannedLeaf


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
                    ranges(own) if field == "index" else ",".join(map(str, own))
                )
        path = " = ".join(planned.paths) + "".join(f" [{label}]" for label in labels)
        rows.append(_Row(path, parts, planned))
    return rows


def _uses(parts: Sequence[PlannedPart]) -> list[str]:
    """What the computation does with these parts, besides their depth."""
    params = [part.param for part in parts if context_of(part.param)]
    words = [param.projection for param in params]
    words += ["residual" for param in params if param.residual]
    words += ["head" for param in params if param.head]
    words += [f"offset {param.offset:g}" for param in params if param.offset]
    return list(dict.fromkeys(filter(None, words)))


def _place(parts: Sequence[PlannedPart]) -> str:
    depths = [part.param.depth for part in parts if part.param.depth is not None]
    return ", ".join(_uses(parts) + [f"depth {ranges(depths)}"] * bool(depths))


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
        ", ".join(folded(name for part in parts for name in part.source)),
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
    for planned in sorted(plans, key=lambda each: natural(each.param.path)):
        leaf = planned.param
        for row in _leaf_rows(planned):
            stem, _, labels = row.path.partition(" [")
            look = (
                pattern_of(stem),
                labels,
                leaf.shape,
                leaf.dtype,
                spec_of(leaf).inferred,
                *_uses(row.parts),
            )
            alike[look, _likeness(row.parts[0])].append(row)
    lines = [
        ([rows[member] for member in sorted(members)], path)
        for rows in alike.values()
        for path, members in fold_paths([row.path for row in rows])
    ]
    lines.sort(key=lambda each: natural(each[0][0].planned.param.path))
    notes = [_totals(plans)]
    if any(spec_of(each.param).inferred for each in plans):
        notes.append("* Inferred from names and shapes, not read from a known layer.")
    numbers = ("fan in/out", "std", "params")
    headers = ["path", "shape", "place", "rule", "why", *numbers, "source"]
    cells = [_cells(path, rows) for rows, path in lines]
    for column in map(headers.index, ("source", "why", "place")):
        if not any(row[column] for row in cells):
            for line in (headers, *cells):
                del line[column]
    return Table(tuple(headers), numbers, cells, notes)
