"""A table that shows in a terminal, as text, and in a notebook."""

import dataclasses
import html
import io
from collections.abc import Sequence
from typing import Any, Literal


def figure(number: float | None) -> str:
    """A number for a cell: in full if whole and short, or else to three digits."""
    if number is None:
        return ""
    if abs(number) < 1e7 and number == int(number):
        return f"{number:.0f}"
    return f"{number:.3g}"


@dataclasses.dataclass(frozen=True)
class Table:
    """Rows of text, with notes under them. No text is ever read as markup."""

    headers: Sequence[str]
    numeric: Sequence[str]  # the headers of the columns that align right
    rows: Sequence[Sequence[str]]
    notes: Sequence[str]

    def _alignment(self, header: str) -> Literal["left", "right"]:
        return "right" if header in self.numeric else "left"

    def rich(self) -> Any:
        """The table as an object that Rich prints."""
        from rich import box, console, table, text

        grid = table.Table(
            box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0)
        )
        for header in self.headers:
            grid.add_column(header, justify=self._alignment(header), overflow="fold")
        # Text objects, or Rich would read the brackets of a path as markup.
        for row in self.rows:
            grid.add_row(*map(text.Text, row))
        return console.Group(grid, *map(text.Text, self.notes))

    def text(self) -> str:
        """The table as plain text, as wide as its rows need."""
        from rich.console import Console

        output = io.StringIO()
        plain = Console(file=output, width=1000, color_system=None, force_jupyter=False)
        plain.print(self.rich())
        return "\n".join(line.rstrip() for line in output.getvalue().splitlines())

    def _html_row(self, tag: str, cells: Sequence[str]) -> str:
        row = ""
        for header, cell in zip(self.headers, cells, strict=True):
            style = f"text-align:{self._alignment(header)}"
            row += f'<{tag} style="{style}">{html.escape(cell)}</{tag}>'
        return f"<tr>{row}</tr>"

    def html(self) -> str:
        head = self._html_row("th", self.headers)
        body = "".join(self._html_row("td", row) for row in self.rows)
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self.notes)
        return f"<table><thead>{head}</thead><tbody>{body}</tbody></table>{notes}"


class Tabular:
    """Makes an object show as its `_table()`, in print, Rich or a notebook."""

    def _table(self) -> Table:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self._table().text()

    def __rich__(self) -> Any:
        return self._table().rich()

    def _repr_html_(self) -> str:
        return self._table().html()
