# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
# cython: auto_pickle=False
"""Blocks for a device's streams, cut from addresses that a caller backs with the pool's slabs.

A lane is a heap whose free blocks one stream may use at once. Blocks of different lanes lie side by
side and never merge. The caller moves them between lanes, in a `Bundle`, once that is safe.

The blocks count in the pool's figures and show in its traces. Their slabs, called pieces, count
only as reserved. The cache's mutex guards all of this, and nothing under it starts the collector.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import cython
from cython.cimports.libc.stdlib import calloc, free

if not cython.compiled:  # the .pxd has these
    from allocator_core.pool.attachment import HeldBlock, hold_block
    from allocator_core.pool.cache import KEPT, RECYCLED, AddressTable
    from allocator_core.pool.heap import FEW, Heap
    from allocator_core.pool.memory import Owner
    from allocator_core.pool.pool import Pool
    from allocator_core.pool.slabs import Request
    from allocator_core.system.background import wake_within

    Pointer = Any
    BlockPointer = LanePointer = Block = hold = let_go = Pointer
    FREE = LIVE = 0

UNIT = 512
"""CUDA's libraries count on this alignment."""


def bit_of(stream: int) -> int:
    """Its bit in a set of streams. Streams that share one only wait for each other needlessly."""
    scattered = stream * cython.cast(cython.size_t, 0x9E3779B97F4A7C15) >> 32
    return cython.cast(cython.longlong, 1) << scattered % 62  # type: ignore[no-any-return]


class Lanes:
    """The hit and the release, which need no GIL. With `joins`, a block may span pieces."""

    if TYPE_CHECKING:
        routes: Pointer
        deferred: Pointer  # freed, but other streams have used them or an observer must hear

    def __init__(self, pool: Pool, joins: bool) -> None:
        self.pool = pool
        self.cache, self.slabs = self.pool.cache, self.pool.slabs
        self.table, self.joins, self.reuses = AddressTable(), joins, pool.settings.pooled
        self.least_used = 0  # A release that leaves less in use than this is news.
        self.has_news = False  # for the caller's chore, which a release then wakes

    def band_of(self, size: int) -> int:
        """Sizes of different bands share no piece, so that no small block holds a large one."""
        band, bound = 0, 1 << 20
        while size >= bound and band < (2 if self.joins else 6):
            band, bound = band + 1, bound << (3 if band else 5)
        return band

    def spills(self, band: int) -> bool:
        """Whether its sizes use the next band's free blocks rather than pass the budget."""
        return band >= (1 if self.joins else 2)

    def take(self, size: int, stream: int) -> int:
        """The hit: an address, or 0. `size` isn't 0."""
        band, address = self.band_of(size), 0
        hold(cython.address(self.cache.mutex))
        if self.reuses and not (self.cache.observed or self.cache.closed or size >> 56):
            address = self._hit(size, stream, band)
            if not address and self.spills(band) and self._would_pass_budget(size):
                address = self._hit(size, stream, band + 1)
        let_go(cython.address(self.cache.mutex))
        return address

    def _would_pass_budget(self, size: int) -> bool:
        return bool(self.cache.figures.reserved_bytes + size > self.cache._budget(size))

    def _hit(self, size: int, stream: int, band: int) -> int:
        lane = self.routes
        while lane and (lane.stream != stream or lane.band != band):
            lane = lane.following
        block = self._carve(lane, size, size, FEW) if lane else cython.NULL
        return block.address if block else 0

    def _carve(self, lane: Pointer, size: int, capacity: int, tries: int) -> Pointer:
        block = cython.cast(Heap, lane.heap).take(capacity, 1, tries, True)
        if block:
            self.cache.hand_out(block, size)
            self.table.add(block)
            block.ticket = 0  # Here it is the set of other streams that have used the block.
            lane.used_bytes += block.capacity
            self.slabs.in_lanes.live_blocks += 1
            self.slabs.in_lanes.live_bytes += size
            self.slabs.in_lanes.used_bytes += block.capacity
        return block

    def has(self, address: int) -> bool:
        """Whether a live block is there."""
        hold(cython.address(self.cache.mutex))
        found = self.table.find(address) != cython.NULL
        let_go(cython.address(self.cache.mutex))
        return bool(found)

    def lane_at(self, address: int) -> Lane | None:
        """That of the caller's live block, if it is one of ours."""
        hold(cython.address(self.cache.mutex))
        block = self.table.find(address)
        let_go(cython.address(self.cache.mutex))
        return cython.cast(Lane, _lane_of(block).owner) if block else None

    def note_use(self, address: int, stream: int) -> None:
        """`stream` uses the block too, if that is one of ours."""
        hold(cython.address(self.cache.mutex))
        block = self.table.find(address)
        if block and _lane_of(block).stream != stream:
            block.ticket |= bit_of(stream)
        let_go(cython.address(self.cache.mutex))

    def release(self, address: int) -> bool:
        """False if no live block of ours is there."""
        hold(cython.address(self.cache.mutex))
        block = self.table.find(address)
        if not block:
            let_go(cython.address(self.cache.mutex))
            return False
        self.table.remove(block)
        if self.cache.observed:
            self.cache.attention = True
        else:
            self._discount(block)
        if block.ticket or block.state == LIVE:
            block.following, self.deferred = self.deferred, block
        else:
            _return_to_lane(block)
        is_news = self.slabs.in_lanes.used_bytes < self.least_used and not self.has_news
        if is_news:
            self.has_news = True
        self.cache.unlock(KEPT if self.cache.closed else RECYCLED)
        if is_news:
            wake_within(0.01)
        return True

    def _discount(self, block: Pointer) -> None:
        self.cache._free(block, True)
        _lane_of(block).used_bytes -= block.capacity
        self.slabs.in_lanes.live_blocks -= 1
        self.slabs.in_lanes.live_bytes -= block.size
        self.slabs.in_lanes.used_bytes -= block.capacity

    # The rest is for the slow path, under the pool's lock.

    @property
    def used_bytes(self) -> int:
        hold(cython.address(self.cache.mutex))
        used: int = self.slabs.in_lanes.used_bytes
        let_go(cython.address(self.cache.mutex))
        return used

    @property
    def has_deferred(self) -> bool:
        hold(cython.address(self.cache.mutex))
        block = self.deferred
        let_go(cython.address(self.cache.mutex))
        return bool(block != cython.NULL)

    def take_deferred(self) -> Bundle:
        bundle = Bundle()
        hold(cython.address(self.cache.mutex))
        following, self.deferred = self.deferred, cython.NULL
        let_go(cython.address(self.cache.mutex))
        while following:
            block, following = following, following.following
            if block.state == LIVE:
                self.pool._tell_freed(block)
                hold(cython.address(self.cache.mutex))
                self._discount(block)
                let_go(cython.address(self.cache.mutex))
            bundle.stream_bits |= block.ticket
            bundle._push(block)
        return bundle

    def announce(self, address: int, piece: HeldBlock, piece_address: int) -> None:
        """Tell the pool's observers of a new block, as lying in the piece where it starts."""
        if not self.cache.observed:
            return
        hold(cython.address(self.cache.mutex))
        block, shown = self.table.find(address), piece.block.slab[0]
        lane, shown.address, block.slab = block.slab, piece_address, cython.address(shown)
        let_go(cython.address(self.cache.mutex))
        try:
            self.pool._tell_allocated(block)
        finally:
            hold(cython.address(self.cache.mutex))
            block.slab = lane
            let_go(cython.address(self.cache.mutex))

    def hold_piece(self, least: int, most: int, asked: int, owner: Owner) -> HeldBlock:
        """A new slab, toward a request for `asked` bytes. Defer signals."""
        request = Request.__new__(Request)
        request.cache, request.size, request.alignment = self.cache, least, self.cache.unit
        request.piece_size, request.asked, request.owner = most, asked, owner
        request.is_nested = True
        self.pool._serve(request)
        piece = hold_block(request.block, self.pool.reclaimer.returned, False)
        piece.stage = sys.maxsize  # Its addresses were the caller's, so no attachment has a say.
        return piece

    def keep_past_close(self, piece: HeldBlock) -> None:
        self.pool.retain(piece.block)

    def let_go_of(self, piece: HeldBlock) -> None:
        """The plugin gets it back at the pool's next `catch_up`."""
        if self.cache.closed:
            self.pool.release(piece.block, True, piece.ticket, False)
        else:
            piece.let_go()

    def over_budget(self, size: int) -> int:
        return self.cache.over_budget(size)

    def lower_demand(self, size: int) -> None:
        self.cache.lower_demand(size)


