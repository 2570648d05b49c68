"""`allocator-core report`: a saved trace as a page."""

from pathlib import Path
from typing import Annotated

import typer

import allocator_core as ac
from allocator_core.cli.failure import fail
from allocator_core.errors import format_bytes


def report(
    file: Annotated[Path, typer.Argument(metavar="TRACE", help="A file from Trace.save().")],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Where the page goes.", show_default="NAME.html, here"),
    ] = None,
    csv: Annotated[
        Path | None, typer.Option(help="Also write the regions' lifetimes, for `plan`.")
    ] = None,
) -> None:
    """Write one HTML page on where a traced program's memory went."""
    output = output or Path(f"{file.stem}.html")
    try:
        trace = ac.load_trace(file)
        for option, path in (("--output", output), ("--csv", csv)):
            if path and path.exists() and path.samefile(file):
                fail(f"{path} is the trace itself. Give {option} another name.")
        if csv:
            if csv.resolve() == output.resolve():
                fail(f"the page also goes to {csv}. Give --csv another name.")
            trace.export_lifetimes(csv)
        trace.write_report(output)
    except OSError as error:
        fail(f"{error.filename or output}: {error.strerror}")
    except (ValueError, ModuleNotFoundError) as error:
        fail(error)

    left = sum(usage.bytes for usage in trace.live_by_site())
    typer.echo(f"peak             {format_bytes(trace.peak_bytes)}")
    typer.echo(f"live at the end  {format_bytes(left)}")
    typer.echo(f"report           {output}")
    if csv:
        typer.echo(f"lifetimes        {csv}")
