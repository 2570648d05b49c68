# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""Wakes the threads that wait for a change, with no lock and no GIL."""

import cython
from cython.cimports.allocator_core.backends.gles.system import (
    FUTEX_WAIT_PRIVATE,
    FUTEX_WAKE_PRIVATE,
    SEQUENTIAL,
    SYS_futex,
    add,
    load,
    store,
    syscall,
)
from cython.cimports.allocator_core.system.clock import nanoseconds
from cython.cimports.allocator_core.system.threads import sched_yield
from cython.cimports.libc.limits import INT_MAX

# Waking a thread takes longer than a small launch does, and a round trip would do it twice.
_SPIN_NANOSECONDS = 250_000
# A yield that lasts this long went to a thread with real work. A sleeper gets its core back sooner.
_CROWDED_NANOSECONDS, _REST_NANOSECONDS = 1_000_000, 50_000_000


class Bell:
    """A waiter takes the `count`, looks at the state, and waits with that count as `seen`."""

    def __init__(self) -> None:
        self.rings = self.sleepers = self.resting_until = 0

    def count(self) -> int:
        return load(cython.address(self.rings), SEQUENTIAL)  # type: ignore[no-any-return]

    def ring(self) -> None:
        add(cython.address(self.rings), 1, SEQUENTIAL)
        if load(cython.address(self.sleepers), SEQUENTIAL):
            syscall(SYS_futex, cython.address(self.rings), FUTEX_WAKE_PRIVATE, INT_MAX, cython.NULL)

    def _spin(self, seen: int) -> None:
        start = now = nanoseconds()
        if now < load(cython.address(self.resting_until), SEQUENTIAL):
            return
        while self.count() == seen and now < start + _SPIN_NANOSECONDS:
            # The ringer, or a software renderer's threads, may need this core.
            sched_yield()
            now = nanoseconds()
        if now > start + _CROWDED_NANOSECONDS:
            store(cython.address(self.resting_until), now + _REST_NANOSECONDS, SEQUENTIAL)

    def wait(self, seen: int) -> bool:
        """Tell whether it rang, before a signal came or a tenth of a second passed."""
        self._spin(seen)
        if self.count() == seen:
            self.sleep(seen, True)
        return self.count() != seen

    def sleep(self, seen: int, briefly: bool) -> None:
        # This call takes two longs, which a 32-bit system's `timespec` need not be.
        limit = cython.declare(cython.long[2])
        limit[0], limit[1] = 0, 100_000_000
        timeout = cython.address(limit[0]) if briefly else cython.NULL
        add(cython.address(self.sleepers), 1, SEQUENTIAL)
        syscall(SYS_futex, cython.address(self.rings), FUTEX_WAIT_PRIVATE, seen, timeout)
        add(cython.address(self.sleepers), -1, SEQUENTIAL)
