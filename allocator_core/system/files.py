"""Writes a file whole or not at all."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]


@contextlib.contextmanager
def replacing(path: PathLike, *, even_read_only: bool = False) -> Iterator[Path]:
    """Yield a name to write to, which takes the place of `path` if the block ends well."""
    if os.path.exists(path) and not os.path.isfile(path):
        yield Path(path)  # a pipe or a device, which must stay one
        return
    target = Path(path).resolve()
    draft = target.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        mode = target.stat().st_mode & 0o777 if target.exists() else 0o666
        draft.touch(mode | 0o200 if even_read_only else mode, exist_ok=False)
        yield draft
        with open(draft, "rb") as written:
            os.fsync(written.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        os.replace(draft, target)
    except OSError as error:
        if error.errno is None:
            raise
        # The draft's name would mean nothing to the user.
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def encodable(text: str) -> str:
    """A file's name may hold bytes that aren't UTF-8."""
    return text.encode(errors="backslashreplace").decode()
