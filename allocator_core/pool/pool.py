# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""What happens at a miss: reuse what there is, grow, or say why neither works."""

from __future__ import annotations

import gc
import resource
from typing import Any

import cython

from allocator_core.contract import MemorySource
from allocator_core.errors import OutOfMemoryError, format_bytes
from allocator_core.pool.ending import Closable
from allocator_core.pool.growth import Growth
from allocator_core.pool.upstream import DESCRIPTOR_SOURCES
from allocator_core.system import machine
from allocator_core.system.host import PAGE

if not cython.compiled:  # the .pxd imports these
    from allocator_core.ordering.timeline import Timeline
    from allocator_core.pool.blocks import Block, Slab
    from allocator_core.pool.upstream import Upstream

_MOST_CACHED_BYTES = 1 << 30
_MOST_CACHED_DESCRIPTORS = 256


class Pool(Closable):
    """One backend's memory.

    It refers to no region and not to the backend, so dropping those frees promptly. Where it needs
    the backend, the caller passes it as `owner`.
    """

    def __init__(
        self,
        upstream: Upstream,
        timeline: Timeline,
        *,
        alignment: int,
        view_alignment: int,
        word_size: int,
        largest: int,
        limit: int | None,
        cache_limit: int | None,
        pooled: bool,
        require_zero_copy: bool,
        guarded: bool,
    ) -> None:
        by_descriptor = upstream.source in DESCRIPTOR_SOURCES
        pooled = pooled and not guarded
        unit = PAGE if by_descriptor else alignment
        Closable.__init__(self, timeline, unit, pooled and not by_descriptor)
        self.upstream = upstream
        if guarded:
            self.guard_size, upstream.has_margins = PAGE, by_descriptor
        self.source = upstream.source
        self.view_alignment = view_alignment
        self.word_size = word_size
        self.largest = largest
        self.limit = limit
        self.exact = limit is not None or not pooled
        self.pooled = pooled
        self.require_zero_copy = require_zero_copy
        if cache_limit is None:
            cache_limit = min(_MOST_CACHED_BYTES, machine.total_memory() // 8)
        self.most_idle_bytes = min(cache_limit, 1 << 60)
        self.most_idle_slabs = 1 << 60
        if by_descriptor:
            descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
            self.most_idle_slabs = min(_MOST_CACHED_DESCRIPTORS, descriptors // 8)
        self.peak_reserved_bytes = self.copied_bytes = 0
        self.merges = self.merges_counted_at = self.thrashing_below = 0
        self.growth = Growth()

    def acquire(self, size: int, alignment: int, owner: Any) -> Block:
        """The miss path."""
        self._admit()
        block = self._reuse(size, alignment)
        if block is not None:
            return block
        self.refuse_impossible(size)
        with self.timeline.lock:
            self._admit()
            block = self._grow(size, alignment, owner)
            if self.guards is not None:
                self.guards.add(block)
            return block

    def _reuse(self, size: int, alignment: int) -> Block | None:
        block = self.take(size, alignment)
        if block is not None or not self.divisible or size > self.largest:
            return block
        thrashing = self.live_blocks < self.thrashing_below
        # Carving around many cached blocks would scatter what should lie together.
        if thrashing or self.newly_cached_bytes < self.reserved_bytes >> 5:
            block = self.carve(size, alignment, False)
        if block is None and thrashing and not self.borrow_below:
            self.borrow_below = self.thrashing_below
            block = self.take(size, alignment)
        if block is None:
            self._merge()
            block = self.carve(size, alignment, False)
        return block

    def _merge(self) -> None:
        """Merge the cache, and notice when a few sizes keep evicting each other.

        Those then carve for as long as they can, and borrow after that. It ends when blocks start
        to pile up, or small ones would settle in the large holes.
        """
        self.borrow_below = 0
        if self.live_blocks >= self.thrashing_below:
            self.thrashing_below = 0
        if self.newly_cached_bytes > 0:
            self.merges += 1
            if not self.merges & 31:
                if self.handed_out - self.merges_counted_at < 4 * 32:
                    self.thrashing_below = self.live_blocks + 1
                self.merges_counted_at = self.handed_out
        self.merge_cached(False)

    def _reclaim(self, size: int, alignment: int, wait: bool) -> Block | None:
        self._collect(wait)
        block = self._reuse(size, alignment)
        if block is None and self.divisible:
            self.merge_cached(True)
            block = self.carve(size, alignment, wait)
        return block

    def _grow(self, size: int, alignment: int, owner: Any) -> Block:
        self._flush_front()
        block = self._reclaim(size, alignment, False)
        if block is not None:
            return block
        padding = max(0, alignment - PAGE) if self.source == MemorySource.Malloc else 0
        if self.guard_size:
            padding = max(alignment, self.guard_size) + self.guard_size
        least = max(size, 1) + padding
        wanted = self._make_room(self.capacity_for(size) + padding, size)
        # Asked now, because Ctrl-C in Python code would lose a block that was already cut.
        dominant = self.growth.deserves_dedication(
            size, self.live_bytes, max(self.peak_bytes, self.live_bytes + size), self.merges
        )
        storage, refusal = self._request(least, wanted, alignment, owner)
        for collect_garbage in (False, True):
            if storage is not None:
                break
            if collect_garbage:
                gc.collect()
                self._flush_front()
            block = self._reclaim(size, alignment, True)
            if block is not None:
                return block
            self._evict(0, 0)
            self._collect(True)
            storage, refusal = self._request(least, least, alignment, owner)
        if storage is None:
            raise self._exhausted(size, refusal)
        block = self._add_slab(storage, size, alignment)
        if dominant:
            block.slab.dedicated_to = block.capacity
        return block

    def _make_room(self, needed: int, size: int) -> int:
        """Choose the next slab's size, giving back idle slabs that it would make redundant."""
        slab = cython.declare(Slab)
        if not self.divisible:
            return needed
        in_use = self.reserved_bytes - self.idle_bytes
        wanted = self.growth.slab_size(needed, in_use, self.handed_out - self.live_blocks)
        budget = self.growth.budget(needed, max(self.peak_bytes, self.live_bytes + size))
        self.dedicating = self.growth.dedicates and not self.exact
        excess = self.reserved_bytes + wanted - budget
        if excess <= 0 or not self.idle_slabs:
            return wanted
        missed = 0
        for slab in self._evict(max(0, self.idle_bytes - excess), self.most_idle_slabs):
            if slab.dedicated_to:
                self.growth.note_given_back(slab.dedicated_to)
            else:
                missed += slab.size
        self._collect(False)
        # The new slab takes over the work of those that went.
        return max(wanted, min(missed, budget - self.reserved_bytes) & -self.unit)

    def _request(self, least: int, wanted: int, alignment: int, owner: Any) -> tuple[Any, str]:
        """Get a slab's storage, asking for less after each refusal. Or else say what refused."""
        room = self.largest if self.limit is None else self.limit - self.reserved_bytes
        if least > room:
            return None, "" if self.limit is not None else "the alignment needs too much padding"
        wanted = min(wanted, room, max(least, self.largest))
        while True:
            memory = None
            try:
                memory = self.upstream.acquire(wanted, alignment)
                return owner.wrap(memory), ""
            except BaseException as error:
                if memory is not None:
                    memory.release()
                if not owner.is_exhaustion(error):
                    raise
                if wanted == least:
                    return None, str(error) or type(error).__name__
            self.exact = True
            wanted = max(least, wanted // 2 // least * least)

    def _add_slab(self, storage: Any, size: int, alignment: int) -> Block:
        slab = Slab(storage)
        slab.retired = not self.pooled
        self.by_address.add(slab)
        self.slabs[slab] = None
        self.nominate(slab)
        self.reserved_bytes += slab.size
        self.peak_reserved_bytes = max(self.peak_reserved_bytes, self.reserved_bytes)
        self.idle_bytes += slab.size
        self.idle_slabs += 1
        if self.observer is not None:
            self.observer.slab_added(slab)
        span = None
        if self.divisible:
            span = slab.first = self.heap.add_range(slab, slab.size)
            self.heap.shrink(span, (-slab.address & (alignment - 1)) + self.capacity_for(size))
        block = self.cut(slab, span, size, alignment)
        if slab.retired:
            block.epoch = -1
        return block

    def refuse_impossible(self, size: int) -> None:
        if self.limit is not None and size > self.limit:
            raise self._exhausted(size, "")
        if size > self.largest:
            raise OutOfMemoryError(
                f"cannot allocate {format_bytes(size)} from {self.upstream.name!r}: one region can "
                f"have at most {format_bytes(self.largest)} on this machine and device."
            )

    def _exhausted(self, size: int, refusal: str) -> OutOfMemoryError:
        live = (
            f"cannot allocate {format_bytes(size)} from {self.upstream.name!r}: "
            f"{format_bytes(self.live_bytes)} is live in {self.live_blocks} "
            f"region{'' if self.live_blocks == 1 else 's'} "
            f"({format_bytes(self.reserved_bytes)} reserved)"
        )
        if refusal or self.limit is None:
            return OutOfMemoryError(f"{live} and no more was to be had ({refusal}). Free regions.")
        return OutOfMemoryError(
            f"{live} and the limit is {format_bytes(self.limit)}. Free regions or raise limit=."
        )

    def check(self) -> None:
        """Assert that the books agree with each other."""
        slab = cython.declare(Slab)
        ranges = []
        reserved = idle_bytes = idle_slabs = 0
        for slab in self.slabs:
            reserved += slab.size
            if slab.first is not None:
                ranges.append((slab.first, slab.size))
            if not slab.live and not slab.detached:
                idle_bytes += slab.size
                idle_slabs += 1
                assert slab in self.candidates
        assert reserved == self.reserved_bytes
        assert self.limit is None or reserved <= self.limit
        free_bytes = self.heap.check(ranges)
        if not self.closed:
            assert (idle_bytes, idle_slabs) == (self.idle_bytes, self.idle_slabs)
            assert free_bytes + self.live_bytes <= reserved
