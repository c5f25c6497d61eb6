"""What `diagnose` returns, and several of them side by side."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from jinit._diagnostics import plots
from jinit._diagnostics.findings import Finding
from jinit._diagnostics.passes import Passes
from jinit._diagnostics.rows import Row
from jinit._display.table import Table, Tabular

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_RECORD = (
    "name path index layer mean std grad_std dead saturated nonfinite grad_nonfinite "
    "stream share entropy"
).split()


_BESIDE = {"stream": ".3g", "share": ".1%", "entropy": ".0%"}


def _cell(row: Row, field: str) -> str:
    value = getattr(row, field)
    return "" if value is None else format(value, _BESIDE[field])


def _share(share: float) -> str:
    return f"{share:.0%}" if share >= 0.005 else ""


def _nonfinite(row: Row) -> str:
    if row.nonfinite:
        return f"{row.nonfinite:,}"
    return f"{row.grad_nonfinite:,} in grad" if row.grad_nonfinite else ""


class Report(Tabular):
    """Each layer's statistics for one batch, and a verdict. It prints as a table.

    `diagnose` makes one.

    Examples:
        >>> net, x = nn.Sequential([nn.Dense(8), nn.relu, nn.Dense(8)]), jnp.eye(8)
        >>> report = jinit.diagnose(net, jinit.init(key, net, x), x)
        >>> report.ok, [row["path"] for row in report.records()]
        (True, ['layers_0', 'layers_2'])
    """

    def __init__(
        self, passes: Passes, findings: Sequence[Finding], unseen: Sequence[str]
    ) -> None:
        self._rows = rows = passes.first.rows
        self._unseen = unseen
        self._findings = [each for each in findings if not each.is_doubtful]
        self._notes = [each.message for each in findings if each.is_doubtful]
        later = rows if self._findings else passes.started.rows
        self._unchecked = sum(not row.has_gradient for row in later)
        self._waiting = sum(not row.has_gradient for row in rows) - self._unchecked

    @property
    def ok(self) -> bool:
        """Whether nothing was found that would keep the model from training."""
        return not self._findings

    @property
    def verdict(self) -> str:
        """In words: where things first go wrong and what to try, then any doubts."""
        lines = [each.message for each in self._findings] or [self._all_clear()]
        return "\n".join([*lines, *(f"Note: {note}" for note in self._notes)])

    def _all_clear(self) -> str:
        count = len(self._rows)
        layers = f"these {count} layers" if count > 1 else "this layer"
        verdict = f"No signal vanishes, explodes or turns NaN in {layers}."
        if self._waiting > 0:
            verdict += (
                f" The gradient of {self._waiting} of them was checked as it will flow "
                "once the zero weights have moved."
            )
        if self._unchecked:
            verdict += (
                f" The gradient of {self._unchecked} of them could not be checked, "
                "being frozen, or behind zero weights, a step or a custom derivative."
            )
        return verdict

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
        return [{name: getattr(row, name) for name in _RECORD} for row in self._rows]

    def plot(self) -> "Figure":
        """A Matplotlib figure: signal, gradient, stream and attention against depth."""
        return plots.plot_one(self._rows, self._findings)

    def _table(self) -> Table:
        flags = {each.position: each.kind for each in reversed(self._findings)}
        beside = [
            field
            for field in _BESIDE
            if any(getattr(row, field) is not None for row in self._rows)
        ]
        cells = [
            [
                row.name,
                row.layer,
                *(f"{value:.3g}" for value in (row.mean, row.std, row.grad_std)),
                _share(row.dead),
                _share(row.saturated),
                _nonfinite(row),
                *(_cell(row, field) for field in beside),
                f"<- {flags[position]}" if position in flags else "",
            ]
            for position, row in enumerate(self._rows)
        ]
        notes = self.verdict.splitlines()
        if self._unseen:
            more = f" and {len(self._unseen) - 3} more" * (len(self._unseen) > 3)
            notes.append(
                "Not measured, being unused or inside a while loop: "
                f"{', '.join(self._unseen[:3])}{more}."
            )
        headers = (
            "layer",
            "kind",
            "mean",
            "std",
            "grad std",
            "dead",
            "saturated",
            "non-finite",
            *beside,
            "",
        )
        return Table(headers, headers[2:-1], cells, notes)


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
    if (
        not isinstance(reports, Mapping)
        or not reports
        or not all(isinstance(each, Report) for each in reports.values())
    ):
        raise TypeError(
            'compare needs reports by name: compare({"he": a, "xavier": b}).'
        )
    return plots.plot_many(
        {str(name): (each._rows, each._findings) for name, each in reports.items()}
    )
