"""The `allocator-core` command. Each subcommand has a module of its own."""

import sys


def main() -> None:
    if sys.argv[1:2] == ["run"]:
        # It shares its process with the user's program, which mustn't pay for Typer.
        from allocator_core.cli.run import run

        run(sys.argv[2:])
    else:
        from allocator_core.cli.commands import app

        app()
