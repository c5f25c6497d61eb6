"""What `diagnose` returns, and several of them side by side."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from jinit._diagnostics import plots
from jinit._diagnostics.rows import Row
from jinit._diagnostics.verdict import problems
from jinit._display.table import Table, Tabular

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_RECORD = (
    "name path index layer mean std grad_std dead saturated nonfinite grad_nonfinite"
).split()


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

    def __init__(self, rows: Sequence[Row], loss: float, unseen: Sequence[str]) -> None:
        self._rows = rows
        self._unseen = unseen
        self._problems = problems(rows, loss)

    @property
    def ok(self) -> bool:
        """Whether no signal vanishes, explodes or turns NaN."""
        return not self._problems

    @property
    def verdict(self) -> str:
        """In words: where things first go wrong, and what to try."""
        if self._problems:
            return "\n".join(each.message for each in self._problems)
        count = len(self._rows)
        layers = f"these {count} layers" if count > 1 else "this layer"
        verdict = f"No signal vanishes, explodes or turns NaN in {layers}."
        if unchecked := sum(not row.has_gradient for row in self._rows):
            verdict += (
                f" The gradient of {unchecked} of them could not be checked, being "
                "behind zero weights, frozen, or unused by the loss."
            )
        return verdict

    def records(self) -> list[dict[str, Any]]:
        """One dict of plain values for each layer, in the order in which they ran.

        Returns:
            Dicts with the layer's `name`, `path`, `index` in a stack and kind of
            `layer`; its output's `mean` and `std`, and its gradient's `grad_std`; the
            shares of `dead` units and `saturated` values; and the counts of
            `nonfinite` and `grad_nonfinite` values.
        """
        return [{name: getattr(row, name) for name in _RECORD} for row in self._rows]

    def plot(self) -> "Figure":
        """A Matplotlib figure: signal and gradient against depth, and histograms."""
        return plots.plot_one(self._rows, self._problems)

    def _table(self) -> Table:
        flags = {each.position: each.kind for each in reversed(self._problems)}
        cells = [
            [
                row.name,
                row.layer,
                *(f"{value:.3g}" for value in (row.mean, row.std, row.grad_std)),
                _share(row.dead),
                _share(row.saturated),
                _nonfinite(row),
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
        {str(name): (each._rows, each._problems) for name, each in reports.items()}
    )
