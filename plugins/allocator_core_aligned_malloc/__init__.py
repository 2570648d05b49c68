"""The `aligned_malloc` allocator: aligned host memory, on huge pages where it is large enough.

PYTEST_DONT_REWRITE, as in `allocator_core`.
"""

import ctypes
import mmap
import sys
from collections.abc import Callable

from allocator_core import ICustomAllocator, MemorySource, hookimpl

# What OpenCL's widest type, long16, needs. It also keeps blocks off each other's cache lines.
_MIN_ALIGNMENT = 128
# malloc may keep what is freed, so larger blocks are mapped and unmapped directly.
_MAP_THRESHOLD = 64 * 1024
# Some Arm kernels have huge pages of 32 or 512 MiB, too much to make resident at one touch.
_LARGEST_HUGE_PAGE = 2 << 20
# The second is MADV_DONTNEED_LOCKED, from Linux 5.18. Pages are locked again when they come back.
_WAYS_TO_DROP = mmap.MADV_DONTNEED, 24
_MAP_FAILED = ctypes.c_void_p(-1).value

_libc = ctypes.CDLL(None)
_size, _pointer, _int, _offset = ctypes.c_size_t, ctypes.c_void_p, ctypes.c_int, ctypes.c_long
_aligned_alloc = ctypes.CFUNCTYPE(_pointer, _size, _size)(("aligned_alloc", _libc))
_free = ctypes.CFUNCTYPE(None, _pointer)(("free", _libc))
_mmap = ctypes.CFUNCTYPE(_pointer, _pointer, _size, _int, _int, _int, _offset)(("mmap", _libc))
_munmap = ctypes.CFUNCTYPE(_int, _pointer, _size)(("munmap", _libc))
_madvise = ctypes.CFUNCTYPE(_int, _pointer, _size, _int)(("madvise", _libc))


class AlignedMallocAllocator(ICustomAllocator):
    """Hands out addresses. `huge_pages=False` keeps large blocks from asking for huge pages."""

    def __init__(self, huge_pages: bool = True) -> None:
        self._huge_page = _huge_page_size() if huge_pages else 0
        self._mappings: dict[int, tuple[int, int]] = {}

    def allocate(self, size: int, alignment: int) -> int:
        if size >= _MAP_THRESHOLD:
            return self._map(size, alignment)
        if alignment < _MIN_ALIGNMENT:
            alignment = _MIN_ALIGNMENT
        # C wants a size that is a multiple of the alignment.
        address: int | None = _aligned_alloc(alignment, size + -size % alignment)
        if address is None:
            raise MemoryError(f"malloc has no room for {size} bytes")
        return address

    def free(self, handle: int) -> None:
        mapping = self._mappings.pop(handle, None)
        if mapping is None:
            _free(handle)
        else:
            _munmap(*mapping)

    def purge(self, handle: int, offset: int, size: int) -> None:
        if all(_madvise(handle + offset, size, way) for way in _WAYS_TO_DROP):
            raise OSError("the program has locked these pages, and this kernel can't drop them")

    def GetMemorySourceType(self) -> MemorySource:
        return MemorySource.Malloc

    def _map(self, size: int, alignment: int) -> int:
        huge = 0 < self._huge_page <= min(size, _LARGEST_HUGE_PAGE)
        alignment = max(alignment, self._huge_page if huge else mmap.PAGESIZE)
        # The slack that makes room to align is never touched, so it costs only addresses.
        length = size + alignment - mmap.PAGESIZE
        protection = mmap.PROT_READ | mmap.PROT_WRITE
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        # ctypes would silently wrap a larger length around.
        start: int = _mmap(None, min(length, sys.maxsize), protection, flags, -1, 0)
        if start == _MAP_FAILED:
            raise MemoryError(f"the kernel refused to map {size} bytes")
        address = start + -start % alignment
        if huge:
            # Only advice: the block works on ordinary pages if the kernel declines.
            _madvise(address, size, mmap.MADV_HUGEPAGE)
        self._mappings[address] = start, length
        return address


def _huge_page_size() -> int:
    """Return the size of a transparent huge page, or 0 on a kernel without them."""
    try:
        with open("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size") as file:
            return int(file.read())
    except OSError:
        return 0


@hookimpl
def allocator_core_allocators() -> dict[str, Callable[..., ICustomAllocator]]:
    return {"aligned_malloc": AlignedMallocAllocator}
