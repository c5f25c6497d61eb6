"""The figure of a plan: two panels for each row of its table.

The panels have fixed places, since Matplotlib's layout engines would take longer than
all the rest.
"""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jinit._apply import samples
from jinit._display.figures import new_figure
from jinit._model.tree import Tree
from jinit._rules.planned import PlannedLeaf, PlannedPart
from jinit._rules.table import PlanRow, action_text, plan_rows

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_ROWS = 24
_MOST_PARTS = 8  # of one row
_MOST_CHARACTERS = 72  # in a line of a heading
_MOST_BINS = 50
# In inches. A cell holds one row's heading and panels.
_CELL_WIDTH, _CELL_HEIGHT, _FOOTER_HEIGHT = 6.0, 1.9, 0.6
_PANEL_WIDTH, _PANEL_HEIGHT = 2.45, 0.95
_WEIGHTS_STYLE = {"color": "tab:blue", "alpha": 0.55}
_PLANNED_COLOUR = "tab:orange"


def _size(row: PlanRow) -> int:
    """How many entries the row's parts have together."""
    return sum(math.prod(part.param.shape) for part in row.parts)


def _rows_to_show(rows: Sequence[PlanRow]) -> list[PlanRow]:
    """The rows that fit, in their order. Those that change win, then the largest."""

    def importance(number: int) -> tuple[bool, int]:
        return rows[number].parts[0].changes, _size(rows[number])

    ranked = sorted(range(len(rows)), key=importance, reverse=True)
    return [rows[number] for number in sorted(ranked[:_MOST_ROWS])]


def _parts_to_show(row: PlanRow) -> list[PlannedPart]:
    """Some of the row's parts, evenly spread from its first to its last."""
    count = min(len(row.parts), _MOST_PARTS)
    places = np.linspace(0, len(row.parts) - 1, count).round()
    return [row.parts[int(place)] for place in places]


def _shortened(text: str) -> str:
    """The text on one line, with its middle left out if it is long."""
    text = text.replace("\n", " ")
    if len(text) <= _MOST_CHARACTERS:
        return text
    half = _MOST_CHARACTERS // 2
    return f"{text[:half]}…{text[-half:]}"


def _on_real_line(values: np.ndarray | None) -> np.ndarray:
    """The finite values. A complex one counts as its real and its imaginary part."""
    if values is None:
        return np.zeros(0)
    if np.iscomplexobj(values):
        values = np.concatenate([values.real, values.imag])
    return values[np.isfinite(values)]


def _bin_edges(values: np.ndarray, count: int) -> np.ndarray:
    """The edges of about `count` bins that span the values."""
    low, high = values.min(), values.max()
    if high - low > 1e-9 * abs(high):
        return np.linspace(low, high, count + 1)
    # A constant gets one narrow bar in the middle.
    reach = abs(high) or 1
    return np.linspace(high - reach, high + reach, 22)


def _histogram(
    panel: Any, weights: np.ndarray | None, planned: np.ndarray | None
) -> None:
    """The weights as bars, and the planned distribution as an outline over them."""
    actual, expected = _on_real_line(weights), _on_real_line(planned)
    if not actual.size and not expected.size:
        panel.set_axis_off()
        return
    count = np.clip(math.isqrt(actual.size or expected.size), 9, _MOST_BINS)
    edges = _bin_edges(np.concatenate([actual, expected]), int(count))
    if actual.size:
        shares = np.histogram(actual, edges)[0] / actual.size
        panel.stairs(shares, edges, fill=True, **_WEIGHTS_STYLE)
    if expected.size:
        shares = np.histogram(expected, edges)[0] / expected.size
        panel.stairs(shares, edges, color=_PLANNED_COLOUR, linewidth=1.3)
    panel.set_yticks([])
    panel.locator_params(axis="x", nbins=4)


def _caption(weights: np.ndarray | None, parts: Sequence[PlannedPart]) -> str:
    """The std of the weights and the planned one, in words for under the histogram."""
    words = []
    if weights is None:
        words.append("no values")
    elif not np.isfinite(weights).all():
        words.append(f"{100 * np.mean(~np.isfinite(weights)):.3g}% not finite")
    elif np.all(weights == weights[0]):
        words.append(f"all {weights[0]:.3g}")
    else:
        words.append(f"std {weights.std():.3g}")
    stds = [part.std for part in parts if part.std]
    if stds:
        words.append(f"planned {math.sqrt(np.mean(np.square(stds))):.3g}")
    if parts[0].param.dtype.kind == "c":
        words.append("re and im")
    return ", ".join(words)


