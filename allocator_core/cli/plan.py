"""`allocator-core plan`: offsets for the blocks of a CSV file."""

from pathlib import Path
from typing import Annotated

import typer

from allocator_core.cli.failure import fail
from allocator_core.errors import format_bytes
from allocator_core.planning import DEFAULT_TIME_LIMIT


def plan(
    file: Annotated[Path, typer.Argument(help="A CSV file with the columns id,lower,upper,size.")],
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
    from allocator_core.planning.lifetime_csv import read_lifetimes, write_lifetimes
    from allocator_core.planning.planner import plan_offsets

    output = output or Path(f"{file.stem}.offsets.csv")
    try:
        blocks = read_lifetimes(file)
        if output.exists() and output.samefile(file):
            fail(f"{output} is the input file. Give --output another name.")
        result = plan_offsets(blocks.values(), alignment, strategy, time_limit=time_limit)
        placed = zip(blocks.items(), result.offsets, strict=True)
        write_lifetimes(output, ((name, *life, at) for (name, life), at in placed), ["offset"])
    except OSError as error:
        fail(f"{error.filename or output}: {error.strerror}")
    except (ValueError, ModuleNotFoundError) as error:
        fail(error)

    excess = result.size / result.lower_bound - 1 if result.lower_bound else 0
    typer.echo(f"blocks       {len(blocks)}")
    typer.echo(f"lower bound  {result.lower_bound} bytes ({format_bytes(result.lower_bound)})")
    typer.echo(
        f"size         {result.size} bytes ({format_bytes(result.size)}), "
        f"{excess:.2%} over the lower bound"
    )
    typer.echo(f"offsets      {output}")
