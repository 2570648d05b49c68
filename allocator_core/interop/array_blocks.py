# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""The blocks under NumPy's arrays, and the spare ones that wait for the next array."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import cython
from cython.cimports.libc.stdlib import calloc, free

from allocator_core.pool.size_classes import CLASS_COUNT

if not cython.compiled:  # the .pxd imports these
    from allocator_core.interop.block_table import BlockTable
    from allocator_core.pool.blocks import Block
    from allocator_core.pool.pool import Pool
    from allocator_core.pool.size_classes import ClassSet
    from allocator_core.regions.mapping import make_pin

    Pointer = Any
    Shelf: Any = None
    prefetch: Any = None
    _STEPS = 0

_LARGEST_SPARE = 4 << 20
_FEW_SPARES = 32
# After so many arrays in blocks far too large for them, so many requests are refused one.
_MOST_LOANS, _PATIENCE = 4, 256


class ArrayBlocks:
    """The pool's hit path alone would slow a tiny `np.empty` by a fifth.

    So a freed array's block waits on a shelf for its size class: still pinned and in the table,
    but not counted as live. An entry knows its array's size, so a close fit never reads the block.
    Nothing here runs Python code.
    """

    if TYPE_CHECKING:
        shelves: Pointer
        classes: Pointer  # `Pool.class_of` for small sizes, by their count of units
        newest: Pointer  # the last entry handed out, which is usually the next to be freed

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.table = BlockTable()
        self.shelves = cython.cast(cython.pointer[Shelf], calloc(CLASS_COUNT, cython.sizeof(Shelf)))
        if not self.shelves:
            raise MemoryError
        self.listed = ClassSet()  # may also list shelves that have run empty
        self.spares = self.loans = self.refusals = 0
        for step in range(_STEPS):
            self.classes[step] = self.pool.class_of((step + 1) << self.pool.shift)
        room = self.pool.most_idle_bytes // _FEW_SPARES
        self.largest_spare = min(_LARGEST_SPARE, room) if self.pool.pooled else 0

    def __dealloc__(self) -> None:
        free(self.shelves)

    def _may_use_spares(self) -> bool:
        # A trace must see every array come and go.
        return not self.pool.needs_drain and self.pool.observer is None

    def _count(self, size: int, blocks: int) -> None:
        self.pool.live_bytes += size * blocks
        self.pool.pinned_bytes += size * blocks
        self.pool.live_blocks += blocks

    def take_spare(self, size: int) -> Pointer:
        """An entry for a new array, or NULL."""
        if not self._may_use_spares():
            return cython.NULL
        step = (size - 1) >> self.pool.shift
        size_class = self.classes[step] if step < _STEPS else self.pool.class_of(size)
        entry = self.shelves[size_class].top
        if not entry or entry.capacity < size:
            size_class = self._find_larger(size_class, size)
            if size_class < 0:
                return cython.NULL
        self.newest = self._unshelve(size_class, size)
        if self.pool.live_bytes > self.pool.peak_bytes:
            self.pool.peak_bytes = self.pool.live_bytes
        return self.newest

    def _find_larger(self, size_class: int, size: int) -> int:
        """The class of the next larger spare, if an array of `size` may have it. Or else -1."""
        size_class = self._first_filled(size_class + 1)
        if size_class < 0:
            return -1
        entry = self.shelves[size_class].top
        if entry.capacity < size:
            return -1
        if entry.capacity - size <= size >> 3 and not self.pool.exact:
            return size_class
        if entry.capacity - size > size >> 1:
            # Sizes that take turns can share a block. Arrays that last would each waste one.
            if self.loans >= _MOST_LOANS:
                self.refusals += 1
                if self.refusals < _PATIENCE:
                    return -1
                self.loans = self.refusals = 0
            self.loans += 1
            entry.wasteful = True
        entry.borrowed = True
        block = cython.cast(Block, entry.block)
        block.size = size
        self.pool.note_oversized(block)
        return size_class

    def _first_filled(self, size_class: int) -> int:
        size_class = self.listed.first_from(size_class)
        while size_class >= 0 and not self.shelves[size_class].top:
            self.shelves[size_class].listed = False
            self.listed.discard(size_class)
            size_class = self.listed.first_from(size_class)
        return size_class

    def _unshelve(self, size_class: int, size: int) -> Pointer:
        entry = self.shelves[size_class].top
        self.shelves[size_class].top = entry.next_spare
        if entry.next_spare:
            prefetch(entry.next_spare)
        self.spares -= 1
        entry.size = size
        self._count(size, 1)
        return entry

    def take_free(self, size: int) -> Block | None:
        """A block from what the pool holds already."""
        block = self.pool._reuse(size, self.pool.unit)
        if block is None and self.spares:
            self.flush()
            block = self.pool._reuse(size, self.pool.unit)
        return block

    def add(self, block: Block) -> Pointer:
        """Take over the caller's block for a new array. NULL if that fails."""
        address = cython.cast(cython.size_t, block.slab.address + block.offset)
        entry = self.table.add(cython.cast(cython.p_void, address), block)
        if entry:
            entry.size, entry.borrowed = block.size, block.oversized
            entry.wasteful = False
            entry.capacity, entry.size_class = block.capacity, block.size_class
            self.pool.pin(block)
        self.pool.drop(block)
        return entry

    def find(self, data: Pointer) -> Pointer:
        if self.newest and self.newest.data == data:
            return self.newest
        return self.table.find(data)

    def release(self, data: Pointer) -> bool:
        """False if no array of ours is at `data`."""
        entry = self.find(data)
        if not entry:
            return False
        if entry.borrowed:
            self._end_loan(entry)
        unused = self.pool.reserved_bytes - self.pool.live_bytes + entry.size
        if (
            (unused > self.pool.most_idle_bytes and self._frees_slab(entry))
            or entry.capacity > self.largest_spare
            or not self._may_use_spares()
        ):
            self._give_back(entry)
        else:
            self._shelve(entry)
        return True

    def _frees_slab(self, entry: Pointer) -> bool:
        """Past the cache limit only a few spares may stay, and none that alone hold a slab."""
        slab = cython.cast(Block, entry.block).slab
        if self.spares >= _FEW_SPARES or slab.live <= self.spares + 1:
            self.flush()
        return bool(slab.live == 1)

    def _end_loan(self, entry: Pointer) -> None:
        """The pool may have cut off the block's tail meanwhile, and from now on mustn't."""
        block = cython.cast(Block, entry.block)
        entry.capacity = block.size = block.capacity
        entry.size_class = block.size_class
        self.loans = max(0, self.loans - entry.wasteful)
        entry.borrowed = entry.wasteful = False

    def _shelve(self, entry: Pointer) -> None:
        self._count(entry.size, -1)
        shelf = self.shelves + entry.size_class
        entry.next_spare, shelf.top = shelf.top, entry
        self.spares += 1
        if not shelf.listed:
            shelf.listed = True
            self.listed.add(entry.size_class)

    def _give_back(self, entry: Pointer) -> None:
        self.newest = cython.NULL
        cython.cast(Block, entry.block).size = entry.size
        block = self.table.pop(entry)
        # After `close` the last `Pin` to go releases the memory, and keeps any exception in flight.
        pin = make_pin(self.pool, block, 0, 0) if self.pool.closed else None
        self.pool.unpin(block)
        del pin

    def flush(self) -> None:
        """Give the pool every spare."""
        size_class = self._first_filled(0)
        while size_class >= 0:
            self._give_back(self._unshelve(size_class, 0))
            size_class = self._first_filled(size_class)
