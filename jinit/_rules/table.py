"""The table that a plan prints as.

A leaf gets one row, or several if its parts are treated differently. Rows that differ
only in the numbers of their paths are then folded into one, so that a model of any
depth fits a screen.
"""

import math
import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from jinit._core.arguments import show
from jinit._display.folding import folded, folded_groups, natural, pattern_of, ranges
from jinit._display.table import Table, figure
from jinit._params.param import context_of, spec_of
from jinit._rules.planned import PlannedLeaf, PlannedPart

_LONG_DECIMAL = re.compile(r"\d+\.\d{5,}(e-?\d+)?")
_NUMERIC_COLUMNS = ("fan in/out", "std", "params")
_COLUMNS = ("path", "shape", "place", "rule", "why", *_NUMERIC_COLUMNS, "source")
_HIDDEN_IF_EMPTY = ("place", "why", "source")
_BYTE_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")


class PlanRow(NamedTuple):
    """A row of the table: a folded path, and all the parts that it stands for."""

    path: str
    parts: list[PlannedPart]
    leaf: PlannedLeaf  # the first, if several were folded


def action_text(part: PlannedPart) -> str:
    """The part's action as code, with long decimals cut to three digits."""
    if part.rule is None:
        return "(no rule)"
    return _LONG_DECIMAL.sub(lambda match: f"{float(match[0]):.3g}", show(part.action))


def _treatment(part: PlannedPart) -> Hashable:
    """A key that is equal for parts that can share a row."""
    action = action_text(part)
    if part.rule is not None and part.rule.action is not part.action:
        # The rule chose a scheme for this part. Its arguments may vary with depth, so
        # only its name counts.
        action = action.partition("(")[0]
    is_in_branch = part.param.depth is not None
    return action, part.fan_in, part.fan_out, part.reason, is_in_branch


def _part_labels(parts: Sequence[PlannedPart], leaf: PlannedLeaf) -> str:
    """What tells these parts from the rest of their leaf, as " [0..3] [forget]"."""
    labels = ""
    for field in ("index", "role", "gate", "projection"):
        values = dict.fromkeys(getattr(part.param, field) for part in parts)
        all_values = {getattr(part.param, field) for part in leaf.parts}
        if len(values) == len(all_values):
            continue
        if field == "index":
            labels += f" [{ranges(values)}]"
        else:
            labels += f" [{','.join(map(str, values))}]"
    return labels


def _uses(parts: Sequence[PlannedPart]) -> list[str]:
    """Words for what the computation does with these parts, besides their depth."""
    params = [part.param for part in parts if context_of(part.param)]
    words: list[str] = [param.projection for param in params if param.projection]
    words += ["residual" for param in params if param.residual]
    words += ["head" for param in params if param.head]
    words += [f"offset {param.offset:g}" for param in params if param.offset]
    return list(dict.fromkeys(words))


def plan_rows(leaves: Sequence[PlannedLeaf]) -> list[PlanRow]:
    """The table's rows, folded, in the order of their paths."""
    alike: dict[Hashable, dict[str, PlanRow]] = defaultdict(dict)
    for leaf in sorted(leaves, key=lambda leaf: natural(leaf.param.path)):
        by_treatment = defaultdict(list)
        for part in leaf.parts:
            by_treatment[_treatment(part)].append(part)
        array = (leaf.param.shape, leaf.param.dtype, spec_of(leaf.param).inferred)
        for treatment, parts in by_treatment.items():
            labels = _part_labels(parts, leaf)
            path = " = ".join(leaf.paths) + labels
            key = (pattern_of(path), labels, array, treatment, *_uses(parts))
            alike[key][path] = PlanRow(path, parts, leaf)

    rows = []
    for by_path in alike.values():
        for folded_path, paths in folded_groups(by_path):
            parts = []
            for path in paths:
                parts += by_path[path].parts
            rows.append(PlanRow(folded_path, parts, by_path[paths[0]].leaf))
    return sorted(rows, key=lambda row: natural(row.leaf.param.path))


def _cells(row: PlanRow) -> dict[str, str]:
    """The row's text in each column."""
    param, first, last = row.leaf.param, row.parts[0], row.parts[-1]

    shape = str(param.shape).replace(" ", "")
    if param.dtype != "float32":
        shape += f" {param.dtype}"

    place = _uses(row.parts)
    depths = [part.param.depth for part in row.parts if part.param.depth is not None]
    if depths:
        place.append(f"depth {ranges(depths)}")

    rule = action_text(first)
    if any(action_text(part) != rule for part in row.parts):
        rule += " ..."

    fans = [figure(fan) for fan in (first.fan_in, first.fan_out) if fan is not None]
    footnote = "*" if spec_of(param).inferred else " "

    std = figure(first.std)
    if figure(last.std) != std:
        std += f"..{figure(last.std)}"

    sources: list[str] = []
    for part in row.parts:
        sources += part.source

    return {
        "path": row.path,
        "shape": shape,
        "place": ", ".join(place),
        "rule": rule,
        "why": first.reason,
        "fan in/out": "/".join(fans) + footnote,
        "std": std,
        "params": f"{sum(math.prod(part.param.shape) for part in row.parts):,}",
        "source": ", ".join(folded(sources)),
    }


def _memory_text(size: float) -> str:
    """A number of bytes in the largest unit that it fills, as "12.66 KiB"."""
    for unit in _BYTE_UNITS[:-1]:
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} {_BYTE_UNITS[-1]}"


def _totals(leaves: Sequence[PlannedLeaf]) -> str:
    """The sentence under the table. Running statistics don't count as parameters."""
    parameters = [leaf for leaf in leaves if not leaf.is_statistic]
    counts = {"initialized": 0, "kept by a rule": 0, "matched by no rule": 0}
    size = 0
    for leaf in parameters:
        size += math.prod(leaf.param.shape) * leaf.param.dtype.itemsize
        for part in leaf.parts:
            if part.changes:
                outcome = "initialized"
            elif part.rule:
                outcome = "kept by a rule"
            else:
                outcome = "matched by no rule"
            counts[outcome] += math.prod(part.param.shape)
    shares = [f"{count:,} {outcome}" for outcome, count in counts.items() if count]
    return (
        f"{sum(counts.values()):,} parameters in {len(parameters):,} leaves "
        f"({_memory_text(size)}): {', '.join(shares) or 'none'}."
    )


def plan_table(leaves: Sequence[PlannedLeaf]) -> Table:
    """The table of what a plan does to these leaves, with the totals under it."""
    rows = [_cells(row) for row in plan_rows(leaves)]
    headers = list(_COLUMNS)
    for column in _HIDDEN_IF_EMPTY:
        if not any(row[column] for row in rows):
            headers.remove(column)
    cells = []
    for row in rows:
        cells.append([row[column] for column in headers])
    notes = [_totals(leaves)]
    if any(spec_of(leaf.param).inferred for leaf in leaves):
        notes.append("* Inferred from names and shapes, not read from a known layer.")
    return Table(headers, _NUMERIC_COLUMNS, cells, notes)