class Lane:
    """With `is_routed`, the hits of `stream` use it until `unroute`."""

    if TYPE_CHECKING:
        record: Any

    def __init__(self, lanes: Lanes, band: int, stream: int = 0, is_routed: bool = False) -> None:
        self.lanes, self.heap = lanes, Heap(UNIT)
        self.record.heap = cython.cast(cython.p_void, self.heap)
        self.record.owner = cython.cast(cython.p_void, self)
        self.record.band, self.record.stream = band, stream
        self.record.slab.live = self.record.slab.divisible = 1
        if is_routed:
            hold(cython.address(self.lanes.cache.mutex))
            self.record.following = self.lanes.routes
            self.lanes.routes = cython.address(self.record)
            let_go(cython.address(self.lanes.cache.mutex))

    def unroute(self) -> bool:
        """False, with nothing done, while it has a block."""
        hold(cython.address(self.lanes.cache.mutex))
        is_empty: bool = self.record.slab.live == 1 and not self.heap.free.summary
        link = cython.address(self.lanes.routes)
        while link[0] and link[0] != cython.address(self.record):
            link = cython.address(link[0].following)
        if is_empty and link[0]:
            link[0] = self.record.following
        let_go(cython.address(self.lanes.cache.mutex))
        return is_empty

    @property
    def used_bytes(self) -> int:
        """Hits may change it meanwhile."""
        return self.record.used_bytes  # type: ignore[no-any-return]

    def cover(self, start: int, size: int) -> None:
        """Begin a range of addresses, as one free block."""
        block = cython.cast(BlockPointer, calloc(1, cython.sizeof(Block)))
        if not block:
            raise MemoryError
        block.address, block.capacity = start, size
        self._add(block)

    def uncover(self) -> None:
        """End that range, all of which is free again."""
        block = self.heap.free.next_smaller(cython.NULL, False)
        self.heap.remove(block)
        free(block)

    def _add(self, block: Pointer) -> None:
        hold(cython.address(self.lanes.cache.mutex))
        block.slab, self.record.is_active = cython.address(self.record.slab), True
        block.used_start, block.used_stop = block.address, block.address + block.capacity
        self.heap.add(block, FREE)
        let_go(cython.address(self.lanes.cache.mutex))

    def take(self, size: int, capacity: int) -> int:
        """An address, or 0 if no free block has `capacity`."""
        hold(cython.address(self.lanes.cache.mutex))
        block = self.lanes._carve(cython.address(self.record), size, capacity, 1 << 30)
        let_go(cython.address(self.lanes.cache.mutex))
        return block.address if block else 0

    def spans(self, least: int, beside: Lane) -> list[tuple[int, ...]]:
        """The free blocks of at least `least` bytes, from about the largest.

        Each is its start and stop, the same for the part that was in use since the last `age`, and
        the size of a free block of the lane `beside` that ends at its start.
        """
        found: list[int] = []
        other = cython.address(beside.record.slab)
        hold(cython.address(self.lanes.cache.mutex))
        try:
            block = self.heap.free.next_smaller(cython.NULL, False)
            while block and block.capacity >= least // 2:
                if block.capacity >= least:
                    found.append(block.address)
                    found.append(block.address + block.capacity)
                    found.append(block.used_start)
                    found.append(block.used_stop)
                    before = block.before
                    if before and before.state == FREE and before.slab == other:
                        found.append(before.capacity)
                    else:
                        found.append(0)
                block = self.heap.free.next_smaller(block, False)
        finally:
            let_go(cython.address(self.lanes.cache.mutex))
        return [tuple(found[start : start + 5]) for start in range(0, len(found), 5)]

    def age(self) -> bool:
        """Start a new period. Tell whether the lane got any block in the last."""
        hold(cython.address(self.lanes.cache.mutex))
        was_active, self.record.is_active = self.record.is_active, False
        block = self.heap.free.next_smaller(cython.NULL, True)
        while block and block.capacity >= 1 << 20:
            block.used_start = block.used_stop = 0
            block = self.heap.free.next_smaller(block, True)
        let_go(cython.address(self.lanes.cache.mutex))
        return bool(was_active)


