"""Reports as Matplotlib figures."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from jinit._diagnostics.findings import Finding
from jinit._diagnostics.measuring import ArrayStats
from jinit._display.figures import new_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_HISTOGRAMS = 5
_BIN_EDGES = np.linspace(-4, 4, 42)  # in stds from the mean
_MOST_LABELS = 20
_DOTS = {"marker": "o", "markersize": 4, "linewidth": 1.3}
# By the field that they show: the title, and the labels of the y axis and the x axis.
_DEPTH_PLOTS = {
    "std": ("Forward signal", "std of the layer's output"),
    "grad_std": ("Backward signal", "std of the output's gradient"),
}
_BLOCK_PLOTS = {
    "stream": ("Residual stream", "root mean square", "branch"),
    "share": ("Each branch's share", "of the mean square", "branch"),
    "entropy": ("Attention's entropy", "of the most it can be", "attention"),
}

_Records: TypeAlias = Sequence[Mapping[str, Any]]
_NamedReport: TypeAlias = tuple[str, _Records, Sequence[Finding]]


def _literal(text: str) -> str:
    """Text that Matplotlib won't take for a formula."""
    return text.replace("$", r"\$")


def _short(name: str) -> str:
    return name if len(name) <= 22 else f"…{name[-21:]}"


def _on_log_axis(values: Any) -> list[float]:
    """The values that a log axis can show, or else 1."""
    return [value for value in np.ravel(values) if 0 < value < math.inf] or [1.0]


def _depth_line(panel: Any, values: np.ndarray) -> Any:
    """Draws one report's values against depth, and returns the line."""
    depths = np.arange(1, len(values) + 1)
    style = _DOTS | {"markersize": 4 if len(values) < 50 else 2}
    (line,) = panel.plot(depths, np.where(values > 0, values, np.nan), **style)
    # A log axis has neither zero nor NaN, so those sit on its two edges.
    for marker, edge, is_there in [("v", 0, values == 0), ("x", 1, np.isnan(values))]:
        if is_there.any():
            panel.plot(
                depths[is_there],
                np.full(is_there.sum(), edge),
                marker,
                transform=panel.get_xaxis_transform(),
                color=line.get_color(),
                markersize=5,
                clip_on=False,
            )
    return line


def _depth_plot(panel: Any, field: str, reports: Sequence[_NamedReport]) -> None:
    """Draws one field of each report against depth, and marks its first fault."""
    lines, labels, drawn = [], [], []
    for name, records, faults in reports:
        values = [record[field] for record in records]
        drawn += values
        lines.append(_depth_line(panel, np.array(values)))
        words = [name] if name else []
        if faults:
            position, color = faults[0].position, lines[-1].get_color()
            panel.axvline(position + 1, color=color, linestyle=":", linewidth=1)
            words.append(f"{faults[0].kind} at {_short(records[position]['name'])}")
        labels.append(_literal(": ".join(words)))
    if field == "std" and any(labels):
        panel.legend(lines, labels)
    low, high = min(_on_log_axis(drawn)), max(_on_log_axis(drawn))
    # At least two decades, so that a steady signal looks steady.
    margin = max(2, (100 * low / high) ** 0.5)
    deepest = max(len(records) for _, records, _ in reports)
    title, label = _DEPTH_PLOTS[field]
    panel.set(title=title, xlabel="layer, in running order", ylabel=label, yscale="log")
    panel.set_xlim(0.5 - deepest / 50, 0.5 + deepest * 1.02)
    panel.set_ylim(low / margin, high * margin)
    panel.xaxis.get_major_locator().set_params(integer=True)
    panel.grid(alpha=0.3)


def _histogram(panel: Any, title: str, signal: ArrayStats) -> None:
    """Draws the distribution of a layer's sampled outputs."""
    edges = np.nan_to_num(signal.mean) + (np.nan_to_num(signal.std) or 1) * _BIN_EDGES
    counts, _ = np.histogram(signal.sample.astype(float), edges)
    shares = counts / signal.sample.size
    panel.stairs(shares, edges, fill=True)
    panel.set_title(_literal(title), fontsize="small")
    panel.set(xlabel="output", ylim=(0, 1.05 * shares.max() or 1))
    if signal.nonfinite:
        note = f"{signal.nonfinite / signal.size:.0%} not finite"
        panel.text(
            0.5, 0.85, note, transform=panel.transAxes, ha="center", fontsize="small"
        )
    panel.ticklabel_format(axis="x", scilimits=(-2, 3))
    panel.tick_params(labelsize="small")
    panel.xaxis.get_offset_text().set_fontsize("small")
    panel.locator_params(nbins=3)


