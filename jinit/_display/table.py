"""A table that shows in a terminal, as text, and in a notebook."""

import dataclasses
import html
import io
from collections.abc import Sequence
from typing import Any


def figure(number: float | None) -> str:
    if number is None:
        return ""
    is_whole = abs(number) < 1e7 and number == int(number)
    return f"{number:.0f}" if is_whole else f"{number:.3g}"


@dataclasses.dataclass(frozen=True)
class Table:
    headers: Sequence[str]
    numeric: Sequence[str]  # the headers of the columns that align right
    rows: Sequence[Sequence[str]]
    notes: Sequence[str]

    def rich(self) -> Any:
        from rich import box, console, table, text

        grid = table.Table(
            box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0)
        )
        for header in self.headers:
            side: Any = "right" if header in self.numeric else "left"
            grid.add_column(header, justify=side, overflow="fold")
        # Text objects, or Rich would read the brackets of a path as markup.
        for row in self.rows:
            grid.add_row(*map(text.Text, row))
        return console.Group(grid, *map(text.Text, self.notes))

    def text(self) -> str:
        from rich.console import Console

        output = io.StringIO()
        Console(file=output, width=1000, color_system=None, force_jupyter=False).print(
            self.rich()
        )
        return "\n".join(line.rstrip() for line in output.getvalue().splitlines())

    def html(self) -> str:
        def line(tag: str, cells: Sequence[str]) -> str:
            sides = (
                "right" if each in self.numeric else "left" for each in self.headers
            )
            return "<tr>{}</tr>".format(
                "".join(
                    f'<{tag} style="text-align:{side}">{html.escape(cell)}</{tag}>'
                    for side, cell in zip(sides, cells, strict=True)
                )
            )

        body = "".join(line("td", row) for row in self.rows)
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self.notes)
        head = line("th", self.headers)
        return f"<table><thead>{head}</thead><tbody>{body}</tbody></table>{notes}"


class Tabular:
    """Prints as its table, everywhere."""

    def _table(self) -> Table:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self._table().text()

    def __rich__(self) -> Any:
        return self._table().rich()

    def _repr_html_(self) -> str:
        return self._table().html()