def _spectrum(panel: Any, matrix: np.ndarray | None) -> None:
    """The singular values, from the largest down. Without any, the panel is hidden."""
    corner = None if matrix is None else samples.corner_of(matrix)
    if matrix is None or corner is None or not np.isfinite(corner).all():
        panel.set_axis_off()
        return
    values = samples.singular_values(corner)
    marker = "." if len(values) <= 32 else ""
    panel.plot(np.arange(1, len(values) + 1), values, marker=marker, color="tab:blue")
    panel.set_ylim(0, 1.15 * values[0] or 1)
    panel.locator_params(axis="y", nbins=3)
    panel.locator_params(axis="x", nbins=4, integer=True, min_n_ticks=1)
    rows, columns = corner.shape
    label = f"singular values of {rows}\N{MULTIPLICATION SIGN}{columns}"
    if corner.shape != matrix.shape:
        label += ", a corner"
    panel.set_xlabel(label, fontsize="small", labelpad=2)


def _weights(
    parts: Sequence[PlannedPart], values: Mapping[str, Any]
) -> tuple[np.ndarray | None, np.ndarray | None]:
    """A sample of these parts' weights, and the first of them as a matrix.

    `values` holds the leaves by their paths. Those that are only shapes are left out.
    """
    entries_by_part: list[np.ndarray] = []
    matrix = None
    for part in parts:
        value = values[part.param.path]
        if not isinstance(value, jax.ShapeDtypeStruct):
            weights = samples.weights_of(part.param, np.asarray(value))
            if not entries_by_part:
                matrix = samples.as_matrix(part.param, weights)
            entries_by_part.append(samples.some_entries(weights))
    return samples.pooled(entries_by_part) if entries_by_part else None, matrix


def _plot_row(panels: Sequence[Any], row: PlanRow, values: Mapping[str, Any]) -> None:
    """Fills a row's two panels. `values` holds the leaves by their paths."""
    parts = _parts_to_show(row)
    action, planned = action_text(parts[0]), None
    if any(action_text(part) != action for part in parts):
        action += " ..."
    if all(map(samples.has_distribution, parts)):
        planned = samples.planned_entries(parts)
        if planned is None:
            action += ", too large to outline"

    histogram, spectrum = panels
    weights, matrix = _weights(parts, values)
    _histogram(histogram, weights, planned)
    _spectrum(spectrum, matrix)
    lines = (
        (_shortened(row.path), 1.25, "bold"),
        (_shortened(action), 1.07, "normal"),
        (_caption(weights, parts), -0.36, "normal"),
    )
    for text, height, boldness in lines:
        histogram.text(
            0,
            height,
            text,
            transform=histogram.transAxes,
            fontsize="small",
            fontweight=boldness,
            parse_math=False,
            usetex=False,
        )


def _add_panels(figure: "Figure", number: int) -> list[Any]:
    """The two panels of the cell with this number. Cells come two to a line."""
    width, height = figure.get_size_inches()
    line, column = divmod(number, 2)
    bottom = height - (line + 1) * _CELL_HEIGHT + 0.5
    panels = []
    for offset in (0.2, 3.25):
        left = column * _CELL_WIDTH + offset
        size = (_PANEL_WIDTH / width, _PANEL_HEIGHT / height)
        panel = figure.add_axes((left / width, bottom / height, *size))
        panel.tick_params(labelsize="x-small", pad=2)
        panel.spines[["top", "right"]].set_visible(False)
        for axis in (panel.xaxis, panel.yaxis):
            axis.set_major_formatter("{x:.4g}")
        panels.append(panel)
    return panels


def _footer(rows: Sequence[PlanRow], shown: Sequence[PlanRow]) -> str:
    """What the figure shows, and what it leaves out."""
    text = (
        "Blue: the weights. Orange: the planned distribution. A histogram samples up "
        f"to {_MOST_PARTS} parts of its row, and {samples.SAMPLE_SIZE:,} entries of "
        "each.\nSingular values are those of the row's first matrix."
    )
    if len(shown) < len(rows):
        text += (
            f" Left out: {len(rows) - len(shown)} of {len(rows)} rows, the kept and "
            "the smallest. To see one, plan a rule for it alone."
        )
    return text


def plot_plan(plans: Mapping[int, PlannedLeaf], tree: Tree) -> "Figure":
    """The figure for these plans, which go by the leaf numbers of `tree`."""
    values: dict[bool, dict[str, Any]] = {False: {}, True: {}}  # by `is_statistic`
    for number, planned in plans.items():
        leaf = tree.leaves[number]
        values[planned.is_statistic] |= dict.fromkeys(leaf.paths, leaf.value)

    rows = plan_rows(list(plans.values()))
    shown = _rows_to_show([row for row in rows if _size(row)])
    height = math.ceil(len(shown) / 2) * _CELL_HEIGHT + _FOOTER_HEIGHT
    figure = new_figure((2 * _CELL_WIDTH, height), layout="none")
    for number, row in enumerate(shown):
        _plot_row(_add_panels(figure, number), row, values[row.leaf.is_statistic])
    figure.text(0.016, 0.15 / height, _footer(rows, shown), fontsize="small")
    return figure
