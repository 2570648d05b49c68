"""Gives memory back to the plugin: whole slabs, and pages where the plugin can purge."""

import operator

from allocator_core.pool.accounts import UNBOUNDED, Accounts
from allocator_core.pool.attachment import Attachment, Progress, is_over
from allocator_core.pool.purging import Purger
from allocator_core.pool.settings import Settings, most_cached_descriptors
from allocator_core.pool.slabs import Slab, Slabs
from allocator_core.pool.upstream import Upstream
from allocator_core.system import c_heap
from allocator_core.system.cpython import never_drop
from allocator_core.system.host import PAGE
from allocator_core.system.interrupts import uninterrupted
from allocator_core.system.unraisable import call_unraisably
from allocator_core.system.waiting import wait_until

# The process's limit on descriptors can change, so it is read again after so many more are cached.
_DESCRIPTORS_PER_LOOK = 16
# A driver may let go a moment after it has reported a command as finished.
_DRIVER_PATIENCE_SECONDS = 0.02
_WORTH_A_HEAP_TRIM = 8 << 20


class GivingBack:
    """A detached slab is `leaving` until its commands end, then waits for the driver to let go.

    Callers hold the pool's lock.
    """

    def __init__(
        self,
        settings: Settings,
        upstream: Upstream,
        progress: Progress,
        accounts: Accounts,
        slabs: Slabs,
        purger: Purger,
        attachments: list[Attachment],
    ) -> None:
        self._settings, self._upstream, self._progress = settings, upstream, progress
        self._accounts, self._slabs, self._purger = accounts, slabs, purger
        self._attachments = attachments
        self.leaving: list[Slab] = []
        self.unwrapped: list[Slab] = []
        self._untrimmed_bytes = 0
        self._last_sweep = 0  # on the clock of `Slab.idle_since`
        self._set_overflow()

    def enforce_bounds(self) -> None:
        """Let retired slabs go, and keep the cache within `cache_limit` and the descriptors'."""
        excess_bytes = self._accounts.cached_bytes() - self._settings.cache_limit
        excess_slabs = 0
        if self._settings.by_descriptor:
            most, idle = most_cached_descriptors(), self._accounts.idle_slabs
            # Going below the bound spreads the cost of choosing over many frees.
            excess_slabs = idle - most * 3 // 4 if idle > most else 0
        if self._accounts.purges and excess_bytes >= self._accounts.reserved_bytes:
            self.evict(UNBOUNDED)
        self.shed(excess_bytes, excess_slabs)
        self._set_overflow()

    def _set_overflow(self) -> None:
        slabs = UNBOUNDED
        if self._settings.by_descriptor:
            idle = self._accounts.idle_slabs
            slabs = min(most_cached_descriptors(), idle + _DESCRIPTORS_PER_LOOK)
        # What can't be purged mustn't send every allocation down the slow path.
        stuck = self._accounts.cached_bytes() if self._accounts.purges else 0
        self._accounts.set_overflow(max(self._settings.cache_limit, stuck), slabs)

    def shed(self, size: int, count: int = 0) -> int:
        """Give back about `size` bytes and `count` slabs, of what is idle. Return the bytes."""
        purged = 0
        if size > 0 and self._accounts.purges:
            with uninterrupted:
                purged = self._purger.purge_largest(size)
        return purged + self.evict(size - purged, count)

    def evict(self, size: int, count: int = 0) -> int:
        """`shed` by whole slabs. Retired ones go in any case.

        A large slab that is divided can do the work of small ones, so those go first. Slabs that
        serve one size each go by age.
        """
        order = operator.attrgetter("size" if self._settings.divisible else "idle_since")
        unused = self._idle_slabs()
        chosen = [slab for slab in unused if slab.retired]
        size -= sum(slab.reserved_bytes for slab in chosen)
        if size > 0 or count > 0:
            for slab in sorted(unused, key=order):
                if not slab.retired and (size > 0 or len(chosen) < count):
                    chosen.append(slab)
                    size -= slab.reserved_bytes
        return self.send_off(chosen)

    def _idle_slabs(self) -> list[Slab]:
        """Empty once a finaliser has closed the pool, as the interrupted call may use any slab."""
        unused = self._slabs.unused()
        return [] if self._accounts.closed else unused

    def sweep(self) -> bool:
        """Give back what nobody has used since the last sweep. Tell whether more may follow."""
        before = self._accounts.reserved_bytes
        stale, self._last_sweep = self._last_sweep, self._accounts.idlings
        unused = self._idle_slabs()
        expired = [slab for slab in unused if slab.idle_since <= stale]
        self.send_off(expired)
        self._trim_heap()
        has_more = self._accounts.purges and self._purger.purge_stale()
        self._accounts.lower_demand(max(0, before - self._accounts.reserved_bytes))
        self._set_overflow()
        return has_more or len(expired) < len(unused)

    def give_all(self, wait: bool) -> None:
        """Every idle slab, and every free page."""
        self.evict(UNBOUNDED)
        self.release_finished(wait)
        self._trim_heap()
        if self._accounts.purges:
            is_over(self._progress, self._purger.last_ticket(), wait)
            self.shed(UNBOUNDED)
            self._set_overflow()

    def _trim_heap(self) -> None:
        """A plugin or a CPU driver may have had its slabs from `malloc`, which would keep them."""
        if self._untrimmed_bytes >= _WORTH_A_HEAP_TRIM and not self._accounts.purges:
            self._untrimmed_bytes = 0
            c_heap.trim()

    def send_off(self, slabs: list[Slab]) -> int:
        if not slabs:
            return 0
        with uninterrupted:
            detached = self._slabs.detach(slabs)
            self.leaving += detached
            self.release_finished(False)
            if (self.leaving or self.unwrapped) and not self._accounts.closed:
                self._accounts.plan_sweep()
        return sum(slab.reserved_bytes for slab in detached)

    def release_finished(self, wait: bool) -> None:
        """A finaliser may come in at any point, so each slab leaves its list before its step."""
        while self.leaving and is_over(self._progress, (slab := self.leaving[0]).ticket, wait):
            with uninterrupted:
                if self.leaving and self.leaving[0] is slab:
                    del self.leaving[0]
                    self._unwrap(slab)
        for slab in self.unwrapped[:]:
            if wait_until(slab.wrapper.is_released, _DRIVER_PATIENCE_SECONDS if wait else 0):
                with uninterrupted:
                    if slab in self.unwrapped:
                        self.unwrapped.remove(slab)
                        self._free(slab)

    def _unwrap(self, slab: Slab) -> None:
        call_unraisably(slab.wrapper.abandon if slab.inherited else slab.wrapper.release)
        if slab.inherited or slab.wrapper.is_released():
            self._free(slab)
        else:
            self.unwrapped.append(slab)

    def _free(self, slab: Slab) -> None:
        self._slabs.forget(slab)
        self._untrimmed_bytes += slab.size
        self._upstream.count(-slab.size)
        for attachment in self._attachments[:]:
            attachment.slab_released(slab)
        memory, slab.memory = slab.memory, None  # type: ignore[assignment]
        if not slab.inherited:
            memory.release()
            return
        # The handle is the parent's, so not even its own finaliser may run here.
        never_drop(memory)
        size = 0 if memory.host.address % PAGE else slab.size & -PAGE
        if size and self._accounts.purges and not slab.is_shared:
            call_unraisably(self._upstream.plugin.purge, memory.handle, 0, size)