class Bundle:
    """Free blocks on their way between lanes, where no hit can take them."""

    if TYPE_CHECKING:
        first: Pointer
        size: int
        stream_bits: int  # of the other streams that have used deferred blocks

    def _push(self, block: Pointer) -> None:
        if block:
            block.following, self.first = self.first, block
            self.size += block.capacity

    def take_fit(self, lane: Lane, size: int) -> bool:
        """`size` bytes of the block that fits best."""
        hold(cython.address(lane.lanes.cache.mutex))
        block = lane.heap.take(size, 1, 1 << 30, True)
        let_go(cython.address(lane.lanes.cache.mutex))
        self._push(block)
        return bool(block != cython.NULL)

    def take_range(self, lane: Lane, start: int, stop: int) -> bool:
        """False unless all of it is free there."""
        hold(cython.address(lane.lanes.cache.mutex))
        block = lane.heap.free.next_smaller(cython.NULL, True)
        while block and not (block.address <= start and stop <= block.address + block.capacity):
            block = lane.heap.free.next_smaller(block, True)
        if block:
            lane.heap.remove(block)
            block = lane.heap.cut(block, start - block.address, stop - start)
        let_go(cython.address(lane.lanes.cache.mutex))
        self._push(block)
        return bool(block != cython.NULL)

    def take_all(self, lane: Lane) -> None:
        hold(cython.address(lane.lanes.cache.mutex))
        while lane.heap.free.summary:
            block = lane.heap.free.next_smaller(cython.NULL, False)
            lane.heap.remove(block)
            self._push(block)
        let_go(cython.address(lane.lanes.cache.mutex))

    def give_to(self, target: Lane) -> None:
        while self.first:
            block, self.first = self.first, self.first.following
            target._add(block)
        self.size = 0

    def give_back(self, lanes: Lanes) -> None:
        """Deferred blocks go to the lanes that they came from."""
        hold(cython.address(lanes.cache.mutex))
        while self.first:
            block, self.first = self.first, self.first.following
            _return_to_lane(block)
        lanes.cache.unlock(KEPT if lanes.cache.closed else RECYCLED)


def _lane_of(block: Pointer) -> Pointer:
    return cython.cast(LanePointer, block.slab)


def _return_to_lane(block: Pointer) -> None:
    lane = _lane_of(block)
    lane.slab.live -= 1
    lane.is_active = True
    block.used_start, block.used_stop = block.address, block.address + block.capacity
    cython.cast(Heap, lane.heap).add(block, FREE)
