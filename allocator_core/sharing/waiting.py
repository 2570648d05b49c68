"""Deadlines, and the two ways in which a wait ends with nothing."""

import math
import select
import time

from allocator_core.errors import SharingError

_LONGEST_POLL_SECONDS = 86400.0


class TimedOutError(SharingError, TimeoutError):
    """Nothing happened in the time allowed, and nothing was lost."""


class EndOfStreamError(SharingError, EOFError):
    """The other side has closed, and all that it sent has been read."""


def deadline_after(timeout: float | None) -> float:
    """A time on the monotonic clock, which is infinite for no timeout."""
    if timeout is None:
        return math.inf
    if not timeout >= 0:
        raise ValueError(f"timeout must be None or a number of seconds from 0, not {timeout!r}")
    return time.monotonic() + timeout


def wait_for_descriptor(descriptor: int, events: int, deadline: float) -> bool:
    poller = select.poll()
    poller.register(descriptor, events)
    while (left := deadline - time.monotonic()) > 0:
        if poller.poll(min(left, _LONGEST_POLL_SECONDS) * 1000):
            return True
    return False
