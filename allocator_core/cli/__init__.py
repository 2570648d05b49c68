"""The `allocator-core` command. Each subcommand has a module of its own."""

import sys


def main() -> None:
    if sys.argv[1:2] == ["run"]:
        # Importing Typer would delay the user's program.
        from allocator_core.cli.run import run

        run(sys.argv[2:])
    else:
        from allocator_core.cli.commands import app

        app()
