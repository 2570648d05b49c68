"""The ways in which sharing ends with nothing. To users, each is a `SharingError`."""

import traceback
from typing import Any

from allocator_core.errors import AllocatorError, SharingError


class TimedOutError(SharingError, TimeoutError):
    """Nothing happened in the time allowed, and nothing was lost."""


class EndOfStreamError(SharingError, EOFError):
    """The other side has closed, and all that it sent has been read."""


class as_sharing_error:
    """Turns an `OSError` in a `with` block into an error that names the action."""

    def __init__(self, action: str) -> None:
        self._action = action

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, frames: Any) -> None:
        if isinstance(error, (OSError, AllocatorError)):
            # The stack frames hold descriptors, and an error may be kept, or sit in a cycle.
            traceback.clear_frames(frames)
            if not isinstance(error, AllocatorError):
                raise SharingError(f"cannot {self._action}: {error}.") from error
