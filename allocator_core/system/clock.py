# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""The time, for compiled code that may not call Python."""

import cython
from cython.cimports.posix.time import CLOCK_MONOTONIC, clock_gettime, timespec


def now() -> float:
    """As `time.monotonic`."""
    return nanoseconds() * 1e-9


def nanoseconds() -> int:
    time = cython.declare(timespec)
    clock_gettime(CLOCK_MONOTONIC, cython.address(time))
    return cython.cast(cython.longlong, time.tv_sec) * 1_000_000_000 + time.tv_nsec  # type: ignore[no-any-return]
