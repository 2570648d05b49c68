"""Gives memory back: whole slabs to the plugin, and pages where they can be purged."""

from allocator_core.pool.attachment import Attachment, Progress, is_over
from allocator_core.pool.policy import Policy
from allocator_core.pool.settings import UNBOUNDED
from allocator_core.pool.slabs import Purger, Slab, Slabs
from allocator_core.pool.upstream import Upstream
from allocator_core.system import c_heap, host, lifecycle
from allocator_core.system.interrupts import uninterrupted
from allocator_core.system.unraisable import call_unraisably
from allocator_core.system.waiting import wait_until

# A driver may let go a moment after it has reported a command as finished.
_DRIVER_PATIENCE_SECONDS = 0.02
# Bounded, as the commands may be waiting for the thread that allocates.
_COMMAND_PATIENCE_SECONDS = 0.25
_WORTH_A_HEAP_TRIM, _BLOCKS_WORTH_A_HEAP_TRIM = 8 << 20, 50_000


class GivingBack:
    """A detached slab waits for its commands to end, and then for the driver to let go.

    Callers hold the pool's lock.
    """

    def __init__(
        self,
        policy: Policy,
        upstream: Upstream,
        progress: Progress,
        slabs: Slabs,
        attachments: list[Attachment],
    ) -> None:
        self.progress, self.slabs, self.attachments = progress, slabs, attachments
        self._policy, self._plugin = policy, upstream.plugin
        self._cache, self._purger = slabs.cache, Purger(slabs.cache)
        self._opened_in = lifecycle.fork_count()
        self.awaiting_commands: list[Slab] = []
        self.awaiting_driver: list[Slab] = []
        self._untrimmed_bytes = self._most_blocks = self._awaited_ticket = 0

    @property
    def _purges(self) -> bool:
        """A forked child purges inherited slabs itself, whatever the plugin can do."""
        return self._policy.purges or self._opened_in != lifecycle.fork_count()

    def enforce_bounds(self) -> None:
        """Let retired slabs go, and keep the cache within `cache_limit` and the descriptors'."""
        size, count = self._policy.overflow()
        if self._policy.purges:
            # Where nothing at all may stay, the arenas go too.
            size = UNBOUNDED if size >= self._cache.reserved_bytes else size - self._purge(size)
        self.evict(size, count)
        self._policy.watch_for_overflow()

    def purge_to_budget(self) -> None:
        """Free pages that commands still use are worth a short wait, unless the last failed."""
        self._most_blocks = max(self._most_blocks, self._cache.read()["live_blocks"])
        self._policy.allow_for_holes(0)
        self.shrink(self._cache.over_budget(0))
        if self._policy.is_far_over_budget() and self._purger.has_more and self._is_awaited_over():
            self._awaited_ticket = self._purger.last_ticket()
            wait_until(self._is_awaited_over, _COMMAND_PATIENCE_SECONDS)
            self.shrink(self._cache.over_budget(0))
        self._policy.allow_for_holes(self._cache.over_budget(0))

    def _is_awaited_over(self) -> bool:
        return is_over(self.progress, self._awaited_ticket, False)

    def shrink(self, size: int) -> int:
        """Give back about `size` bytes of what is idle, and return how many that came to."""
        purged = self._purge(size) if self._policy.purges else 0
        return purged + (self.evict(size - purged) if size > purged else 0)

    def evict(self, size: int, count: int = 0) -> int:
        """`shrink` by whole slabs, and at least `count` of them."""
        return self.release_slabs(self._policy.to_evict(self._idle_slabs(), size, count))

    def _idle_slabs(self) -> list[Slab]:
        """Empty once a finaliser has closed the pool, as the interrupted call may use any slab."""
        unused = self.slabs.unused()
        return [] if self._cache.closed else unused

    def _purge(self, size: int, only_stale: bool = False) -> int:
        if size <= 0:
            return 0
        with uninterrupted:
            return self._purger.purge(self._purge_pages, size, only_stale)

    def _purge_pages(self, slab: Slab, offset: int, size: int) -> bool:
        if slab.inherited:
            return host.drop_pages(slab.memory.host.address + offset, size)
        return self._plugin.purge(slab.memory.handle, offset, size)

    def sweep(self) -> None:
        """Give back what nobody has used since the last sweep. Plan another if more may follow."""
        before, idle = self._cache.reserved_bytes, self._idle_slabs()
        expired = self._policy.to_sweep(idle)
        self.release_slabs(expired)
        if self._purges:
            self._purge(UNBOUNDED, only_stale=True)
        self._trim_heap(is_last=len(expired) == len(idle))
        have_more = [len(expired) < len(idle), self._purges and self._purger.has_more]
        self._cache.lower_demand(max(0, before - self._cache.reserved_bytes))
        self._policy.watch_for_overflow()
        if any(have_more + [attachment.sweep() for attachment in self.attachments[:]]):
            self._cache.plan_sweep()

    def give_back_all(self, wait: bool) -> None:
        """Every idle slab, and every free page."""
        self.evict(UNBOUNDED)
        self.release_finished(wait)
        if self._purges:
            is_over(self.progress, self._purger.last_ticket(), wait)
            self._purge(UNBOUNDED)
            self._policy.watch_for_overflow()
        self._trim_heap(is_last=True)

    def _trim_heap(self, is_last: bool) -> None:
        """`malloc` would keep the blocks' records, and any slabs that it gave a plugin."""
        blocks = self._cache.read()["live_blocks"]
        had_slabs = self._untrimmed_bytes >= _WORTH_A_HEAP_TRIM and not self._policy.purges
        if had_slabs or (is_last and self._most_blocks - blocks >= _BLOCKS_WORTH_A_HEAP_TRIM):
            self._untrimmed_bytes, self._most_blocks = 0, blocks
            c_heap.trim()

    def release_slabs(self, slabs: list[Slab]) -> int:
        if not slabs:
            return 0
        with uninterrupted:
            detached = self.slabs.detach(slabs)
            self.awaiting_commands += detached
            self.release_finished(False)
            if (self.awaiting_commands or self.awaiting_driver) and not self._cache.closed:
                self._cache.plan_sweep()
        return sum(slab.reserved_bytes for slab in detached)

    def release_finished(self, wait: bool) -> None:
        """A finaliser may come in at any point, so each slab leaves its list before its step."""
        waiting = self.awaiting_commands
        while waiting and is_over(self.progress, (slab := waiting[0]).ticket, wait):
            with uninterrupted:
                if waiting and waiting[0] is slab:
                    del waiting[0]
                    self._unwrap(slab)
        for slab in self.awaiting_driver[:]:
            patience = _DRIVER_PATIENCE_SECONDS if wait else 0
            if slab.inherited or wait_until(slab.wrapper.is_released, patience):
                with uninterrupted:
                    if slab in self.awaiting_driver:
                        self.awaiting_driver.remove(slab)
                        self._free(slab)

    def _unwrap(self, slab: Slab) -> None:
        call_unraisably(slab.wrapper.abandon if slab.inherited else slab.wrapper.release)
        if slab.inherited or slab.wrapper.is_released():
            self._free(slab)
        else:
            self.awaiting_driver.append(slab)

    def _free(self, slab: Slab) -> None:
        self.slabs.forget(slab)
        self._policy.forget(slab)
        for attachment in self.attachments[:]:
            attachment.slab_released(slab)
        memory, slab.memory = slab.memory, None  # type: ignore[assignment]
        if slab.inherited:
            memory.give_back()  # as `forks` has replaced it
            return
        if slab.has_huge_pages:  # A plugin that keeps the mapping gets it back as it was.
            host.allow_huge_pages(memory.host.address, memory.size)
        self._untrimmed_bytes += slab.size
        memory.release()
