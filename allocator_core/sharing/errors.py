"""The ways in which sharing ends with nothing. To users, each is a `SharingError`."""

import contextlib
import traceback
from collections.abc import Iterator

from allocator_core.errors import AllocatorError, SharingError


class TimedOutError(SharingError, TimeoutError):
    """Nothing happened in the time allowed, and nothing was lost."""


class EndOfStreamError(SharingError, EOFError):
    """The other side has closed, and all that it sent has been read."""


class WriterLostError(SharingError):
    """A channel's writer failed or died, and all that it published has been read."""


@contextlib.contextmanager
def as_sharing_error(action: str) -> Iterator[None]:
    try:
        yield
    except (OSError, AllocatorError) as error:
        # The stack frames hold descriptors, and an error may be kept, or sit in a cycle.
        traceback.clear_frames(error.__traceback__)
        if isinstance(error, AllocatorError):
            raise
        raise SharingError(f"cannot {action}: {error}.") from error
