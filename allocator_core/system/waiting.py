# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""The one way to wait: spin for a moment, then sleep, and let Ctrl-C through."""

from collections.abc import Callable
from typing import Any

import cython
from cython.cimports.allocator_core.system.polling import poll, pollfd
from cython.cimports.allocator_core.system.threads import (
    FUTEX_WAIT_PRIVATE,
    FUTEX_WAKE_PRIVATE,
    SYS_futex,
    sched_yield,
    syscall,
)
from cython.cimports.cpython.exc import PyErr_CheckSignals
from cython.cimports.libc.math import INFINITY
from cython.cimports.posix.time import timespec

if not cython.compiled:  # the .pxd imports this
    from allocator_core.system.clock import now

_SHORTEST_NAP, _LONGEST_NAP = 10e-6, 5e-3
_LONGEST_SLEEP = 86400.0


def sleep_on(word: Any, expected: int, seconds: float) -> None:
    """Sleep while `word` holds `expected`. A signal or `wake_on` may end that early."""
    limit = cython.declare(timespec)
    seconds = max(0.0, min(seconds, _LONGEST_SLEEP))
    limit.tv_sec = cython.cast(cython.long, seconds)
    limit.tv_nsec = cython.cast(cython.long, (seconds - limit.tv_sec) * 1e9)
    syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, expected, cython.address(limit))


def wake_on(word: Any, threads: int) -> None:
    """Safe on any thread, a driver's too."""
    syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, threads)


def back_off(waited: float, spin_seconds: float) -> None:
    """One step of a wait that nobody will signal. A nap adds about 3% to the time so far."""
    if waited < spin_seconds:
        sched_yield()  # Whoever is awaited may need this core.
    else:
        unused = 0
        sleep_on(cython.address(unused), 0, max(_SHORTEST_NAP, min(waited / 32, _LONGEST_NAP)))


def pause(started: float, spin_seconds: float) -> int:
    """`back_off` for a caller that has the GIL. Raises what a signal handler raises."""
    with cython.nogil:
        back_off(now() - started, spin_seconds)
    return PyErr_CheckSignals()  # type: ignore[no-any-return]


def wait_until(
    condition: Callable[[], object], seconds: float = INFINITY, spin_seconds: float = 0
) -> bool:
    """Poll `condition`, and tell whether it came true in time."""
    started = now()
    while not condition():
        if now() - started >= seconds:
            return False
        pause(started, spin_seconds)
    return True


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
        milliseconds = cython.cast(cython.int, min(left, _LONGEST_SLEEP) * 1e3) + 1
    for index in range(count):
        watch[index].revents = 0
    with cython.nogil:
        poll(watch, count, milliseconds)
    return left > 0


def wait_for_descriptor(descriptor: int, events: int, deadline: float) -> bool:
    """Tell whether one of `poll`'s `events`, or a hang-up, came in time."""
    watch = cython.declare(pollfd)
    watch.fd, watch.events = descriptor, events
    while True:
        PyErr_CheckSignals()
        if not poll_until(cython.address(watch), 1, deadline):
            return False
        if watch.revents:
            return True
