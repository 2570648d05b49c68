"""How commands print tables and reasons."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table

from allocator_core.errors import AllocatorError


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    columns = (Column(header, overflow="fold") for header in headers)
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    # Names and messages come from plugins and drivers: brackets in them aren't markup.
    console = Console(markup=False, emoji=False, highlight=False)
    console.print(table)
    console.print()


def reason(fault: BaseException) -> str:
    """Put a fault on one line. Our own messages stand alone; others need their type."""
    text = str(fault) if isinstance(fault, AllocatorError) else f"{type(fault).__name__}: {fault}"
    return " ".join(text.split())
