"""What `diagnose` returns, and several of them side by side."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from jinit._diagnostics import plots
from jinit._diagnostics.findings import NOT_MEASURED, listed
from jinit._diagnostics.runs import LayerRow, ModelRuns
from jinit._diagnostics.verdict import findings_of
from jinit._display.table import Table, Tabular

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_HEADERS = (
    "layer",
    "kind",
    "mean",
    "std",
    "grad std",
    "dead",
    "saturated",
    "non-finite",
)
# The columns that show only where a model has them, with their formats.
_OPTIONAL = {"stream": ".3g", "share": ".1%", "entropy": ".0%"}


def _record(row: LayerRow) -> dict[str, Any]:
    """A layer's entry in `Report.records`."""
    stream = row.stats("stream")
    return {
        "name": row.name,
        "path": row.layer.path,
        "index": row.layer.index,
        "layer": row.layer.param.layer,
        "mean": row.signal.mean,
        "std": row.signal.std,
        "grad_std": row.gradient.std,
        "dead": row.dead,
        "saturated": row.signal.saturated,
        "nonfinite": row.signal.nonfinite,
        "grad_nonfinite": row.gradient.nonfinite,
        "stream": stream.rms if stream else None,
        "share": row.share,
        "entropy": row.entropy,
    }


def _cells(record: Mapping[str, Any]) -> list[str]:
    """A layer's cells under `_HEADERS`."""
    cells = [record["name"], record["layer"]]
    cells += [f"{record[field]:.3g}" for field in ("mean", "std", "grad_std")]
    for share in (record["dead"], record["saturated"]):
        cells.append(f"{share:.0%}" if share >= 0.005 else "")
    if record["nonfinite"]:
        return [*cells, f"{record['nonfinite']:,}"]
    if record["grad_nonfinite"]:
        return [*cells, f"{record['grad_nonfinite']:,} in grad"]
    return [*cells, ""]


def _all_clear(runs: ModelRuns) -> str:
    """The verdict on a model with no fault, which says what could not be checked."""
    count = len(runs.first.rows)
    layers = f"these {count} layers" if count > 1 else "this layer"
    verdict = f"No signal vanishes, explodes or turns NaN in {layers}."
    unchecked = sum(not row.has_gradient for row in runs.started.rows)
    waiting = sum(not row.has_gradient for row in runs.first.rows) - unchecked
    if waiting > 0:
        verdict += (
            f" The gradient of {waiting} of them was checked as it will flow once the "
            "zero weights have moved."
        )
    if unchecked:
        verdict += (
            f" The gradient of {unchecked} of them could not be checked, being frozen, "
            "or behind zero weights, a step or a custom derivative."
        )
    return verdict


class Report(Tabular):
    """Each layer's statistics for one batch, and a verdict. It prints as a table.

    `diagnose` makes one.

    Examples:
        >>> net, x = nn.Sequential([nn.Dense(8), nn.relu, nn.Dense(8)]), jnp.eye(8)
        >>> report = jinit.diagnose(net, jinit.init(key, net, x), x)
        >>> report.ok, [row["path"] for row in report.records()]
        (True, ['layers_0', 'layers_2'])
    """

    def __init__(self, runs: ModelRuns) -> None:
        self._rows = runs.first.rows
        findings = findings_of(runs)
        self._faults = [finding for finding in findings if not finding.is_doubtful]
        self._lines = [fault.message for fault in self._faults] or [_all_clear(runs)]
        self._lines += [
            f"Note: {note.message}" for note in findings if note.is_doubtful
        ]
        unseen = sorted(runs.traced.names - {row.layer.path for row in self._rows})
        if unseen:
            self._lines.append(f"{NOT_MEASURED}: {listed(unseen, 3)}.")

    @property
    def ok(self) -> bool:
        """Whether nothing was found that would keep the model from training."""
        return not self._faults

    @property
    def verdict(self) -> str:
        """In words: where things first go wrong and what to try, then any doubts."""
        return "\n".join(self._lines)

    def records(self) -> list[dict[str, Any]]:
        """One dict of plain values for each layer, in the order in which they ran.

        Returns:
            Dicts with the layer's `name`, `path`, `index` in a stack and kind of
            `layer`; its output's `mean` and `std`, and its gradient's `grad_std`; the
            shares of `dead` units and `saturated` values; and the counts of
            `nonfinite` and `grad_nonfinite` values. A layer that ends a residual branch
            has the size of the `stream` after it, and the branch's `share` of that.
            One that makes queries has its attention's `entropy`. Elsewhere those three
            are None.
        """
        return [_record(row) for row in self._rows]

    def plot(self) -> "Figure":
        """A Matplotlib figure: signal, gradient, stream and attention against depth."""
        signals = [row.signal for row in self._rows]
        return plots.plot_one(self.records(), self._faults, signals)

    def _table(self) -> Table:
        records = self.records()
        rows = [_cells(record) for record in records]
        headers = list(_HEADERS)
        for field, style in _OPTIONAL.items():
            values = [record[field] for record in records]
            if any(value is not None for value in values):
                headers.append(field)
                for cells, value in zip(rows, values, strict=True):
                    cells.append("" if value is None else format(value, style))
        flags = {fault.position: f"<- {fault.kind}" for fault in reversed(self._faults)}
        for position, cells in enumerate(rows):
            cells.append(flags.get(position, ""))
        return Table([*headers, ""], headers[2:], rows, self._lines)


def compare(reports: Mapping[str, Report]) -> "Figure":
    """A Matplotlib figure that overlays the signal and gradient of named reports.

    Args:
        reports: What `diagnose` returned, each under its name in the legend.

    Returns:
        A figure with one panel for the signal and one for the gradient, against depth.

    Examples:
        >>> net, x = nn.Sequential([nn.Dense(8), nn.relu, nn.Dense(8)]), jnp.eye(8)
        >>> report = jinit.diagnose(net, jinit.init(key, net, x), x)
        >>> jinit.compare({"default": report}).savefig("signal.png")
    """
    values = list(reports.values()) if isinstance(reports, Mapping) else []
    if not values or not all(isinstance(value, Report) for value in values):
        raise TypeError(
            'compare needs reports by name: compare({"he": a, "xavier": b}).'
        )
    return plots.plot_many(
        [
            (str(name), report.records(), report._faults)
            for name, report in reports.items()
        ]
    )
