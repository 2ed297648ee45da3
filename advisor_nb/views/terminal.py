"""A result as text: the summary, then as many columns of each table as the width allows."""

from __future__ import annotations

import io
from typing import TextIO

import xarray as xr
from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from advisor_nb.views import report, text

_ROWS = 12
_GAP = 2
_NAME_WIDTH_KEPT = 36
_NAME_WIDTH_KEPT_SHARE = 0.4


def show(ds: xr.Dataset, file: TextIO | None = None, *, rows: int = _ROWS) -> None:
    """Print to `file`, by default standard output, at the terminal's width."""
    _print(report.build(ds, rows), Console(file=file, force_jupyter=False))


def as_text(ds: xr.Dataset, *, width: int = 110, rows: int = _ROWS) -> str:
    """What `show` prints, without styles."""
    buffer = io.StringIO()
    console = Console(file=buffer, width=width, color_system=None, force_jupyter=False, legacy_windows=False)
    _print(report.build(ds, rows), console)
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())


def _print(content: report.Report, console: Console) -> None:
    # Every string goes in as Text, which rich does not read as markup.
    def literal(words: str, style: str = "") -> Text:
        return Text(words.encode(console.encoding, "replace").decode(console.encoding), style)

    for headline in content.headlines:
        console.print(literal(headline, "bold"))
    for fact in content.facts:
        console.print(literal(fact))
    for warning in content.warnings:
        console.print(literal(f"Warning: {warning}", "yellow"))

    shown: list[report.Column] = []
    for table in content.tables:
        columns, name_width = _fit(table, console.width)
        shown += columns
        grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, _GAP - 1, 0, 0))
        grid.add_column(literal(table.columns[0].title), no_wrap=True, max_width=name_width, overflow="crop")
        for column in columns:
            title = literal(column.title)
            grid.add_column(
                title, justify="right" if column.numeric else "left", no_wrap=True, overflow="crop"
            )
        names = [text.short_name(name, name_width) for name in table.columns[0].cells]
        for row in zip(names, *(column.marked for column in columns), strict=True):
            grid.add_row(*map(literal, row))
        console.print()
        console.print(literal(table.title, "bold"))
        console.print(grid)
        if table.rows_left_out:
            console.print(literal(f"and {table.rows_left_out:,} more", "dim"))
    if notes := report.legend(shown):
        console.print()
        console.print(literal("\n".join(notes), "dim"))


def _fit(table: report.Table, width: int) -> tuple[list[report.Column], int]:
    """The columns after the name that fit, and the width that they leave for the name."""
    names, *columns = table.columns
    longest = max(cell_len(name) for name in [names.title, *names.cells])
    wanted = min(longest, max(_NAME_WIDTH_KEPT, int(width * _NAME_WIDTH_KEPT_SHARE)))
    while True:
        room = width - sum(_width(column) + _GAP for column in columns)
        least_needed = max(reversed(columns), key=lambda column: column.rank)
        if room >= wanted or least_needed.rank == 0:
            return columns, max(room, 10)
        columns.remove(least_needed)


def _width(column: report.Column) -> int:
    return max(cell_len(cell) for cell in [column.title, *column.marked])
