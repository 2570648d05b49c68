"""Calls an import's `on_release` once its last view, command and reader has let go."""

import contextlib
import time
from collections.abc import Callable

from allocator_core.access.allocation import Allocation
from allocator_core.pool.attachment import Attachment, is_over
from allocator_core.regions.manager import MemoryManager
from allocator_core.regions.pins import Lease
from allocator_core.system import background, lifecycle
from allocator_core.system.interrupts import uninterrupted
from allocator_core.system.unraisable import call_unraisably

_SHORTEST_POLL, _LONGEST_POLL = 0.0002, 0.002


class Notices(Attachment):
    """Those of one backend that are still to come. Closing it frees their regions."""

    def __init__(self, manager: MemoryManager) -> None:
        self._manager = manager
        self._waiting: dict[Notice, None] = {}
        manager.pool.attach(self)

    def lease(self, allocation: Allocation, on_release: Callable[[], object]) -> Lease:
        notice = Notice(self._manager, allocation, on_release, self._waiting)
        lease = _NoticeLease()
        lease.notice, lease.holders, lease.is_recycled = notice, notice.holders, True
        lease.at_end = notice.begin
        return lease

    def release_unpinned(self) -> bool:
        for notice in list(self._waiting):
            if not notice.allocation.is_pinned:
                notice.holders.clear()
                notice.begin()
        return not self._waiting


class _NoticeLease(Lease):
    __slots__ = ("notice",)
    notice: "Notice"

    def after_free(self) -> Callable[[], object]:
        super().after_free()
        return self.notice.poll


class Notice:
    """It waits for the lease's end, and then for the commands up to that moment.

    A finaliser may be running under any lock. So the call comes from the background thread, or from
    the `free` that let go last.
    """

    def __init__(
        self,
        manager: MemoryManager,
        allocation: Allocation,
        on_release: Callable[[], object],
        waiting: "dict[Notice, None]",
    ) -> None:
        self._manager, self.allocation, self._waiting = manager, allocation, waiting
        self._calls = [on_release]  # Whoever pops it makes the one call.
        self.holders: set[object] = {None}  # as `Lease.holders`
        self._forks = lifecycle.fork_count()
        self._began_at: float | None = None
        self._ticket: int | None = None
        self._are_commands_over = False
        waiting[self] = None

    def begin(self) -> None:
        """Start waiting for the commands, if no holder is left. Safe in a finaliser, and twice."""
        if not self.holders and self in self._waiting:
            if self._forks == lifecycle.fork_count():
                self._began_at = time.monotonic()
                background.add(self.poll, 0)
            self._waiting.pop(self, None)

    def poll(self) -> float | None:
        if self._began_at is None or not self._calls:
            return None
        self._manager.lock.call_if_free(self._check_commands)
        if not self._are_commands_over:
            waited = time.monotonic() - self._began_at
            return min(max(waited / 8, _SHORTEST_POLL), _LONGEST_POLL)
        with uninterrupted, contextlib.suppress(IndexError):
            call_unraisably(self._calls.pop())
        return None

    def _check_commands(self) -> None:
        pool = self._manager.pool
        pool.catch_up()
        if self._ticket is None:
            self._ticket = self.allocation.final_ticket(not pool.closed)
        if is_over(self._manager.timeline, self._ticket, False):
            pool.catch_up()  # This lets go of the caller's object, which `on_release` may close.
            self._are_commands_over = True
