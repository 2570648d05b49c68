"""`allocator-core run`."""

import os
import sys
import types
from pathlib import Path
from typing import Annotated

import typer

import allocator_core as ac
from allocator_core.cli.failure import fail
from allocator_core.cli.report import report_at_exit

# Whatever follows the script's name is the script's.
SETTINGS = {"allow_interspersed_args": False}


def run(
    script: Annotated[Path, typer.Argument(help="A Python program.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="Its own arguments.")] = None,
    allocator: Annotated[str | None, typer.Option(help="An installed Malloc allocator.")] = None,
    report: Annotated[
        Path | None, typer.Option(help="Trace the arrays, and write an HTML report here at exit.")
    ] = None,
) -> None:
    """Run an unchanged program with its NumPy arrays on an allocator."""
    from allocator_core.interop.numpy_arrays import use_for_program

    if not script.is_file():
        fail(f"there is no file {script}")
    try:
        backend = ac.open_backend("host", allocator)
        if report is not None:
            report_at_exit(backend, report, script)
        use_for_program(backend)
    except (ac.AllocatorError, TypeError) as error:
        fail(error)
    _run_as_main(script, arguments or [])


def _run_as_main(script: Path, arguments: list[str]) -> None:
    """As `python script` does. The module stays `__main__` for threads and exit handlers."""
    path = os.path.abspath(script)
    sys.argv = [str(script), *arguments]
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__ = path
    try:
        exec(compile(script.read_bytes(), path, "exec", dont_inherit=True), vars(main))
    except (Exception, KeyboardInterrupt) as error:
        # Typer would take an EOFError for its own, and print our frames above the program's.
        error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
        sys.excepthook(type(error), error, error.__traceback__)
        raise typer.Exit(130 if isinstance(error, KeyboardInterrupt) else 1) from None
