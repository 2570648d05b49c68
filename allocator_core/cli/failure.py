"""How a command gives up."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import NoReturn


def fail(reason: object) -> NoReturn:
    """Print one line on standard error and exit with status 1."""
    print("error:", *str(reason).split(), file=sys.stderr, flush=True)
    sys.exit(1)


@contextlib.contextmanager
def failing_on_bad_input(output: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        fail(f"{error.filename or output}: {error.strerror}")
    except (ValueError, ModuleNotFoundError) as error:
        fail(error)


def check_output(
    path: str | os.PathLike[str], source: str | os.PathLike[str] | None, option: str = "--output"
) -> None:
    """Refuse, before any work, a file that can't or mustn't be written."""
    folder = os.path.dirname(os.path.realpath(path))
    is_stream = os.path.exists(path) and not os.path.isfile(path)
    if os.path.isdir(path):
        fail(f"cannot write {path}: it is a folder. Give {option} a file's name.")
    if not is_stream and not os.access(folder, os.W_OK | os.X_OK):
        fail(f"cannot write {path}: there is no folder {folder} that you can write to.")
    with contextlib.suppress(OSError):
        if source and os.path.samefile(path, source):
            fail(f"cannot write {path}: it is the input. Give {option} another name.")
