"""What `coord_check` returns."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jinit._diagnostics import plots
from jinit._diagnostics.findings import NOT_MEASURED, listed
from jinit._display.table import Table, Tabular

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# A wrong rule scales a change by a power of √width. This is halfway to the first.
_NEAR_ZERO = 0.25
# muP lets the random part of a sum fade as 1/√width, which is a slope of -0.5.
_FADING = -0.5 - _NEAR_ZERO
LOGITS = "attention logits"
_FAULTS = {
    "not finite": "The output of {} is not finite at some width. Lower the rate.",
    "grows": "The change grows with the width in {}. Check the first of these: its "
    "rate, and for a readout or attention the factor in the model.",
    "shrinks": "The change shrinks with the width in {}. Check the first of these: its "
    "rate may be too small, or a factor be applied twice.",
    "stalls": "The output of {} changes at some widths only. The steps may be too "
    "small for the dtype.",
}


class Change(NamedTuple):
    """The root mean square of the change in a layer's output."""

    total: float
    by_head: float | None  # for a head, the change if only the heads' kernels move


def _slope(widths: Sequence[int], changes: Sequence[float]) -> float:
    """The slope of log change against log width. NaN unless all changes have a log."""
    if not all(0 < change < math.inf for change in changes):
        return math.nan
    return float(np.polyfit(np.log(widths), np.log(changes), 1)[0])


def _fault(name: str, widths: Sequence[int], changes: Sequence[Change]) -> str | None:
    """The key in `_FAULTS` for what is wrong with a layer's changes, or None."""
    totals = [change.total for change in changes]
    slope = _slope(widths, totals)
    if not np.isfinite(totals).all():
        return "not finite"
    if any(totals) and not all(totals):
        return "stalls"
    if slope > _NEAR_ZERO:
        return "grows"
    # q·k is all random at first, so it may fade however the layers learn.
    if name.startswith(LOGITS) or not slope < -_NEAR_ZERO:
        return None
    # A head's first weights pass on the change in its input, and that part may fade.
    # What its own update adds must not.
    by_head = [change.by_head for change in changes if change.by_head is not None]
    if not by_head or slope < _FADING or _slope(widths, by_head) < -_NEAR_ZERO:
        return "shrinks"
    return None


class CoordReport(Tabular):
    """Each layer's change in output at each width. It prints as a table."""

    def __init__(
        self,
        by_width: Mapping[int, Mapping[str, Change]],
        steps: int,
        unseen: Sequence[str],
    ) -> None:
        self._widths, self._steps, self._unseen = list(by_width), steps, unseen
        self._changes: dict[str, list[float]] = {}
        self._faults: dict[str, str] = {}
        for name in by_width[self._widths[0]]:
            changes = [by_name[name] for by_name in by_width.values()]
            self._changes[name] = [change.total for change in changes]
            fault = _fault(name, self._widths, changes)
            if fault:
                self._faults[name] = fault
        self._still = [name for name, sizes in self._changes.items() if not any(sizes)]

    @property
    def slopes(self) -> dict[str, float]:
        """Each layer's slope of log change against log width, in running order.

        It is NaN if a change is zero or not finite.
        """
        return {
            name: _slope(self._widths, sizes) for name, sizes in self._changes.items()
        }

    @property
    def ok(self) -> bool:
        """Whether some layers change, and the verdict finds fault with none."""
        return not self._faults and len(self._still) < len(self._changes)

    @property
    def verdict(self) -> str:
        """In words: the layers whose slope is not near 0, and what to check."""
        lines = []
        for fault, text in _FAULTS.items():
            names = [name for name in self._faults if self._faults[name] == fault]
            if names:
                lines.append(text.format(listed(names)))
        if self.ok:
            lines.append(
                f"Every layer's slope is within {_NEAR_ZERO} of what muP gives."
            )
        if self._still:
            lines.append(
                f"The output of {listed(self._still)} did not change, so it is not "
                "checked. If it is not frozen, take more steps or larger ones."
            )
        return "\n".join(lines)

    def records(self) -> list[dict[str, Any]]:
        """One dict of plain values for each layer, in running order.

        Returns:
            Dicts with the layer's `name`, its `changes` by width, their `slope`, and
            its `fault`: "grows", "shrinks", "stalls", "not finite" or None.
        """
        return [
            {
                "name": name,
                "changes": dict(zip(self._widths, self._changes[name], strict=True)),
                "slope": slope,
                "fault": self._faults.get(name),
            }
            for name, slope in self.slopes.items()
        ]

    def plot(self) -> "Figure":
        """A Matplotlib figure: each layer's change against the width, and its slope."""
        return plots.plot_widths(self._widths, self._changes, self.slopes, _NEAR_ZERO)

    def _table(self) -> Table:
        cells = [
            [
                name,
                *(f"{change:.3g}" for change in self._changes[name]),
                "" if math.isnan(slope) else f"{slope:+.2f}",
                f"<- {self._faults[name]}" if name in self._faults else "",
            ]
            for name, slope in self.slopes.items()
        ]
        steps = f"{self._steps} steps" if self._steps > 1 else "one step"
        notes = [
            f"The root mean square of each output's change in {steps}, by width.",
            *self.verdict.splitlines(),
        ]
        if self._unseen:
            notes.append(f"{NOT_MEASURED}: {listed(self._unseen)}.")
        headers = ("layer", *map(str, self._widths), "slope", "")
        return Table(headers, headers[1:-1], cells, notes)
