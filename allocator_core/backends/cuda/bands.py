"""A range of the GPU's addresses for one band of sizes, and the pool's slabs that are mapped in it.

Pieces that lie side by side make one free block, however they were allocated. So memory that one
size has left serves any other, and a piece goes back as soon as no block lies in it.
"""

import bisect
import dataclasses
from typing import Any

from allocator_core.access.allocation import Allocation, allocation_on
from allocator_core.backends.cuda.gpu import Gpu
from allocator_core.errors import OutOfMemoryError, format_bytes
from allocator_core.pool.attachment import HeldBlock
from allocator_core.pool.lanes import Bundle, Lane, Lanes
from allocator_core.pool.memory import OPAQUE_GRANULE, Memory
from allocator_core.pool.pool import Pool
from allocator_core.pool.settings import most_cached_descriptors
from allocator_core.pool.upstream import is_exhaustion
from allocator_core.system.cpython import never_drop
from allocator_core.system.interrupts import uninterrupted

GRANULE = OPAQUE_GRANULE
# Larger pieces need fewer calls, but long-lived blocks then keep more when the program is idle.
_PIECE = 8 << 20
_SHARED_PIECE = 128 << 20
# Each piece costs a descriptor. So past this many, pieces grow with the pool.
_PIECES_PER_DOUBLING = 128


class _Unwrapped:
    """In place of the backend's wrapping of a piece, which only an import of an array needs."""

    purgeable = False

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.segment: Any = None

    def release(self) -> None:
        if self.segment is not None:
            self.segment.release()

    def is_released(self) -> bool:
        return self.segment is None or bool(self.segment.is_released())

    def abandon(self) -> None:
        never_drop(self.segment)


class _PieceOwner:
    _wrap_slab = _Unwrapped
    is_exhaustion = staticmethod(is_exhaustion)

    def pins_memory(self) -> bool:
        return True


@dataclasses.dataclass
class Piece:
    start: int
    stop: int
    held: HeldBlock
    allocation: Allocation | None = None

    def for_regions(self, backend: Any) -> Allocation:
        if self.allocation is None:
            wrapper = self.held.wrapper
            with uninterrupted:
                wrapper.segment = backend._wrap_slab(wrapper.memory)
                self.allocation = allocation_on(wrapper.segment, 0, self.held.capacity)
        return self.allocation


class Band:
    """Callers hold the pool's lock, and defer signals."""

    def __init__(self, pool: Pool, lanes: Lanes, gpu: Gpu, number: int) -> None:
        self._pool, self._lanes, self._gpu, self._number = pool, lanes, gpu, number
        self._joins = lanes.joins and lanes.reuses
        self._size = _in_granules(4 * min(gpu.total_memory, pool.settings.most_bytes) + (1 << 30))
        self._start = gpu.reserve(self._size)
        self._unmapped = Lane(lanes, number)
        self._unmapped.cover(self._start, self._size)
        self.idle = Lane(lanes, number)
        """What no stream has work on, and so any may take."""
        self.pieces: list[Piece] = []  # by address
        self.mapped_bytes = 0

    def piece_at(self, address: int) -> Piece | None:
        index = bisect.bisect_right(self.pieces, address, key=_start_of) - 1
        return self.pieces[index] if index >= 0 and address < self.pieces[index].stop else None

    def pieces_within(self, start: int, stop: int) -> list[Piece]:
        first = bisect.bisect_left(self.pieces, start, key=_start_of)
        last = bisect.bisect_left(self.pieces, stop, key=_start_of)
        return [piece for piece in self.pieces[first:last] if piece.stop <= stop]

    def place(self, lane: Lane, size: int, least_room: int = 0) -> tuple[int, int, int]:
        """The fewest new bytes that give `lane` a free block of `size`, their room, and its start.

        Pieces that mustn't join have a granule of unmapped addresses on each side.
        """
        margin, places = 0 if self._joins else GRANULE, []
        for start, stop, _, _, free_before in self._unmapped.spans(GRANULE, lane):
            missing = _in_granules(max(0, size - free_before) if self._joins else size)
            if (room := stop - start - 2 * margin) >= max(missing, least_room):
                places.append((missing, room, start + margin))
        if not places:
            raise OutOfMemoryError(
                f"cannot allocate {format_bytes(size)}: the GPU's addresses have no gap for it."
            )
        return min(places)

    def grow(self, lane: Lane, size: int) -> None:
        """Get all pieces before mapping any, as a pool that runs short takes back idle ones."""
        new: list[HeldBlock] = []
        try:
            while True:
                total = sum(held.capacity for held in new)
                missing, room, start = self.place(lane, size, total)
                if (missing := missing - total) <= 0:
                    break
                largest = self._largest_piece(total)
                least = min(missing, largest) if self._joins else missing
                if not self._joins:  # Several blocks in a piece merge when they are free.
                    largest = max(largest, min(4 * missing, _SHARED_PIECE))
                # A lane that has much in use will soon fill a larger piece.
                ample = min(largest, room - total, lane.used_bytes // 4 & -GRANULE)
                most = max(least, ample) if self._lanes.reuses else least
                new.append(self._lanes.hold_piece(least, most, size, _PieceOwner()))
            while new:
                start = self._map(new[-1], start, lane)
                new.pop()
        finally:
            for held in new:
                held.let_go()

    def _largest_piece(self, coming: int) -> int:
        usual = min(_PIECE if self._number else GRANULE, self._pool.settings.most_bytes // 32)
        count = min(_PIECES_PER_DOUBLING, most_cached_descriptors() // 2) or 1
        total = self._pool.reserved_bytes if self._number else self.mapped_bytes + coming
        size = max(GRANULE, usual, total // count)
        return 1 << size.bit_length() - 1

    def _map(self, held: HeldBlock, start: int, lane: Lane) -> int:
        piece, addresses = Piece(start, start + held.capacity, held), Bundle()
        self._gpu.map_at(start, held.wrapper.memory)
        if self._pool.closed:  # by a finaliser, a moment ago
            self._lanes.keep_past_close(held)
        bisect.insort(self.pieces, piece, key=_start_of)
        self.mapped_bytes += held.capacity
        addresses.take_range(self._unmapped, piece.start, piece.stop)
        addresses.give_to(lane)
        return piece.stop

    def unmap_idle(self) -> None:
        for start, stop, *_ in self.idle.spans(GRANULE, self.idle):
            for piece in self.pieces_within(start, stop):
                addresses = Bundle()
                if addresses.take_range(self.idle, piece.start, piece.stop):
                    del self.pieces[bisect.bisect_left(self.pieces, piece.start, key=_start_of)]
                    self.mapped_bytes -= piece.held.capacity
                    self._gpu.unmap_at(piece.start, piece.held.capacity)
                    addresses.give_to(self._unmapped)
                    if piece.allocation is not None:
                        piece.held.ticket = piece.allocation.final_ticket(False)
                    self._lanes.let_go_of(piece.held)

    def end(self) -> None:
        """No piece is left."""
        self._unmapped.uncover()
        self._gpu.unreserve(self._start, self._size)


def _in_granules(size: int) -> int:
    return size + -size % GRANULE


def _start_of(piece: Piece) -> int:
    return piece.start
