# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
# cython: auto_pickle=False
"""Which bytes the host's own kernels are working on. They run on their callers' threads."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import cython

from allocator_core.system.waiting import wait_until

if not cython.compiled:  # the .pxd imports these
    from allocator_core.regions.allocation import Allocation, Segment
    from allocator_core.system.waiting import Lock

    pthread_self = int


class Use:
    """One argument of a running kernel."""

    if TYPE_CHECKING:
        allocation: Allocation
        start: int
        stop: int
        thread: int
        writes: bool
        has_ended: bool

    def conflicts(self, allocation: Allocation, start: int, stop: int, writes: bool) -> bool:
        if self.thread == pthread_self() or not (writes or self.writes):
            return False
        if self.allocation is allocation:
            return max(start, self.start) < min(stop, self.stop)
        for alias, shift in allocation.aliases or ():
            if alias is self.allocation and (
                max(start, self.start + shift) < min(stop, self.stop + shift)
            ):
                return True
        return False

    def is_over(self) -> bool:
        return self.has_ended


class HostLaunches:
    """A kernel holds no lock. Other threads wait for it only if they want the same bytes.

    Callers hold the lock.
    """

    def __init__(self, lock: Lock) -> None:
        self.lock = lock
        self.uses: list[Use] = []

    def begin(self, allocation: Allocation, start: int, stop: int, writes: bool) -> Use:
        use = Use.__new__(Use)
        use.allocation, use.start, use.stop, use.writes = allocation, start, stop, writes
        use.thread = pthread_self()
        self.uses.append(use)
        return use

    def end(self, use: Use) -> int:
        self.uses.remove(use)
        use.has_ended = True
        return 0

    def uses_segment(self, segment: Segment) -> bool:
        for use in self.uses:  # noqa: SIM110, as a generator would make this a closure
            if use.allocation.segment is segment:
                return True
        return False

    def wait_once(self, allocation: Allocation, start: int, stop: int, writes: bool) -> bool:
        """Wait for a kernel that is in the way, if any. The lock was then let go meanwhile."""
        for use in self.uses:
            if use.conflicts(allocation, start, stop, writes):
                self.lock.call_without(functools.partial(wait_until, use.is_over))
                return True
        return False

    def wait(self, allocation: Allocation, start: int, stop: int, writes: bool) -> int:
        while self.wait_once(allocation, start, stop, writes):
            pass
        return 0

    def forget_other_threads(self) -> int:
        """A forked child has none."""
        for use in self.uses[:]:
            if use.thread != pthread_self():
                self.end(use)
        return 0
