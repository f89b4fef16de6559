"""The commands' tables."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Column, Table


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], numeric: Sequence[str] = ()) -> None:
    """Cells are plain text, and a file or a pipe gets each row on one line."""
    columns = (Column(each, justify="right" if each in numeric else "left", overflow="fold") for each in headings)
    table, console = Table(*columns, box=None, pad_edge=False), Console(markup=False, emoji=False, highlight=False)
    for row in rows:
        table.add_row(*map(str, row))
    if not console.is_terminal:
        console.width = 10_000
    console.print(table)
