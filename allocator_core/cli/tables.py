"""How commands print tables."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    columns = (Column(header, overflow="fold") for header in headers)
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    # Names and messages come from plugins and drivers: brackets in them aren't markup.
    console = Console(markup=False, emoji=False, highlight=False)
    console.print(table)
    console.print()
