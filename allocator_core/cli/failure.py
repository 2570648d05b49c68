"""How a command gives up."""

from typing import NoReturn

import typer


def fail(reason: object) -> NoReturn:
    """Print one line on standard error and exit with status 1."""
    typer.echo(f"error: {' '.join(str(reason).split())}", err=True)
    raise typer.Exit(1)