def _block_plot(panel: Any, field: str, values: Sequence[float]) -> None:
    """Draws a field that only residual branches or attentions have."""
    title, label, along = _BLOCK_PLOTS[field]
    panel.plot(range(1, len(values) + 1), values, clip_on=False, **_DOTS)
    panel.set(title=title, xlabel=f"{along}, in running order", ylabel=label)
    panel.set_xlim(0.5, len(values) + 0.5)
    panel.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
    panel.grid(alpha=0.3)
    drawn = _on_log_axis(values)
    if field != "stream":
        panel.set_ylim(0, 1)
        panel.yaxis.set_major_formatter("{x:.0%}")
    elif max(drawn) > 30 * min(drawn):
        panel.set_yscale("log")
    else:
        panel.set_ylim(0, 1.1 * max(drawn))


def _panels(band: Any, count: int) -> list[Any]:
    """Panels side by side, in one band of a figure."""
    return list(band.subgridspec(1, count).subplots(squeeze=False)[0])


def plot_one(
    records: _Records, faults: Sequence[Finding], signals: Sequence[ArrayStats]
) -> "Figure":
    """Bands of panels: against depth, against blocks if any, and some histograms."""
    blocks = {}
    for field in _BLOCK_PLOTS:
        values = [record[field] for record in records if record[field] is not None]
        if values:
            blocks[field] = values
    heights = (2.2, 1.4, 1) if blocks else (2.2, 1)
    figure = new_figure((10, 1.75 * sum(heights)))
    bands = figure.add_gridspec(len(heights), 1, height_ratios=heights)
    for panel, field in zip(_panels(bands[0], 2), _DEPTH_PLOTS, strict=True):
        _depth_plot(panel, field, [("", records, faults)])
    if blocks:
        for panel, field in zip(_panels(bands[1], len(blocks)), blocks, strict=True):
            _block_plot(panel, field, blocks[field])
    evenly_spaced = np.linspace(0, len(records) - 1, _HISTOGRAMS)
    chosen = np.unique(evenly_spaced.round().astype(int))
    panels = _panels(bands[-1], len(chosen))
    for panel, position in zip(panels, chosen, strict=True):
        title = f"{position + 1}: {_short(records[position]['name'])}"
        _histogram(panel, title, signals[position])
    panels[0].set_ylabel("share of values")
    return figure


def plot_many(reports: Sequence[_NamedReport]) -> "Figure":
    """The signal and the gradient of several reports, overlaid against depth."""
    figure = new_figure((10, 3.8))
    for panel, field in zip(figure.subplots(1, 2), _DEPTH_PLOTS, strict=True):
        _depth_plot(panel, field, reports)
    return figure


def plot_widths(
    widths: Sequence[int],
    changes: Mapping[str, Sequence[float]],
    slopes: Mapping[str, float],
    near_zero: float,
) -> "Figure":
    """Each layer's change against the width, and beside that its slope.

    A layer has one colour in both panels, so the second is the first's legend.
    """
    figure = new_figure((10, 3.8))
    lines, dots = figure.subplots(1, 2)
    for place, (name, layer_changes) in enumerate(changes.items()):
        values, color = np.array(layer_changes), f"C{place % 10}"
        lines.plot(widths, np.where(values > 0, values, np.nan), color=color, **_DOTS)
        dots.plot(slopes[name], place, "o", color=color)
    drawn = _on_log_axis(list(changes.values()))
    lines.set_ylim(min(drawn) / 3, max(drawn) * 3)
    lines.set(xscale="log", yscale="log", xlabel="width", ylabel="root mean square")
    lines.set_title("Change in each layer's output")
    lines.set_xticks(widths, map(str, widths))
    lines.set_xticks([], minor=True)
    lines.grid(alpha=0.3)

    every = math.ceil(len(changes) / _MOST_LABELS)
    names = [_literal(name[-32:]) for name in changes]
    dots.set_yticks(range(0, len(names), every), names[::every], fontsize="small")
    dots.axvspan(-near_zero, near_zero, color="tab:green", alpha=0.15, linewidth=0)
    reach = 1.1 * np.nanmax([1, *np.abs(list(slopes.values()))])
    dots.set(xlim=(-reach, reach), ylim=(len(names) - 0.5, -0.5), title="Slope")
    dots.set_xlabel("log change over log width")
    dots.locator_params(axis="x", nbins=6)
    dots.grid(alpha=0.3)
    return figure
