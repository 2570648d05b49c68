# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""Chooses free pages to give back, and has the plugin purge them."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import cython
from cython.cimports.allocator_core.system.mutex import hold, let_go

from allocator_core.system.unraisable import report_unraisable

if not cython.compiled:  # the .pxd has these
    from allocator_core.pool.cache import Cache
    from allocator_core.pool.heap import Heap
    from allocator_core.pool.slabs import Slab

    Pointer = Any
    Block: Any = None
    FREE = PURGED = 0


class Purger:
    """Chosen pages are in no heap while the plugin works on them, so the mutex is free meanwhile.

    Callers hold the pool's lock and defer signals.
    """

    if TYPE_CHECKING:
        chosen: Pointer
        chosen_bytes: int
        has_more: bool

    def __init__(self, cache: Cache, purge: Callable[[Any, int, int], bool]) -> None:
        self.cache, self.purge = cache, purge

    def purge_largest(self, wanted: int) -> int:
        """Purge `wanted` bytes if there are so many, from the ends of the largest free blocks.

        Best fit takes those last, and they need the fewest calls. Return how many it purged.
        """
        hold(cython.address(self.cache.mutex))
        self.cache.merge(False)
        self.chosen_bytes = 0
        self._choose_largest(self.cache.large, wanted)
        self._choose_largest(self.cache.small, wanted)
        let_go(cython.address(self.cache.mutex))
        return self._purge_chosen()

    def purge_stale(self) -> bool:
        """Purge what nobody has used since the last call. Tell whether that leaves any."""
        hold(cython.address(self.cache.mutex))
        self.cache.merge(False)
        self.has_more = bool(self.cache.bins.counts[0] or self.cache.bins.counts[1])
        self._choose_stale(self.cache.large)
        self._choose_stale(self.cache.small)
        let_go(cython.address(self.cache.mutex))
        self._purge_chosen()
        return self.has_more

    def last_ticket(self) -> int:
        """Once this is over, every block that is free now may be purged."""
        hold(cython.address(self.cache.mutex))
        self.cache.merge(True)
        ticket = max(_last_ticket(self.cache.small), _last_ticket(self.cache.large))
        let_go(cython.address(self.cache.mutex))
        return ticket

    def _gather(self, heap: Heap, wanted: int) -> Pointer:
        """Chain the largest blocks that may be purged, through links that a free one can spare."""
        first = cython.declare(cython.pointer[Block], cython.NULL)
        link, block, gathered = cython.address(first), heap.free.largest(), 0
        while block and block.capacity >= heap.page and gathered < wanted:
            if block.slab.purgeable and self.cache.is_idle(block):
                link[0], link = block, cython.address(block.next_in_bucket)
                gathered += max(0, block.capacity - 2 * heap.page)
            elif block.slab.purgeable:
                self.has_more = True
            block = heap.free.next_smaller(block)
        link[0] = cython.NULL
        return first

    def _choose_largest(self, heap: Heap, wanted: int) -> None:
        following = self._gather(heap, wanted - self.chosen_bytes)
        while following and self.chosen_bytes < wanted:
            block, following = following, following.next_in_bucket
            skipped = max(0, block.capacity - (wanted - self.chosen_bytes) - 2 * heap.page)
            self._choose(heap, block, block.address + skipped, block.address + block.capacity)

    def _choose_stale(self, heap: Heap) -> None:
        following = self._gather(heap, self.cache.figures.reserved_bytes + 1)
        while following:
            block, following = following, following.next_in_bucket
            start, stop = block.address, block.address + block.capacity
            used_start, used_stop = block.used_start, block.used_stop
            block.used_start = block.used_stop = 0
            if used_start < used_stop:
                self.has_more = True
                # The end first, as `block` goes on as what lies before the cut.
                self._choose(heap, block, used_stop, stop)
                stop = used_start
            self._choose(heap, block, start, stop)

    def _choose(self, heap: Heap, block: Pointer, start: int, stop: int) -> None:
        pages = heap.cut_pages(block, start, stop)
        if pages:
            self.chosen_bytes += pages.capacity
            pages = heap.widen_over_purged(pages)
            pages.slab.live += 1  # A finaliser mustn't take the slab for idle meanwhile.
            if pages.slab.live == 1:
                self.cache.figures.idle_bytes -= pages.slab.size
                self.cache.figures.idle_slabs -= 1
            pages.following, self.chosen = self.chosen, pages

    def _purge_chosen(self) -> int:
        purged, interrupt = 0, None
        while self.chosen:
            block, self.chosen = self.chosen, self.chosen.following
            record = block.slab
            slab, done, failed = cython.cast(Slab, record.slab), False, False
            try:
                if record.purgeable and interrupt is None:
                    offset = block.address - record.address
                    done = self.purge(slab.memory.handle, offset, block.capacity)
            except Exception as error:
                failed = True
                report_unraisable(error)
            except BaseException as error:
                interrupt = error
            hold(cython.address(self.cache.mutex))
            if failed:
                record.purgeable = False
            # `size` bytes of it were purged before. After a failure they count as reserved again.
            change = block.capacity - block.size if done else -block.size
            record.purged_bytes += change
            self.cache.figures.reserved_bytes -= change
            self.cache.list_as(block, PURGED if done else FREE)
            idle_since = record.idle_since
            self.cache.leave_slab(record)
            record.idle_since = idle_since
            let_go(cython.address(self.cache.mutex))
            purged += max(0, change)
        if interrupt is not None:
            raise interrupt
        return purged


def _last_ticket(heap: Heap) -> int:
    block = heap.free.largest()
    ticket = 0
    while block and block.capacity >= heap.page:
        block, ticket = heap.free.next_smaller(block), max(ticket, block.ticket)
    return ticket
