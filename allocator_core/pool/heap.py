# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""The unused parts of slabs, with and without pages: segregated best fit, in constant time.

Callers hold the cache's mutex. A block that is in no free list is HELD, so nothing merges with it.

A huge page mustn't cover a purged page, or a first touch or `khugepaged` would bring that back. So
a slab that is purged forbids huge pages, except in ranges that were committed whole.
"""

from typing import TYPE_CHECKING, Any

import cython
from cython.cimports.allocator_core.system.bits import leading_zeros, trailing_zeros
from cython.cimports.libc.stdlib import free, malloc
from cython.cimports.posix.mman import MADV_HUGEPAGE, MADV_NOHUGEPAGE, madvise

from allocator_core.system.host import HUGE_PAGE, PAGE

if not cython.compiled:  # the .pxd has these
    Pointer = Any
    Block: Any = None
    floor_class: Any = None
    FREE = HELD = PURGED = FEW = _NEIGHBOURS_TRIED = _MOST_ADVICE = 0

_PAGE, _HUGE_PAGE = PAGE, HUGE_PAGE
_MADV_COLD = cython.declare(cython.int, 20)
_ODD_BITS = cython.declare(cython.ulonglong, 0xAAAAAAAAAAAAAAAA)


def whole_pages(block: Pointer) -> int:
    """How many of its bytes could be purged."""
    size: int = cython.cast(cython.Py_ssize_t, block.capacity - (-block.address & (_PAGE - 1)))
    return max(0, size & -_PAGE)


def _admits(slab: Pointer, size: int) -> bool:
    rule = cython.address(slab.admission)
    if size < (rule.least if slab.live else rule.least_alone):
        return False
    spread = rule.filling_spread if slab.is_filling else rule.spread
    if not spread or not slab.live:
        return True
    return bool(max(size, slab.first_size) <= spread * min(size, slab.first_size))


class FreeLists:
    """Blocks by the largest class that fits in them, newest first.

    Each class has two lists. The odd one has the blocks that contain a whole page, so that a purge
    never walks the others. A two-level bitmap says which lists aren't empty.
    """

    if TYPE_CHECKING:
        heads: Pointer
        words: list[int]
        summary: int

    def __init__(self, unit: int) -> None:
        self.shift = unit.bit_length() - 1

    def add(self, block: Pointer) -> None:
        index, one = 2 * floor_class(block.capacity >> self.shift) + (whole_pages(block) > 0), 1
        block.size_class, block.previous, block.following = index, cython.NULL, self.heads[index]
        self.heads[index] = block
        if block.following:
            block.following.previous = block
        else:
            self.words[index >> 6] |= one << (index & 63)
            self.summary |= one << (index >> 6)

    def remove(self, block: Pointer) -> None:
        if block.following:
            block.following.previous = block.previous
        if block.previous:
            block.previous.following = block.following
            return
        index, one = block.size_class, 1
        self.heads[index] = block.following
        if not block.following:
            self.words[index >> 6] &= ~(one << (index & 63))
            if not self.words[index >> 6]:
                self.summary &= ~(one << (index >> 6))

    def find(self, size: int, alignment: int, tries: int, anywhere: bool) -> Pointer:
        """The best fit among the first `tries` blocks of each list.

        Only `anywhere` lets a request into a slab that it could hold hostage.
        """
        index = self._first_from(2 * floor_class(size >> self.shift))
        while index >= 0:
            block, tried = self.heads[index], 0
            while block and tried < tries:
                padding = -block.address & (alignment - 1)
                if (
                    padding + size <= block.capacity
                    and (anywhere or _admits(block.slab, size))
                    and (block.slab.divisible or not padding)
                ):
                    return block
                block, tried = block.following, tried + 1
            index = self._first_from(index + 1)
        return cython.NULL

    def _first_from(self, index: int) -> int:
        """The first list from `index` on that isn't empty, or -1."""
        word = self.words[index >> 6] >> (index & 63)
        if not word:
            word = self.summary >> (index >> 6) >> 1
            if not word:
                return -1
            index = ((index >> 6) + 1 + trailing_zeros(word)) << 6
            word = self.words[index >> 6]
        index += trailing_zeros(word)
        return index

    def next_smaller(self, block: Pointer, with_page: bool) -> Pointer:
        """Walks all blocks, or those with a whole page, from the largest. NULL starts and ends."""
        if block and block.following:
            return block.following
        index = block.size_class - 1 if block else (64 - leading_zeros(self.summary | 1)) * 64 - 1
        wanted = _ODD_BITS if with_page else _ODD_BITS | _ODD_BITS >> 1
        while index >= 0:
            word = (self.words[index >> 6] & wanted) << (63 - (index & 63))
            if word:
                return self.heads[index - leading_zeros(word)]
            index = (index & -64) - 1
        return cython.NULL


