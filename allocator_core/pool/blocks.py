# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
# cython: boundscheck=False, wraparound=False
"""The pool's books: slabs, the blocks cut from them, and the bins of blocks that await reuse.

Nothing here runs Python code, starts the collector or calls a driver or a plugin. So each method
is atomic under the GIL: it needs no lock, and a finaliser may call it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import cython
from cython.cimports.cpython.ref import Py_DECREF, Py_INCREF

from allocator_core.system.intervals import Interval

if not cython.compiled:  # the .pxd imports these
    from allocator_core.ordering.timeline import Timeline
    from allocator_core.pool.heap import OffsetHeap, Span
    from allocator_core.pool.observer import Observed
    from allocator_core.pool.size_classes import ClassSet, class_units, floor_class
    from allocator_core.regions.storage import Storage
    from allocator_core.system.host import HostMemory


@cython.no_gc
@cython.cclass
class Slab(Interval):
    """One allocation of the plugin. It is idle while no block of it is live or awaits a drain."""

    def __init__(self, storage: Storage) -> None:
        self.storage: Any = storage
        self.host: HostMemory = storage.memory.host
        self.views = storage._views
        self.address = self.host.address
        self.size = storage.memory.size
        # Protected memory has no address.
        Interval.__init__(self, self.address, self.address + self.size if self.address else 0)
        self.zero_copy = storage.zero_copy
        self.protected = storage.memory.protected
        # Something must happen before and after the device uses it.
        self.bracketed = storage.native or self.host.bracketed
        self.first: Span | None = None  # None unless the heap divides this slab
        self.live = self.pins = self.open_claims = 0
        self.is_lent = False  # a caller's own host memory, which the backend has not mapped
        self.last_ticket = 0  # the last command that used any of it
        self.merged_ticket = 0  # the last command that used what is now free in the heap
        self.idle_since = 0
        self.dedicated_to = 0  # the size of a dominant request; see `Growth`
        self.is_candidate = False
        self.retired = False  # goes back to the plugin as soon as it is idle
        self.detached = False  # out of the books, on its way back
        self.inherited = False  # belongs to the parent of this forked process


@cython.no_gc
@cython.freelist(64)
@cython.cclass
class Block:
    """The bytes behind a region and its subregions. It has one owner at a time."""

    if TYPE_CHECKING:
        slab: Slab
        span: Span | None  # None where the block is its whole slab
        offset: int
        capacity: int
        size: int  # as the owner asked
        size_class: int
        next_cached: Any  # a pointer, like those of `BlockCache.bins`
        holders: int  # regions and pins
        pins: int  # the holders that outlast `close`: arrays and exported buffers
        ticket: int  # the last command that used it, for this owner or an earlier one
        own_ticket: int  # the last that used it directly, and not through an alias
        written: int  # the last command that wrote it for this owner
        epoch: int  # if this differs from the cache's, the block is never recycled
        oversized: bool  # is on the cache's list of that name
        exposed: bool  # the owner may use it in commands of its own
        shared: bool  # someone else may read or write its host memory at any time
        claims: Any  # the open mappings, once there has been one
        aliases: Any  # other blocks on some of the same bytes, each with where it starts in this
        host_newer: Any  # RangeSets, once a copy has to be kept in step
        device_newer: Any
        returning: Any  # what a shared block is writing back, until the ticket `returned_at`
        returned_at: int
        view_key: Any  # `view_offset` and `view_size`, as `Slab.views` has them
        view_offset: int
        view_size: int


class BlockCache(Observed):
    """Blocks by size class, in front of a heap.

    A block is in exactly one place: with its holders, in a bin, or in `returned`, where it waits
    for the pool to do what a finaliser may not.
    """

    if TYPE_CHECKING:
        # For each class, a chain of pointers that each own a reference. Keeping objects here would
        # spend a quarter of a hit on counting references.
        bins: Any

    def __init__(self, timeline: Timeline, unit: int) -> None:
        self.timeline = timeline
        self.unit = unit
        self.shift = unit.bit_length() - 1
        self.heap = OffsetHeap(unit)
        self.filled = ClassSet()  # may also list bins that have run empty
        self.returned: list[Block] = []
        self.oversized: list[Block] = []
        self.candidates: dict[Slab, None] = {}  # all that `detach` might take, and perhaps more
        self.live_bytes = self.peak_bytes = self.live_blocks = 0
        self.pinned_bytes = self.pinned_blocks = 0
        self.idle_bytes = self.idle_slabs = self.most_idle_bytes = self.most_idle_slabs = 0
        self.newly_cached_bytes = 0  # what the bins have gained since they were last merged
        self.borrow_below = 0  # a miss borrows while fewer blocks than this are live
        self.epoch = self.handed_out = 0
        self.guard_size = 0  # with debug=True, the room before and after each block
        self.exact = False  # memory is tight, so sizes aren't rounded up to their class
        self.needs_drain = self.closed = self.dedicating = False

    def class_of(self, size: int) -> int:
        return floor_class((size - 1) >> self.shift) + 1 if size else 1

    def capacity_for(self, size: int) -> int:
        if self.exact:
            return max(size, 1)
        return class_units(self.class_of(size)) << self.shift

    def take(self, size: int, alignment: int) -> Block | None:
        """The hit path."""
        size_class = self.class_of(size)
        if not self.bins[size_class] and self.live_blocks < self.borrow_below:
            return self._borrow(size_class, size, alignment)
        return self._take_from(size_class, size, alignment)

    def _take_from(self, size_class: int, size: int, alignment: int) -> Block | None:
        if not self.bins[size_class]:
            return None
        block: Block = cython.cast(Block, self.bins[size_class])
        if block.capacity < size:
            return None
        if alignment > self.unit and (block.slab.address + block.offset) & (alignment - 1):
            return None
        self.bins[size_class] = block.next_cached
        Py_DECREF(block)
        self.newly_cached_bytes -= block.capacity
        self._hand_out(block, size)
        return block

    def _hand_out(self, block: Block, size: int) -> None:
        block.size = size
        block.holders = 1
        block.epoch = self.epoch
        if not block.slab.live:
            self.idle_bytes -= block.slab.size
            self.idle_slabs -= 1
        block.slab.live += 1
        self.handed_out += 1
        self.live_blocks += 1
        self.live_bytes += size
        if self.live_bytes > self.peak_bytes:
            self.peak_bytes = self.live_bytes
        if self.observer is not None:
            self.observer.allocated(block)

    def drop(self, block: Block) -> None:
        """One holder lets go."""
        block.holders -= 1
        if block.holders:
            return
        self.live_blocks -= 1
        self.live_bytes -= block.size
        if self.observer is not None:
            self.observer.freed(block)
        if block.exposed:
            block.ticket = block.slab.last_ticket = self.timeline.issued + 1
        if block.epoch == self.epoch and not (block.exposed and self.timeline.has_foreign_queues):
            self.recycle(block)
        elif not self.closed:
            self.returned.append(block)
            self.needs_drain = True

    def pin(self, block: Block) -> None:
        """Add a holder that outlasts `close`."""
        if not block.pins:
            self.pinned_blocks += 1
            self.pinned_bytes += block.size
        block.holders += 1
        block.pins += 1
        block.slab.pins += 1

    def unpin(self, block: Block) -> None:
        block.pins -= 1
        block.slab.pins -= 1
        if self.closed:
            self.nominate(block.slab)
        if not block.pins:
            self.pinned_blocks -= 1
            self.pinned_bytes -= block.size
        self.drop(block)

    def recycle(self, block: Block) -> None:
        block.exposed = False
        block.written = 0
        if block.host_newer is not None:
            block.host_newer = block.device_newer = None
        Py_INCREF(block)
        block.next_cached = self.bins[block.size_class]
        self.bins[block.size_class] = cython.cast(cython.p_void, block)
        self.filled.add(block.size_class)
        self.newly_cached_bytes += block.capacity
        self.leave_slab(block.slab)

    def leave_slab(self, slab: Slab) -> None:
        slab.live -= 1
        if not slab.live:
            self.idle_bytes += slab.size
            self.idle_slabs += 1
            slab.idle_since = self.handed_out
            self.nominate(slab)
            if (
                slab.retired
                or self.idle_bytes > self.most_idle_bytes
                or self.idle_slabs > self.most_idle_slabs
            ):
                self.needs_drain = True

    def nominate(self, slab: Slab) -> None:
        """So that looking for unused slabs costs nothing for those that stay in use."""
        if not slab.is_candidate:
            slab.is_candidate = True
            self.candidates[slab] = None

    def withdraw(self, slab: Slab) -> None:
        if slab.is_candidate:
            slab.is_candidate = False
            del self.candidates[slab]

    def cut(self, slab: Slab, span: Span | None, size: int, alignment: int) -> Block:
        """Make a live block of a span, or of the whole slab."""
        block = Block.__new__(Block)
        block.slab = slab
        block.span = span
        start = 0 if span is None else span.offset
        padding = self.guard_size + (-(slab.address + start + self.guard_size) & (alignment - 1))
        block.offset = start + padding
        block.capacity = (slab.size if span is None else span.size) - padding
        block.size_class = self.class_of(size)
        block.ticket = slab.merged_ticket
        self._hand_out(block, size)
        return block

    def carve(self, size: int, alignment: int, exhaustive: bool) -> Block | None:
        """Cut a block from the heap's free space."""
        capacity = size if exhaustive and size else self.capacity_for(size)
        span = self.heap.allocate(capacity + alignment - self.unit, exhaustive)
        if span is None:
            return None
        slab = span.owner
        if not exhaustive and self._is_kept_clear(slab, capacity):
            self.heap.free(span)
            return None
        return self.cut(slab, span, size, alignment)

    def _is_kept_clear(self, slab: Slab, size: int) -> bool:
        if not slab.dedicated_to or slab.live or not self.dedicating:
            return False
        return 3 * size <= slab.size and 4 * slab.size >= self.peak_bytes

    def _borrow(self, size_class: int, size: int, alignment: int) -> Block | None:
        """Take a larger cached block whole. Its tail is cut off only if the heap comes to need it.

        So sizes that take turns share one block, with no splitting and merging in between.
        """
        size_class = self.filled.first_from(size_class + 1)
        while size_class >= 0 and not self.bins[size_class]:
            self.filled.discard(size_class)
            size_class = self.filled.first_from(size_class)
        if size_class < 0:
            return None
        if self._is_kept_clear(cython.cast(Block, self.bins[size_class]).slab, size):
            return None
        block = self._take_from(size_class, size, alignment)
        if block is not None:
            self.note_oversized(block)
        return block

    def note_oversized(self, block: Block) -> None:
        if not block.oversized:
            block.oversized = True
            self.oversized.append(block)

    def merge_cached(self, even_busy: bool) -> None:
        """Give the heap the cached blocks and the tails of borrowed ones."""
        self._sweep(True, even_busy)
        self.newly_cached_bytes = 0
        kept = 0
        for block in self.oversized:
            # An inherited slab's spans belong to the parent's heap.
            in_heap = not block.slab.detached and not block.slab.inherited
            if block.holders and block.span is not None and in_heap:
                if not self._may_merge(block, even_busy):
                    self.oversized[kept] = block
                    kept += 1
                    continue
                padding = block.offset - block.span.offset
                self.heap.shrink(block.span, padding + self.capacity_for(block.size))
                block.capacity = block.span.size - padding
                block.size_class = self.class_of(block.size)
            block.oversized = False
        while len(self.oversized) > kept:  # Making a slice could start the collector.
            self.oversized.pop()

    def _may_merge(self, block: Block, even_busy: bool) -> bool:
        """Whatever is cut from a busy block's bytes inherits its ticket, and waits in its place."""
        if block.ticket > self.timeline.completed:
            if not even_busy:
                return False
            block.slab.merged_ticket = max(block.slab.merged_ticket, block.ticket)
        return True

    def _sweep(self, merge: bool, even_busy: bool) -> None:
        """Take out of the bins the blocks of detached slabs, and if asked those that can merge."""
        size_class = self.filled.first_from(0)
        while size_class >= 0:
            link = cython.address(self.bins[size_class])
            while link[0]:
                block = cython.cast(Block, link[0])
                if not block.slab.detached:
                    if not (merge and block.span is not None and self._may_merge(block, even_busy)):
                        link = cython.address(block.next_cached)
                        continue
                    self.heap.free(block.span)
                link[0] = block.next_cached
                Py_DECREF(block)
            if not self.bins[size_class]:
                self.filled.discard(size_class)
            size_class = self.filled.first_from(size_class + 1)

    def detach(self, slabs: list[Slab], detached: list[Slab]) -> None:
        """Take out of the books those of `slabs` that are unused, and add them to `detached`."""
        cached = False
        for slab in slabs:
            self.withdraw(slab)
            if slab.detached or (slab.pins if self.closed else slab.live):
                continue
            slab.detached = True
            detached.append(slab)
            if not slab.live:
                self.idle_bytes -= slab.size
                self.idle_slabs -= 1
            cached = cached or slab.first is not None or not slab.retired
            if slab.first is not None:
                self.heap.remove_range(slab.first)
                slab.first = None
        if cached:
            self._sweep(False, False)
