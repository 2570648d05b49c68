"""`allocator-core report`: a saved trace as a page."""

from pathlib import Path
from typing import Annotated

import typer

import allocator_core as ac
from allocator_core.cli.failure import check_output, fail, failing_on_bad_input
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
    check_output(output, file)
    if csv:
        check_output(csv, file, "--csv")
        if csv.resolve() == output.resolve():
            fail(f"the page also goes to {csv}. Give --csv another name.")
    with failing_on_bad_input(output):
        trace = ac.load_trace(file)
        if csv:
            trace.export_lifetimes(csv)
        trace.write_report(output)

    left = sum(usage.bytes for usage in trace.live_by_site())
    typer.echo(f"peak             {format_bytes(trace.peak_bytes)}")
    typer.echo(f"live at the end  {format_bytes(left)}")
    typer.echo(f"report           {output}")
    if csv:
        typer.echo(f"lifetimes        {csv}")
