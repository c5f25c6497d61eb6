"""Reports as Matplotlib figures."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jinit._diagnostics.findings import Finding
from jinit._diagnostics.measuring import BINS, REACH
from jinit._diagnostics.rows import Row

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_HISTOGRAMS = 5
_MOST_LABELS = 20
_BLOCK_PLOTS = {
    "stream": ("Residual stream", "root mean square", "branch"),
    "share": ("Each branch's share", "of the mean square", "branch"),
    "entropy": ("Attention's entropy", "of the most it can be", "attention"),
}


def _figure(**options: Any) -> "Figure":
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError(
            "Plots need the extra jinit[plot]. To add it: pip install matplotlib"
        ) from error
    figure = pyplot.figure(layout="constrained", **options)
    if "inline" in pyplot.get_backend():
        # A notebook shows the returned figure, and would show an open one again.
        pyplot.close(figure)
    return figure


def _literal(text: str) -> str:
    return text.replace("$", r"\$")


def _short(row: Row) -> str:
    return row.name if len(row.name) <= 22 else f"…{row.name[-21:]}"


def _depth_plots(
    panels: Sequence[Any], runs: Mapping[str, tuple[Sequence[Row], Sequence[Finding]]]
) -> None:
    titles = (
        ("std", "Forward signal", "std of the layer's output"),
        ("grad_std", "Backward signal", "std of the output's gradient"),
    )
    for panel, (field, title, label) in zip(panels, titles, strict=True):
        lines, drawn = [], []
        for rows, _ in runs.values():
            values = np.array([getattr(row, field) for row in rows])
            depth, size = np.arange(1, len(rows) + 1), 4 if len(rows) < 50 else 2
            (line,) = panel.plot(
                depth,
                np.where(values > 0, values, np.nan),
                "o-",
                markersize=size,
                linewidth=1.3,
            )
            lines.append(line)
            drawn += list(values[values > 0])
            # A log axis has neither zero nor NaN, so those sit on its two edges.
            edges = {"v": (values == 0, 0), "x": (np.isnan(values), 1)}
            for marker, (chosen, edge) in edges.items():
                if chosen.any():
                    style = {
                        "color": line.get_color(),
                        "markersize": 5,
                        "clip_on": False,
                    }
                    where = (depth[chosen], np.full(chosen.sum(), edge))
                    panel.plot(
                        *where, marker, transform=panel.get_xaxis_transform(), **style
                    )
        low, high = min(drawn, default=1), max(drawn, default=1)
        # At least two decades, so that a steady signal looks steady.
        margin = max(2, (100 * low / high) ** 0.5)
        panel.set(
            yscale="log",
            ylim=(low / margin, high * margin),
            title=title,
            xlabel="layer, in running order",
            ylabel=label,
        )
        panel.xaxis.get_major_locator().set_params(integer=True)
        panel.grid(alpha=0.3)
        deepest = max(len(rows) for rows, _ in runs.values())
        panel.set_xlim(0.5 - deepest / 50, 0.5 + deepest * 1.02)
        labels = []
        for line, (name, (rows, findings)) in zip(lines, runs.items(), strict=True):
            notes = [
                f"{each.kind} at {_short(rows[each.position])}" for each in findings[:1]
            ]
            for each in findings[:1]:
                panel.axvline(
                    each.position + 1,
                    color=line.get_color(),
                    linestyle=":",
                    linewidth=1,
                )
            labels.append(_literal(": ".join(filter(None, [name, *notes]))))
        if panel is panels[0] and any(labels):
            panel.legend(lines, labels)


def _histogram(panel: Any, row: Row, position: int) -> None:
    edges = np.nan_to_num(row.mean) + (np.nan_to_num(row.std) or 1) * np.linspace(
        -REACH, REACH, BINS + 1
    )
    shares = row.signal.histogram()
    panel.stairs(shares, edges, fill=True)
    panel.set_title(_literal(f"{position + 1}: {_short(row)}"), fontsize="small")
    panel.set_ylim(0, 1.05 * shares.max() or 1)
    if row.nonfinite:
        note = f"{row.nonfinite / row.size:.0%} not finite"
        panel.text(
            0.5, 0.85, note, transform=panel.transAxes, ha="center", fontsize="small"
        )
    panel.ticklabel_format(axis="x", scilimits=(-2, 3))
    panel.tick_params(labelsize="small")
    panel.xaxis.get_offset_text().set_fontsize("small")
    panel.locator_params(nbins=3)
    panel.set_xlabel("output")


def _block_plot(panel: Any, rows: Sequence[Row], field: str) -> None:
    title, label, along = _BLOCK_PLOTS[field]
    values = np.array([x for row in rows if (x := getattr(row, field)) is not None])
    numbers = np.arange(1, len(values) + 1)
    panel.plot(numbers, values, "o-", markersize=4, linewidth=1.3, clip_on=False)
    panel.set(title=title, xlabel=f"{along}, in running order", ylabel=label)
    panel.set_xlim(0.5, len(values) + 0.5)
    panel.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
    panel.grid(alpha=0.3)
    drawn = values[np.isfinite(values) & (values > 0)]
    if field != "stream":
        panel.set_ylim(0, 1)
        panel.yaxis.set_major_formatter("{x:.0%}")
    elif drawn.size and drawn.max() > 30 * drawn.min():
        panel.set_yscale("log")
    else:
        panel.set_ylim(0, 1.1 * max(drawn, default=1))


def plot_one(rows: Sequence[Row], findings: Sequence[Finding]) -> "Figure":
    fields = [
        field
        for field in _BLOCK_PLOTS
        if any(getattr(row, field) is not None for row in rows)
    ]
    heights = (2.2, 1.4, 1) if fields else (2.2, 1)
    figure = _figure(figsize=(10, 1.75 * sum(heights)))
    grid = figure.add_gridspec(len(heights), 1, height_ratios=heights)
    top, bottom = grid[0], grid[-1]
    _depth_plots(
        list(top.subgridspec(1, 2).subplots(squeeze=False)[0]), {"": (rows, findings)}
    )
    if fields:
        middle = grid[1].subgridspec(1, len(fields)).subplots(squeeze=False)[0]
        for panel, field in zip(middle, fields, strict=True):
            _block_plot(panel, rows, field)
    chosen = np.unique(np.linspace(0, len(rows) - 1, _HISTOGRAMS).round().astype(int))
    panels = bottom.subgridspec(1, len(chosen)).subplots(squeeze=False)[0]
    for panel, position in zip(panels, chosen, strict=True):
        _histogram(panel, rows[position], position)
    panels[0].set_ylabel("share of values")
    return figure


def plot_many(runs: Mapping[str, tuple[Sequence[Row], Sequence[Finding]]]) -> "Figure":
    figure = _figure(figsize=(10, 3.8))
    _depth_plots(list(figure.subplots(1, 2)), runs)
    return figure


def plot_widths(
    widths: Sequence[int],
    changes: Mapping[str, Sequence[float]],
    slopes: Mapping[str, float],
    near_zero: float,
) -> "Figure":
    """A layer has one colour in both panels, so the second is the first's legend."""
    figure = _figure(figsize=(10, 3.8))
    lines, dots = figure.subplots(1, 2)
    for place, (name, own) in enumerate(changes.items()):
        values, color = np.array(own), f"C{place % 10}"
        shown = np.where(values > 0, values, np.nan)
        lines.plot(widths, shown, "o-", color=color, markersize=4, linewidth=1.3)
        dots.plot(slopes[name], place, "o", color=color)
    drawn = [x for own in changes.values() for x in own if 0 < x < np.inf] or [1.0]
    lines.set_ylim(min(drawn) / 3, max(drawn) * 3)
    lines.set(xscale="log", yscale="log", xlabel="width", ylabel="root mean square")
    lines.set_title("Change in each layer's output")
    lines.set_xticks(widths, map(str, widths))
    lines.set_xticks([], minor=True)
    lines.grid(alpha=0.3)

    every = -(-len(changes) // _MOST_LABELS)
    names = [_literal(name[-32:]) for name in changes]
    dots.set_yticks(range(0, len(names), every), names[::every], fontsize="small")
    dots.axvspan(-near_zero, near_zero, color="tab:green", alpha=0.15, linewidth=0)
    reach = 1.1 * np.nanmax([1, *np.abs(list(slopes.values()))])
    dots.set(xlim=(-reach, reach), ylim=(len(names) - 0.5, -0.5), title="Slope")
    dots.set_xlabel("log change over log width")
    dots.locator_params(axis="x", nbins=6)
    dots.grid(alpha=0.3)
    return figure
