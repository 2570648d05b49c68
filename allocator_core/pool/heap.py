# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""Splits and merges the free blocks of slabs: segregated best fit, in constant time.

Callers hold the cache's mutex. A block that is in no free list is HELD, so nothing merges with it.
"""

from typing import TYPE_CHECKING, Any

import cython
from cython.cimports.libc.stdlib import calloc, free, malloc

if not cython.compiled:  # the .pxd has these
    from allocator_core.pool.size_classes import FreeList

    Pointer = Any
    Block: Any = None
    FREE = HELD = PURGED = _NEIGHBOURS_TRIED = 0


class Heap:
    """The unused parts of some slabs. Those that have pages are always taken first."""

    if TYPE_CHECKING:
        spare: Pointer  # a record left by a merge, which the next split usually takes

    def __dealloc__(self) -> None:
        free(self.spare)

    def __init__(self, unit: int, page: int) -> None:
        self.unit, self.page = unit, page
        self.free, self.purged = FreeList(unit), FreeList(unit)

    def add_slab(self, slab: Pointer, lead: int) -> Pointer:
        """Its one block, which starts `lead` bytes in and is in no list. NULL with no memory."""
        block = cython.cast(cython.pointer[Block], calloc(1, cython.sizeof(Block)))
        if block:
            block.slab, block.state = slab, HELD
            block.address, block.capacity = slab.address + lead, slab.size - lead
            slab.first = block
        return block

    def take(self, size: int, alignment: int, thorough: bool, anywhere: bool) -> Pointer:
        block = self.free.find(size, alignment, thorough, anywhere)
        if not block:
            return cython.NULL
        self.remove(block)
        padding = -block.address & (alignment - 1)
        return self.cut(block, padding, size) if block.slab.divisible else block

    def cut(self, block: Pointer, start: int, size: int) -> Pointer:
        """Keep `size` bytes at `start` of an unlisted block, and free the rest."""
        if start:
            front, block = block, self._split(block, start)
            self.add(front, FREE)
            if not block:
                return cython.NULL
        rest = self._split(block, (size + self.unit - 1) & -self.unit)
        if rest:  # Its neighbours aren't free, so there is nothing to merge.
            rest.state = FREE
            self.free.add(rest)
        return block

    def add(self, block: Pointer, state: int) -> None:
        """List a block as FREE or PURGED, merged with its neighbours of that state."""
        if block.after and block.after.state == state:
            self.remove(block.after)
            self._absorb_next(block)
        if block.before and block.before.state == state:
            block = block.before
            self.remove(block)
            self._absorb_next(block)
        block.state = state
        if state == FREE:
            self.free.add(block)
        else:
            self.purged.add(block)

    def remove(self, block: Pointer) -> None:
        if block.state == FREE:
            self.free.remove(block)
        else:
            self.purged.remove(block)
        block.state = HELD

    def commit(self, size: int, most: int) -> int:
        """Turn the fewest purged pages into a free block of `size`. Return how many bytes that is.

        It does nothing if there is no such place, or it would take over `most` bytes.
        """
        if not self.purged.filled.summary:
            return 0
        block, tried = self.free.largest(), 0
        while block and tried < _NEIGHBOURS_TRIED:
            missing = (size - block.capacity + self.page - 1) & -self.page
            ahead, behind = _purged_size(block.after), _purged_size(block.before)
            if 0 < missing <= ahead + behind:
                if missing > most:
                    return 0
                before, ahead = block.before, min(ahead, missing)
                missing -= ahead
                if ahead:
                    ahead = self._commit(block.after, 0, ahead)
                return ahead + (self._commit(before, behind - missing, missing) if missing else 0)
            block, tried = self.free.next_smaller(block), tried + 1
        missing = (size + self.page - 1) & -self.page
        block = self.purged.find(missing, 1, False, True)
        return self._commit(block, 0, missing) if block and missing <= most else 0

    def _commit(self, block: Pointer, start: int, wanted: int) -> int:
        self.remove(block)
        if start:
            front, block = block, self._split(block, start)
            self.add(front, PURGED)
            if not block:
                return 0
        rest = self._split(block, wanted)
        if rest:
            self.add(rest, PURGED)
        size: int = block.capacity
        block.slab.purged_bytes -= size
        self.add(block, FREE)
        return size

    def cut_pages(self, block: Pointer, start: int, stop: int) -> Pointer:
        """Take the whole pages between two addresses out of a free block. NULL if it has none."""
        mask = self.page - 1
        first, last = (start + mask) & ~mask, stop & ~mask
        if first >= last:
            return cython.NULL
        self.remove(block)
        block = self.cut(block, first - block.address, last - first)
        if block and block.address + block.capacity != last:  # no memory for the split
            self.add(block, FREE)
            return cython.NULL
        return block

    def widen_over_purged(self, block: Pointer) -> Pointer:
        """Join an unlisted block with its purged neighbours, whose bytes become its `size`.

        A huge page may reach into those, and goes only if all of it is purged.
        """
        absorbed = _purged_size(block.after) + _purged_size(block.before)
        if _purged_size(block.after):
            self.remove(block.after)
            self._absorb_next(block)
        if _purged_size(block.before):
            block = block.before
            self.remove(block)
            self._absorb_next(block)
        block.size = absorbed
        return block

    def _split(self, block: Pointer, size: int) -> Pointer:
        """Make a block of what lies past `size` bytes. NULL if nothing does, or with no memory."""
        if block.capacity <= size:
            return cython.NULL
        rest, self.spare = self.spare, cython.NULL
        if not rest:
            rest = cython.cast(cython.pointer[Block], malloc(cython.sizeof(Block)))
        if rest:
            rest[0] = block[0]
            rest.address, rest.capacity = block.address + size, block.capacity - size
            rest.before = block
            if rest.after:
                rest.after.before = rest
            block.after, block.capacity = rest, size
            block.used_stop = min(block.used_stop, rest.address)
            rest.used_start = max(rest.used_start, rest.address)
        return rest

    def _absorb_next(self, block: Pointer) -> None:
        absorbed = block.after
        block.capacity += absorbed.capacity
        block.ticket = max(block.ticket, absorbed.ticket)
        if absorbed.used_start < absorbed.used_stop:
            if block.used_start >= block.used_stop:
                block.used_start = absorbed.used_start
            block.used_stop = absorbed.used_stop
        block.after = absorbed.after
        if block.after:
            block.after.before = block
        if self.spare:
            free(self.spare)
        self.spare = absorbed


def _purged_size(block: Pointer) -> int:
    return block.capacity if block and block.state == PURGED else 0
