# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""Deadlines, and the two ways in which a wait ends with nothing."""

from __future__ import annotations

from typing import Any

import cython
from cython.cimports.allocator_core.sharing.system import poll, pollfd
from cython.cimports.cpython.exc import PyErr_CheckSignals
from cython.cimports.libc.math import INFINITY

from allocator_core.errors import SharingError

if not cython.compiled:  # the .pxd imports this
    from allocator_core.system.clock import now

_LONGEST_POLL_SECONDS = cython.declare(cython.double, 86400.0)


class TimedOutError(SharingError, TimeoutError):
    """Nothing happened in the time allowed, and nothing was lost."""


class EndOfStreamError(SharingError, EOFError):
    """The other side has closed, and all that it sent has been read."""


def deadline_after(timeout: float | None) -> float:
    """A time on the monotonic clock, which is infinite for no timeout."""
    if timeout is None:
        return INFINITY  # type: ignore[no-any-return]
    if not timeout >= 0:
        raise ValueError(f"timeout must be None or a number of seconds from 0, not {timeout!r}")
    # Added to a NumPy float32, the clock would be rounded to that.
    return now() + float(timeout)


def poll_until(watch: Any, count: int, deadline: float) -> bool:
    """One `poll`, which a signal may cut short. Tell whether there was any time left for it."""
    left = deadline - now()
    milliseconds = 0
    if left == INFINITY:
        milliseconds = -1  # A timer would have to be cancelled on waking.
    elif left > 0:
        milliseconds = cython.cast(cython.int, min(left, _LONGEST_POLL_SECONDS) * 1e3) + 1
    for index in range(count):
        watch[index].revents = 0
    with cython.nogil:
        poll(watch, count, milliseconds)
    return left > 0


def wait_for_descriptor(descriptor: int, events: int, deadline: float) -> bool:
    watch = cython.declare(pollfd)
    watch.fd, watch.events = descriptor, events
    while True:
        PyErr_CheckSignals()
        if not poll_until(cython.address(watch), 1, deadline):
            return False
        if watch.revents:
            return True
