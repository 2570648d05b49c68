# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""Asks whether pages are resident, and zeroes them as `calloc` does: on first use."""

import cython
from cython.cimports.libc.errno import EFAULT, errno
from cython.cimports.libc.string import memset
from cython.cimports.posix.mman import MADV_DONTNEED, MADV_FREE, madvise, mincore

from allocator_core.system.host import PAGE

_page_mask = PAGE - 1
_MADV_POPULATE_READ = cython.declare(cython.int, 22)


def is_resident(address: int) -> bool:
    state = cython.declare(cython.uchar, 1)
    mincore(cython.cast(cython.p_void, address & ~_page_mask), 1, cython.address(state))
    return bool(state & 1)


def resident_eighths(address: int, size: int) -> int:
    """An estimate, from one page in each."""
    count = 0
    for index in range(8):
        count += is_resident(address + size // 16 * (2 * index + 1))
    return count


def is_past_end_of_file(address: int) -> bool:
    """Whether touching it would raise SIGBUS. Linux before 5.14 can't tell."""
    page = cython.cast(cython.p_void, address & ~_page_mask)
    return bool(madvise(page, _page_mask + 1, _MADV_POPULATE_READ) != 0 and errno == EFAULT)


def zero_lazily(start: int, size: int, capacity: int) -> bool:
    """Zero `size` of `capacity` bytes by dropping pages. False where the memory forbids that."""
    first = (start + _page_mask) & ~_page_mask
    last = min(start + size + _page_mask, start + capacity) & ~_page_mask
    pages = cython.cast(cython.p_void, first)
    # Only private anonymous pages come back as zeros, and MADV_FREE refuses every other kind.
    if madvise(pages, last - first, MADV_FREE) or madvise(pages, last - first, MADV_DONTNEED):
        return False
    _zero_edge(start, first)
    _zero_edge(last, start + size)
    return True


def _zero_edge(start: int, stop: int) -> None:
    # Reading costs no memory, where a write may bring in a whole huge page.
    while start < stop and not cython.cast(cython.p_char, start)[0]:
        start += 1
    if start < stop:
        memset(cython.cast(cython.p_void, start), 0, stop - start)
