# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""Puts slabs into the cache's records, and takes them or their free pages out.

Callers hold the pool's lock. Under the cache's mutex, nothing here may start the collector.
"""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import cython
from cython.cimports.allocator_core.pool.size_classes import CLASS_COUNT
from cython.cimports.allocator_core.system.mutex import hold, let_go
from cython.cimports.libc.stdlib import calloc, free

from allocator_core.system.host import HUGE_PAGE, PAGE
from allocator_core.system.unraisable import report_unraisable

if not cython.compiled:  # the .pxd has these
    from allocator_core.pool.cache import ANYWHERE, OVER_BUDGET, QUICK, SMALL_BLOCK, THOROUGH, Cache
    from allocator_core.pool.heap import Heap, forbid_huge_pages, whole_pages
    from allocator_core.pool.memory import Memory, Owner, Wrapper

    Pointer = Any
    Block: Any = None
    CACHED = DISCARD = FREE = HELD = LIVE = LOST = PURGED = RECYCLE = SHARED = 0

_PAGE = cython.declare(cython.Py_ssize_t, PAGE)
_HUGE_PAGE = cython.declare(cython.Py_ssize_t, HUGE_PAGE)


BlockInUse = collections.namedtuple("BlockInUse", "address size pins owners")


@cython.no_gc
@cython.cclass
class Slab:
    """One allocation of the plugin."""

    if TYPE_CHECKING:
        record: Any
        cache: Cache  # from `Slabs.add` on

    def __init__(
        self,
        memory: Memory,
        wrapper: Wrapper,
        *,
        admission: dict[str, int],
        is_small: bool,
        divisible: bool,
        purgeable: bool,
        has_huge_pages: bool,
        reusable: bool,
    ) -> None:
        self.memory, self.wrapper, self.size = memory, wrapper, memory.size
        self.is_small = self.record.small = is_small
        self.has_huge_pages = self.record.has_huge_pages = has_huge_pages
        self.is_shared: bool | None = None  # with a forked child, once that has been asked
        self.inherited = False  # its handle belongs to the parent of this forked process
        self.ticket = 0  # the last command that used any of it, once it is detached
        self.record.slab = cython.cast(cython.p_void, self)
        self.record.wrapper = cython.cast(cython.p_void, wrapper)
        self.record.address, self.record.size = memory.host.address, memory.size
        self.record.admission = admission
        self.record.divisible, self.record.purgeable = divisible, purgeable
        self.record.retired = not reusable

    def _read(self) -> Any:
        """Hits on other threads change the record meanwhile."""
        hold(cython.address(self.cache.mutex))
        record = self.record
        let_go(cython.address(self.cache.mutex))
        return record

    def restrict(self, admission: dict[str, int]) -> None:
        hold(cython.address(self.cache.mutex))
        self.record.admission = admission
        let_go(cython.address(self.cache.mutex))

    @property
    def reserved_bytes(self) -> int:
        return self.record.size - self._read().purged_bytes  # type: ignore[no-any-return]

    @property
    def idle_since(self) -> int:
        return self._read().idle_since  # type: ignore[no-any-return]

    @property
    def retired(self) -> bool:
        return self.record.retired  # type: ignore[no-any-return]


class Request:
    """One miss. It holds the block that was found, so that no exception can lose it."""

    if TYPE_CHECKING:
        cache: Cache
        block: Pointer
        size: int
        alignment: int
        piece_size: int  # if not 0, a new slab of `size` up to this is wanted, whole and HELD
        asked: int  # the size that an error names
        owner: Owner
        is_nested: bool  # in a step that holds the pool's lock, and can't be left halfway

    @property
    def is_small(self) -> bool:
        return self.size < SMALL_BLOCK

    def take_free(self) -> bool:
        """Take a free block, an idle one if possible, or purged pages within the budget."""
        return self._take(QUICK) or self._take(THOROUGH)

    def take_purged(self) -> bool:
        """Take purged pages, even over the budget."""
        return self._take(OVER_BUDGET)

    def take_anywhere(self) -> bool:
        """Take any free block, even in a slab that is meant for other sizes."""
        return self._take(ANYWHERE)

    def _take(self, effort: int) -> bool:
        hold(cython.address(self.cache.mutex))
        if not self.cache.closed and not self.piece_size:
            self.block = self.cache.find(self.size, self.alignment, effort)
        let_go(cython.address(self.cache.mutex))
        return bool(self.block != cython.NULL)


class Slabs:
    """A slab is a member from `add` until `forget`, and has blocks until `detach`."""

    if TYPE_CHECKING:
        in_lanes: Any

    def __init__(self, cache: Cache) -> None:
        self.cache = cache
        self.members: dict[Slab, None] = {}

    def add(self, slab: Slab, request: Request, margin: int, is_purged: bool) -> None:
        """Serve `request` from a new slab, at least `margin` bytes in."""
        cache, record = self.cache, cython.address(slab.record)
        heap = cache.small if record.small else cache.large
        lead = margin + (-(record.address + margin) & (request.alignment - 1))
        slab.cache, self.members[slab] = cache, None
        block = record.first = cython.cast(cython.pointer[Block], calloc(1, cython.sizeof(Block)))
        if block:
            block.slab, block.state = record, HELD
            block.address = record.address + (0 if record.divisible else lead)
            block.capacity = record.address + record.size - block.address
            if is_purged:
                forbid_huge_pages(block)
        hold(cython.address(cache.mutex))
        record.purged_bytes = record.size if is_purged else 0
        cache.figures.reserved_bytes += record.size - record.purged_bytes
        cache.figures.small_slab_bytes += record.size if record.small else 0
        record.live = 1
        cache.leave_slab(record)
        if block and (is_purged or cache.closed):
            heap.add(block, PURGED if is_purged else FREE)
            if not cache.closed:
                request.block = cache.find(request.size, request.alignment, OVER_BUDGET)
        elif block and request.piece_size:
            cache.enter_slab(record)
            block.fate, request.block = DISCARD, block
        elif block:
            if record.divisible:
                block = heap.cut(block, lead, request.size or 1)
            if block:
                block.size_class = cache.class_of(request.size)
                block.fate = DISCARD if record.retired else RECYCLE
                cache.hand_out(block, request.size)
                request.block = block
        let_go(cython.address(cache.mutex))

    def unused(self) -> list[Slab]:
        """The slabs that are idle, or after `close`, that nothing pins."""
        found: list[Slab] = []
        hold(cython.address(self.cache.mutex))
        try:
            self._prune_candidates()
            record = self.cache.candidates
            while record:
                found.append(cython.cast(Slab, record.slab))
                record = record.next_candidate
        finally:
            let_go(cython.address(self.cache.mutex))
        return found

    def detach(self, slabs: list[Slab]) -> list[Slab]:
        """Take out of use those of `slabs` that are still unused, and return them."""
        detached: list[Slab] = []
        hold(cython.address(self.cache.mutex))
        try:
            for slab in slabs:
                if _is_unused(self.cache, cython.address(slab.record)):
                    detached.append(slab)
                    slab.record.leaving = slab.record.retired = True
            if detached:
                self.cache.merge(False)
                self._prune_candidates()
            for slab in detached:
                self._dismantle(slab)
        finally:
            let_go(cython.address(self.cache.mutex))
        return detached

    def _prune_candidates(self) -> None:
        link = cython.address(self.cache.candidates)
        while link[0]:
            record = link[0]
            if _is_unused(self.cache, record):
                link = cython.address(record.next_candidate)
            else:
                record.is_candidate, link[0] = False, record.next_candidate

    def _dismantle(self, slab: Slab) -> None:
        self.cache.figures.small_slab_bytes -= slab.record.size if slab.record.small else 0
        if not slab.record.live:
            self.cache.figures.idle_bytes -= slab.record.size
            self.cache.figures.idle_slabs -= 1
        while slab.record.first:
            block = slab.record.first
            slab.record.first = block.after
            slab.ticket = max(slab.ticket, block.ticket)
            if block.listed:
                self.cache.table.remove(block)
            if block.state in (FREE, PURGED):
                self.cache.unlist(block)
            if block.state == LIVE:
                block.slab = cython.NULL  # Its owner has yet to release it.
            else:
                free(block)

    def forget(self, slab: Slab) -> None:
        """The plugin has the slab back."""
        del self.members[slab]
        hold(cython.address(self.cache.mutex))
        self.cache.figures.reserved_bytes -= slab.record.size - slab.record.purged_bytes
        let_go(cython.address(self.cache.mutex))

    def mark_live_as_shared(self, slab: Slab) -> None:
        hold(cython.address(self.cache.mutex))
        block = slab.record.first
        while block:
            if block.state == LIVE:
                block.fate = SHARED
            block = block.after
        let_go(cython.address(self.cache.mutex))

    def stop_reusing(self, slab: Slab) -> None:
        """Hand out no more of the slab, as another process uses its pages."""
        hold(cython.address(self.cache.mutex))
        slab.record.retired, slab.record.purgeable = True, False
        self.cache.merge(False)
        block = slab.record.first
        while block:
            if block.state in (FREE, PURGED):
                self.cache.unlist(block)
                block.state = LOST
            block.fate = SHARED
            block = block.after
        let_go(cython.address(self.cache.mutex))

    def make_purgeable(self, slab: Slab) -> None:
        hold(cython.address(self.cache.mutex))
        slab.record.purgeable = slab.record.divisible
        let_go(cython.address(self.cache.mutex))

    def blocks_in_use(self, slab: Slab) -> list[BlockInUse]:
        found: list[int] = []  # Tuples could start the collector, and integers can't.
        hold(cython.address(self.cache.mutex))
        try:
            block = slab.record.first
            while block:
                if block.state == LIVE:
                    found.append(block.address)
                    found.append(block.size)
                    found.append(block.pins)
                    found.append(block.owned)
                block = block.after
        finally:
            let_go(cython.address(self.cache.mutex))
        return [BlockInUse(*found[start : start + 4]) for start in range(0, len(found), 4)]

    def close(self) -> None:
        """From now on only pins keep a slab."""
        members = list(self.members)
        hold(cython.address(self.cache.mutex))
        self.cache.closed = self.cache.attention = True
        for slab in members:
            block = slab.record.first
            while block:
                slab.record.pins += block.pins
                block = block.after
            if not slab.record.leaving:
                self.cache.list_candidate(cython.address(slab.record))
        let_go(cython.address(self.cache.mutex))

    def fault(self, members: list[Slab]) -> str:
        """Which invariant of blocks.pxd is broken, if any. The caller holds the mutex."""
        cache = self.cache
        found, listed = cache.figures, 0
        found.live_blocks -= self.in_lanes.live_blocks
        found.live_bytes -= self.in_lanes.live_bytes
        found.used_bytes -= self.in_lanes.used_bytes
        for slab in members:
            record = cython.address(slab.record)
            found.reserved_bytes -= record.size - record.purged_bytes
            block, live, purged = record.first, 0, 0
            while block:
                fault = _fault_of(cache, block)
                if fault:
                    return fault
                live += block.state in (LIVE, HELD)
                listed += block.state == CACHED
                purged += block.capacity if block.state == PURGED else 0
                if block.state == LIVE:
                    found.live_blocks -= 1
                    found.live_bytes -= block.size
                    found.used_bytes -= block.capacity
                block = block.after
            if record.leaving or cache.closed:
                continue
            if live != record.live or (purged != record.purged_bytes and not slab.inherited):
                return "a slab's counts must agree with its blocks"
            if not live:
                found.idle_bytes -= record.size
                found.idle_slabs -= 1
                if not record.is_candidate:
                    return "an idle slab must be a candidate"
        for size_class in range(CLASS_COUNT):
            block = cache.bins.heads[size_class]
            while block:
                if block.state != CACHED or block.size_class != size_class:
                    return "a bin must hold cached blocks of its class"
                block, listed = block.following, listed - 1
        if listed:
            return "every cached block must be in a bin, once"
        if found.reserved_bytes or cache.figures.reserved_bytes > cache.bounds.limit:
            return "reserved_bytes must be the slabs' sum, and within the limit"
        is_off = found.live_blocks or found.live_bytes or found.used_bytes
        if (is_off or found.idle_bytes or found.idle_slabs) and not cache.closed:
            return "the figures must agree with the blocks"
        return ""


class Purger:
    """Chosen pages are in no heap while the plugin works on them, so the mutex is free meanwhile.

    Callers defer signals.
    """

    if TYPE_CHECKING:
        chosen: Pointer
        chosen_bytes: int
        has_more: bool  # whether the last `purge` passed over pages that were busy or not stale

    def __init__(self, cache: Cache) -> None:
        self.cache = cache

    def purge(
        self, function: Callable[[Slab, int, int], bool], wanted: int, only_stale: bool
    ) -> int:
        """Purge `wanted` bytes if there are so many, from the ends of the largest free blocks.

        Best fit takes those last, and they need the fewest calls. Stale pages are those that nobody
        has used since the last such call. Return how many bytes `function` purged.
        """
        hold(cython.address(self.cache.mutex))
        self.cache.merge(False)
        self.has_more = bool(self.cache.bins.counts[0] or self.cache.bins.counts[1])
        self.chosen_bytes = 0
        self._choose(self.cache.large, wanted, only_stale)
        self._choose(self.cache.small, wanted, only_stale)
        let_go(cython.address(self.cache.mutex))
        purged, interrupt = 0, None
        while self.chosen:
            block, self.chosen = self.chosen, self.chosen.following
            record, done, failed = block.slab, False, False
            try:
                if record.purgeable and interrupt is None:
                    slab = cython.cast(Slab, record.slab)
                    done = function(slab, block.address - record.address, block.capacity)
            except Exception as error:
                failed = True
                report_unraisable(error)
            except BaseException as error:
                interrupt = error
            hold(cython.address(self.cache.mutex))
            if failed:
                record.purgeable = False
            if done:
                purged += block.capacity
                record.purged_bytes += block.capacity
                self.cache.figures.reserved_bytes -= block.capacity
            self.cache.list_as(block, PURGED if done else FREE)
            idle_since = record.idle_since
            self.cache.leave_slab(record)
            record.idle_since = idle_since
            let_go(cython.address(self.cache.mutex))
        if interrupt is not None:
            raise interrupt
        return purged

    def last_ticket(self) -> int:
        """Once this ticket is over, every block that is free now may be purged."""
        hold(cython.address(self.cache.mutex))
        self.cache.merge(True)
        ticket = max(_last_ticket(self.cache.small), _last_ticket(self.cache.large))
        let_go(cython.address(self.cache.mutex))
        return ticket

    def _gather(self, heap: Heap, wanted: int) -> Pointer:
        """Chain the largest blocks that may be purged, through links that a free one can spare."""
        first = cython.declare(cython.pointer[Block], cython.NULL)
        link, block, gathered = cython.address(first), heap.free.next_smaller(cython.NULL, True), 0
        while block and gathered < wanted:
            if block.slab.purgeable and self.cache.is_idle(block):
                link[0], link = block, cython.address(block.next_in_bucket)
                gathered += whole_pages(block)
            elif block.slab.purgeable:
                self.has_more = True
            block = heap.free.next_smaller(block, True)
        link[0] = cython.NULL
        return first

    def _choose(self, heap: Heap, wanted: int, only_stale: bool) -> None:
        following = self._gather(heap, wanted - self.chosen_bytes)
        while following:
            block, following = following, following.next_in_bucket
            start, stop = block.address, block.address + block.capacity
            missing = wanted - self.chosen_bytes
            if only_stale:
                used_start, used_stop = block.used_start, block.used_stop
                block.used_start = block.used_stop = 0
                if used_start < used_stop:
                    self.has_more = True
                    # The end first, as `block` keeps the part before the cut.
                    self._cut(heap, block, used_stop, stop)
                    stop = used_start
            elif missing < whole_pages(block):
                boundary = (
                    _HUGE_PAGE if block.slab.has_huge_pages and missing > _HUGE_PAGE else _PAGE
                )
                start = max(start, ((stop & -_PAGE) - missing) & -boundary)
            self._cut(heap, block, start, stop)

    def _cut(self, heap: Heap, block: Pointer, start: int, stop: int) -> None:
        pages = heap.cut_pages(block, start, stop)
        if pages:
            forbid_huge_pages(pages)
            self.chosen_bytes += pages.capacity
            self.cache.enter_slab(pages.slab)  # A finaliser mustn't take it for idle meanwhile.
            pages.following, self.chosen = self.chosen, pages


def _is_unused(cache: Cache, slab: Pointer) -> bool:
    return not slab.leaving and not (slab.pins if cache.closed else slab.live)


def _last_ticket(heap: Heap) -> int:
    block = heap.free.next_smaller(cython.NULL, True)
    ticket = 0
    while block:
        block, ticket = heap.free.next_smaller(block, True), max(ticket, block.ticket)
    return ticket


def _fault_of(cache: Cache, block: Any) -> str:
    slab, after = block.slab, block.after
    end = after.address if after else slab.address + slab.size
    if block.capacity <= 0 or block.address + block.capacity != end:
        return "blocks must tile their slab"
    if after and after.before != block:
        return "neighbours must agree"
    if after and after.state == block.state and block.state in (FREE, PURGED):
        return "free neighbours must merge"
    if block.state == PURGED and (block.address | block.capacity) & (_PAGE - 1):
        return "a purged block must be whole pages"
    if block.state in (FREE, PURGED):
        heap = cache.small if slab.small else cache.large
        lists = heap.free if block.state == FREE else heap.purged
        listed = block.previous.following if block.previous else lists.heads[block.size_class]
        if listed != block or not lists.words[block.size_class >> 6] >> (block.size_class & 63) & 1:
            return "a free block must be in its list"
    if block.state == LIVE and (block.size > block.capacity or block.address & (cache.unit - 1)):
        return "a live block must be aligned, and hold its size"
    if (cache.table.find(block.address) == block) != (block.listed != 0):
        return "a block must know whether it is in the table"
    return ""
