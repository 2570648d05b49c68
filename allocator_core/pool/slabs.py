# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""Puts slabs into the cache's records, and takes them out.

Callers hold the pool's lock. Under the cache's mutex, nothing here may start the collector.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import cython
from cython.cimports.allocator_core.system.mutex import hold, let_go
from cython.cimports.libc.stdlib import free

if not cython.compiled:  # the .pxd has these
    from allocator_core.pool.cache import ANYWHERE, OVER_BUDGET, QUICK, SMALL_BLOCK, THOROUGH, Cache
    from allocator_core.pool.memory import Memory, Owner, Wrapper

    Pointer = Any
    DISCARD = FREE = HELD = LIVE = LOST = PURGED = RECYCLE = SHARED = 0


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
        least_block: int,
        divisible: bool,
        purgeable: bool,
        reusable: bool,
    ) -> None:
        self.memory, self.wrapper = memory, wrapper
        self.is_shared: bool | None = None  # with a forked child, once that has been asked
        self.inherited = False  # its handle belongs to the parent of this forked process
        self.ticket = 0  # the last command that used any of it, once it is detached
        self.record.slab = cython.cast(cython.p_void, self)
        self.record.wrapper = cython.cast(cython.p_void, wrapper)
        self.record.address, self.record.size = memory.host.address, memory.size
        self.record.least_block = least_block
        self.record.divisible, self.record.purgeable = divisible, purgeable
        self.record.retired = not reusable

    def _read(self) -> Any:
        """Hits on other threads change the record meanwhile."""
        hold(cython.address(self.cache.mutex))
        record = self.record
        let_go(cython.address(self.cache.mutex))
        return record

    @property
    def size(self) -> int:
        return self.record.size  # type: ignore[no-any-return]

    @property
    def reserved_bytes(self) -> int:
        return self.record.size - self._read().purged_bytes  # type: ignore[no-any-return]

    @property
    def idle_since(self) -> int:
        return self._read().idle_since  # type: ignore[no-any-return]

    @property
    def is_small(self) -> bool:
        return self.record.small  # type: ignore[no-any-return]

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
        owner: Owner
        is_nested: bool  # in a step that holds the pool's lock, and can't be left halfway

    @property
    def is_small(self) -> bool:
        return self.size < SMALL_BLOCK

    def take_free(self) -> bool:
        """Within the budget, and from what is idle if that will do."""
        return self._take(QUICK) or self._take(THOROUGH)

    def take_purged(self) -> bool:
        """Over the budget too."""
        return self._take(OVER_BUDGET)

    def take_anywhere(self) -> bool:
        """From a slab for other sizes too."""
        return self._take(ANYWHERE)

    def _take(self, effort: int) -> bool:
        hold(cython.address(self.cache.mutex))
        if not self.cache.closed:
            self.block = self.cache.find(self.size, self.alignment, effort)
        let_go(cython.address(self.cache.mutex))
        return bool(self.block != cython.NULL)


class Slabs:
    """A slab is a member from `add` until `forget`, and has blocks until `detach`."""

    def __init__(self, cache: Cache) -> None:
        self.cache = cache
        self.members: dict[Slab, None] = {}

    def add(self, slab: Slab, request: Request, margin: int, is_purged: bool) -> None:
        """Serve `request` from a new slab, at least `margin` bytes in."""
        cache, record = self.cache, cython.address(slab.record)
        record.small = request.size < SMALL_BLOCK
        heap = cache.small if record.small else cache.large
        lead = margin + (-(record.address + margin) & (request.alignment - 1))
        slab.cache, self.members[slab] = cache, None
        hold(cython.address(cache.mutex))
        record.purged_bytes = record.size if is_purged else 0
        cache.figures.reserved_bytes += record.size - record.purged_bytes
        cache.figures.small_slab_bytes += record.size if record.small else 0
        record.live = 1
        cache.leave_slab(record)
        block = heap.add_slab(record, 0 if record.divisible else lead)
        if block and (is_purged or cache.closed):
            heap.add(block, PURGED if is_purged else FREE)
            if not cache.closed:
                request.block = cache.find(request.size, request.alignment, OVER_BUDGET)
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
        """Those that are idle, or after `close`, that nothing pins."""
        found: list[Slab] = []
        hold(cython.address(self.cache.mutex))
        try:
            link = cython.address(self.cache.candidates)
            while link[0]:
                record = link[0]
                if _is_unused(self.cache, record):
                    found.append(cython.cast(Slab, record.slab))
                    link = cython.address(record.next_candidate)
                else:
                    record.is_candidate, link[0] = False, record.next_candidate
        finally:
            let_go(cython.address(self.cache.mutex))
        return found

    def detach(self, slabs: list[Slab]) -> list[Slab]:
        """Take out of use those of `slabs` that are still unused, and return them."""
        detached: list[Slab] = []
        hold(cython.address(self.cache.mutex))
        try:
            for slab in slabs:
                if not slab.record.leaving and _is_unused(self.cache, cython.address(slab.record)):
                    detached.append(slab)
                    slab.record.leaving = slab.record.retired = True
            if detached:
                self.cache.merge(False)
                self._withdraw_leaving()
            for slab in detached:
                self._dismantle(slab)
        finally:
            let_go(cython.address(self.cache.mutex))
        return detached

    def _withdraw_leaving(self) -> None:
        link = cython.address(self.cache.candidates)
        while link[0]:
            if link[0].leaving:
                link[0] = link[0].next_candidate
            else:
                link = cython.address(link[0].next_candidate)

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
        """The plugin has it back."""
        del self.members[slab]
        hold(cython.address(self.cache.mutex))
        self.cache.figures.reserved_bytes -= slab.record.size - slab.record.purged_bytes
        let_go(cython.address(self.cache.mutex))

    def lose(self, block: Pointer) -> None:
        """A HELD block is never used again, so its slab goes back as soon as it can."""
        hold(cython.address(self.cache.mutex))
        block.state, block.slab.retired = LOST, True
        self.cache.leave_slab(block.slab)
        let_go(cython.address(self.cache.mutex))

    def restrict(self, slab: Slab, least_block: int) -> None:
        """From now on, nothing smaller is placed in it."""
        hold(cython.address(self.cache.mutex))
        slab.record.least_block = least_block
        let_go(cython.address(self.cache.mutex))

    def mark_live_as_shared(self, slab: Slab) -> None:
        hold(cython.address(self.cache.mutex))
        block = slab.record.first
        while block:
            if block.state == LIVE:
                block.fate = SHARED
            block = block.after
        let_go(cython.address(self.cache.mutex))

    def disown(self, slab: Slab) -> None:
        """Use nothing of it again, as another process does."""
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

    def has_blocks_by_address(self, slab: Slab) -> bool:
        hold(cython.address(self.cache.mutex))
        block = slab.record.first
        while block and not (block.pins and not block.owned):
            block = block.after
        let_go(cython.address(self.cache.mutex))
        return bool(block != cython.NULL)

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
                self.cache.nominate(cython.address(slab.record))
        let_go(cython.address(self.cache.mutex))

    def pinned(self) -> tuple[int, int]:
        """The bytes and the number of the blocks that pins hold."""
        members, size, count = list(self.members), 0, 0
        hold(cython.address(self.cache.mutex))
        for slab in members:
            block = slab.record.first
            while block:
                if block.pins:
                    size, count = size + block.size, count + 1
                block = block.after
        let_go(cython.address(self.cache.mutex))
        return size, count


def _is_unused(cache: Cache, slab: Pointer) -> bool:
    return not (slab.pins if cache.closed else slab.live)
