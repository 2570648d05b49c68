"""`allocator-core plan`: offsets for the blocks of a CSV file."""

from pathlib import Path
from typing import Annotated

import typer

from allocator_core.cli.failure import check_output, failing_on_bad_input
from allocator_core.errors import format_bytes
from allocator_core.planning import DEFAULT_TIME_LIMIT
from allocator_core.planning.lifetime_csv import BlockList, read_blocks, write_lifetimes
from allocator_core.planning.planner import plan_offsets


def plan(
    file: Annotated[
        Path,
        typer.Argument(help="A CSV file: id,lower,upper,size, and perhaps alignment and offset."),
    ],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", help="Where the offsets go.", show_default="NAME.offsets.csv, here"
        ),
    ] = None,
    alignment: Annotated[int, typer.Option(help="Offsets are multiples of this.")] = 1,
    strategy: Annotated[str, typer.Option(help="greedy or exact.")] = "greedy",
    time_limit: Annotated[
        float, typer.Option(help="Seconds for the exact search.")
    ] = DEFAULT_TIME_LIMIT,
) -> None:
    """Lay out blocks with known lifetimes in one allocation, and write their offsets."""
    output = output or Path(f"{file.stem}.offsets.csv")
    check_output(output, file)
    with failing_on_bad_input(output):
        blocks = read_blocks(file)
        result = plan_offsets(
            blocks.lifetimes.values(),
            alignment,
            strategy,
            time_limit=time_limit,
            alignments=blocks.alignments,
            fixed_offsets=blocks.fixed_offsets,
            names=[
                f"{name!r} on line {line}"
                for name, line in zip(blocks.lifetimes, blocks.lines, strict=True)
            ],
        )
        _write(output, blocks, result.offsets)

    if "gaps" in blocks.unused_columns:
        typer.echo("note: gaps is not used: a block keeps its bytes for its whole life", err=True)
    if others := sorted(blocks.unused_columns - {"gaps", ""}):
        typer.echo(f"note: other columns are not used: {', '.join(map(repr, others))}", err=True)
    if comments := blocks.comment_lines:
        lines = ", ".join(map(str, comments[:5])) + (", ..." if comments[5:] else "")
        typer.echo(f"note: lines that start with # are left out: {lines}", err=True)
    fixed = sum(offset is not None for offset in blocks.fixed_offsets)
    excess = result.size / result.lower_bound - 1 if result.lower_bound else 0
    typer.echo(
        f"blocks       {len(blocks.lifetimes)}" + (f", {fixed} of them fixed" if fixed else "")
    )
    typer.echo(f"lower bound  {result.lower_bound} bytes ({format_bytes(result.lower_bound)})")
    typer.echo(
        f"size         {result.size} bytes ({format_bytes(result.size)}), "
        f"{excess:.2%} over the lower bound"
    )
    typer.echo(f"offsets      {output}")


def _write(output: Path, blocks: BlockList, offsets: list[int]) -> None:
    extra = {"offset": offsets}
    if any(blocks.alignments):
        extra = {"alignment": [alignment or 1 for alignment in blocks.alignments], **extra}
    rows = zip(blocks.lifetimes.items(), *extra.values(), strict=True)
    write_lifetimes(output, ((name, *life, *more) for (name, life), *more in rows), extra)