class Heap:
    """The unused parts of some slabs. Those that have pages are always taken first."""

    def __init__(self, unit: int) -> None:
        self.unit, self.free, self.purged = unit, FreeLists(unit), FreeLists(unit)

    def take(self, size: int, alignment: int, tries: int, anywhere: bool) -> Pointer:
        block = self.free.find(size, alignment, tries, anywhere)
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
        """List a block as FREE or PURGED, merged with its neighbours of that state and lane."""
        if block.after and block.after.state == state and block.after.slab == block.slab:
            self.remove(block.after)
            self._absorb_next(block)
        if block.before and block.before.state == state and block.before.slab == block.slab:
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

    def commit(self, size: int, most: int, most_for_huge_page: int) -> int:
        """Turn the fewest purged pages into a free block of `size`. Return how many bytes that is.

        It does nothing if there is no such place, or it would take over `most` bytes. It goes on
        to the end of a huge page if that takes no more than `most_for_huge_page` bytes in all.
        """
        if not self.purged.summary:
            return 0
        block, tried = self.free.next_smaller(cython.NULL, False), 0
        while block and tried < _NEIGHBOURS_TRIED:
            missing = (size - block.capacity + _PAGE - 1) & -_PAGE
            ahead, behind = _purged_size(block.after), _purged_size(block.before)
            if 0 < missing <= ahead + behind:
                if missing > most:
                    return 0
                before, ahead = block.before, min(ahead, missing)
                spare = most_for_huge_page - missing
                missing -= ahead
                if ahead:
                    ahead = self._commit(block.after, 0, ahead, spare)
                if missing:
                    ahead += self._commit(before, behind - missing, missing, 0)
                return ahead
            block, tried = self.free.next_smaller(block, False), tried + 1
        missing = (size + _PAGE - 1) & -_PAGE
        block = self.purged.find(missing, 1, FEW, True)
        if not block or missing > most:
            return 0
        return self._commit(block, 0, missing, most_for_huge_page - missing)

    def _commit(self, block: Pointer, start: int, wanted: int, spare: int) -> int:
        self.remove(block)
        if start:
            front, block = block, self._split(block, start)
            self.add(front, PURGED)
            if not block:
                return 0
        extra = -(block.address + wanted) & (_HUGE_PAGE - 1)
        if block.slab.has_huge_pages and extra <= min(spare, block.capacity - wanted):
            wanted += extra
        rest = self._split(block, wanted)
        if rest:
            self.add(rest, PURGED)
        size: int = block.capacity
        block.slab.purged_bytes -= size
        _allow_huge_pages(block)
        self.add(block, FREE)
        return size

    def cut_pages(self, block: Pointer, start: int, stop: int) -> Pointer:
        """Take the whole pages between two addresses out of a free block. NULL if it has none."""
        first, last = (start + _PAGE - 1) & -_PAGE, stop & -_PAGE
        if first >= last:
            return cython.NULL
        self.remove(block)
        block = self.cut(block, first - block.address, last - first)
        if block and block.address + block.capacity != last:  # no memory for the split
            self.add(block, FREE)
            return cython.NULL
        return block

    def _split(self, block: Pointer, size: int) -> Pointer:
        """Make a block of what lies past `size` bytes. NULL if nothing does, or with no memory."""
        if block.capacity <= size:
            return cython.NULL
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
        free(absorbed)


def _purged_size(block: Pointer) -> int:
    return block.capacity if block and block.state == PURGED else 0


def _allow_huge_pages(block: Pointer) -> None:
    """In the huge pages that lie wholly inside a block that has just been committed."""
    first = (block.address + _HUGE_PAGE - 1) & -_HUGE_PAGE
    last = (block.address + block.capacity) & -_HUGE_PAGE
    if block.slab.has_huge_pages and first < last:
        if block.slab.advice_count >= _MOST_ADVICE:
            _forbid_in_whole_slab(block.slab)
        _advise(block.slab, first, last, MADV_HUGEPAGE)


def forbid_huge_pages(block: Pointer) -> None:
    """In every huge page that reaches into a block that is about to be purged."""
    slab, start, stop = block.slab, block.address, block.address + block.capacity
    if not slab.advice_count or slab.advice_count >= _MOST_ADVICE:
        _forbid_in_whole_slab(slab)
    if not slab.has_huge_pages:
        return
    if not _advise(
        slab, start & -_HUGE_PAGE, (stop + _HUGE_PAGE - 1) & -_HUGE_PAGE, MADV_NOHUGEPAGE
    ):
        _forbid_in_whole_slab(slab)  # The process may have all the mappings that it is allowed.
    # The kernel goes on charging for all of a huge page until it is split, which this makes it do.
    if start & (_HUGE_PAGE - 1):
        madvise(cython.cast(cython.p_void, start), _PAGE, _MADV_COLD)
    if stop & (_HUGE_PAGE - 1):
        madvise(cython.cast(cython.p_void, stop - _PAGE), _PAGE, _MADV_COLD)


def _forbid_in_whole_slab(slab: Pointer) -> None:
    """Advice on a part splits the mapping, which counts toward `vm.max_map_count`. This joins it.

    Huge pages that are there already stay.
    """
    slab.advice_count = 0
    _advise(slab, slab.address, slab.address + slab.size, MADV_NOHUGEPAGE)


def _advise(slab: Pointer, start: int, stop: int, advice: int) -> bool:
    first = (max(start, slab.address) + _PAGE - 1) & -_PAGE
    last = min(stop, slab.address + slab.size) & -_PAGE
    slab.advice_count += 1
    return bool(madvise(cython.cast(cython.p_void, first), last - first, advice) == 0)
