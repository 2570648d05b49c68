"""Memory that this process can address: a buffer object, an address, or a mapping of ours."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import mmap
import os
import sys
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from allocator_core.system.dma_buf_sync import DmaBufSync
from allocator_core.system.machine import huge_page_size

if TYPE_CHECKING:
    from numpy.typing import NDArray
PAGE = mmap.PAGESIZE
HUGE_PAGE = huge_page_size()

# Some Arm kernels have huge pages of 32 or 512 MiB, too much to make resident at one touch.
_LARGEST_USEFUL_HUGE_PAGE = 2 << 20
_MADV_HUGEPAGE, _MADV_POPULATE_READ, _MADV_COLLAPSE = 14, 22, 25
MAP_FIXED, MAP_NORESERVE = 0x10, 0x4000
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_ANONYMOUS = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS

_DMA_BUF_MAGIC = 0x444D4142
_TMPFS_MAGIC = 0x01021994
_HUGETLBFS_MAGIC = 0x958458F6
_FilesystemStatus = ctypes.c_long * 32  # room for a `struct statfs`, which starts with the type

libc = ctypes.CDLL(None, use_errno=True)
_int, _size = ctypes.c_int, ctypes.c_size_t
libc.mmap.argtypes = _size, _size, _int, _int, _int, ctypes.c_long
libc.mremap.argtypes = _size, _size, _size, _int, _size
libc.mmap.restype = libc.mremap.restype = ctypes.c_ssize_t
libc.munmap.argtypes = libc.munlock.argtypes = _size, _size
libc.madvise.argtypes = libc.msync.argtypes = _size, _size, _int
libc.mincore.argtypes = _size, _size, ctypes.c_char_p


class HostMemory:
    """`size` bytes at `address`, valid until `close`."""

    lead = 0
    """How many bytes come before the descriptor's first. Only `debug=True` makes any."""
    bracketed = False
    """Whether `begin_access` and `begin_commands` have anything to do."""
    _sync: DmaBufSync | None = None

    def __init__(
        self,
        address: int,
        size: int,
        release: Callable[[], object] | None = None,
        dma_buf: int | None = None,
    ) -> None:
        self.address = address
        self.size = size
        self.dma_buf = dma_buf
        """The descriptor, if these bytes are a real dma-buf, whose caches need syncing."""
        if dma_buf is not None:
            self.bracketed = True
            self._sync = DmaBufSync(dma_buf)
        self._release = release

    def array(self, offset: int, size: int) -> NDArray[np.uint8]:
        """A range as an array of bytes, for a backend's own use. It keeps nothing alive."""
        layout = {"data": (self.address + offset, False), "shape": (size,), "typestr": "|u1"}
        return np.asarray(types.SimpleNamespace(__array_interface__=layout | {"version": 3}))

    def begin_access(self, mode: str) -> None:
        if self._sync is not None:
            self._sync.begin(mode)

    def end_access(self, mode: str) -> None:
        if self._sync is not None:
            self._sync.end(mode)

    def begin_commands(self, mode: str) -> None:
        """`begin_access` for commands that go through this mapping."""
        if self._sync is not None:
            self._sync.begin_commands(mode)

    def commands_ending(self) -> Callable[[], None] | None:
        """What to call once the commands so far are over, if anything."""
        return None if self._sync is None else self._sync.commands_ending()

    def close(self) -> None:
        if self._sync is not None:
            self._sync.end_commands()
        release, self._release = self._release, None
        if release is not None:
            release()


def export_buffer(owner: Any) -> HostMemory:
    """Hold a buffer object's memory in place. `TypeError` unless it is plain and writable."""
    view = memoryview(owner)
    try:
        if view.readonly or not view.contiguous:
            raise TypeError("it is read-only" if view.readonly else "it is not contiguous")
        array = np.asarray(view)
        if array.dtype.hasobject:
            raise TypeError("it holds Python objects")
    except BaseException:
        view.release()
        raise
    # Dropping it wouldn't do: on a free-threaded Python, it would wait for the thread that made it.
    return HostMemory(array.__array_interface__["data"][0], view.nbytes, view.release)


def map_anonymous(size: int, alignment: int = PAGE, is_sparse: bool = False) -> HostMemory:
    """Private pages, which cost nothing until they are touched. Sparse ones may exceed the RAM."""
    large = size >= HUGE_PAGE
    boundary, flags = max(alignment, HUGE_PAGE if large else PAGE), MAP_NORESERVE * is_sparse
    base, length, address = _reserve(size, boundary, _READ_WRITE, flags)
    if large:
        allow_huge_pages(address, size)
    return HostMemory(address, size, _unmapping(base, length))


def map_descriptor(
    descriptor: int, size: int, alignment: int = PAGE, margins: bool = False
) -> HostMemory:
    """Map a descriptor's first `size` bytes shared. It must stay open as long as the mapping.

    With `margins`, the memory has `alignment` private bytes before those and a private page after.
    """
    dma_buf = descriptor if is_dma_buf(descriptor) else None
    if not margins:
        return _map_file(descriptor, size, _READ_WRITE, mmap.MAP_SHARED, alignment, dma_buf)
    page = _page_size(descriptor)
    boundary = max(alignment, page)
    base, length, address = _reserve(boundary + size + -size % page + PAGE, boundary, _READ_WRITE)
    start, total = address + boundary - alignment, alignment + size + PAGE
    memory = HostMemory(start, total, _unmapping(base, length), dma_buf)
    memory.lead = alignment
    return _overlay(memory, size, _READ_WRITE, mmap.MAP_SHARED, descriptor)


def map_read_only(descriptor: int, size: int) -> HostMemory:
    """As `map_descriptor`, for one that may not be written."""
    dma_buf = descriptor if is_dma_buf(descriptor) else None
    # Before Linux 6.7 a write-sealed memfd can't be mapped shared at all. Pages of a private
    # mapping that nobody writes go on showing the file.
    flags = mmap.MAP_PRIVATE if dma_buf is None else mmap.MAP_SHARED
    return _map_file(descriptor, size, mmap.PROT_READ, flags, PAGE, dma_buf)


def map_copy_on_write(descriptor: int, size: int) -> HostMemory:
    """Shows a memfd's bytes, and takes a write without passing it on."""
    return _map_file(descriptor, size, _READ_WRITE, mmap.MAP_PRIVATE | MAP_NORESERVE)


def give_huge_pages(descriptor: int, size: int) -> None:
    """Make an empty memfd start with as many huge pages as fit in `size` and the kernel has.

    Those are several times quicker to reserve, fault in, unmap and free. Most systems give shared
    memory none unasked, and before Linux 6.1 there is no asking.
    """
    size -= size % HUGE_PAGE
    if not size:
        return
    os.ftruncate(descriptor, size)
    # The kernel collapses no range that is all hole.
    for offset in range(0, size, HUGE_PAGE):
        os.posix_fallocate(descriptor, offset, 1)
    try:
        memory = _map_file(descriptor, size, _READ_WRITE, mmap.MAP_SHARED)
    except OSError:  # Small pages need no address space.
        return
    try:
        libc.madvise(memory.address, size, _MADV_COLLAPSE)
    finally:
        memory.close()


def allow_huge_pages(address: int, size: int) -> None:
    libc.madvise(address, size, _MADV_HUGEPAGE)


def gets_huge_pages(address: int, size: int) -> bool:
    """Whether a first touch of this untouched memory brings in a huge page. It reads one byte."""
    first = address + -address % HUGE_PAGE
    if HUGE_PAGE > _LARGEST_USEFUL_HUGE_PAGE or first + HUGE_PAGE > address + size:
        return False
    was_resident = _is_resident(first + HUGE_PAGE - PAGE)
    ctypes.string_at(first, 1)
    return not was_resident and _is_resident(first + HUGE_PAGE - PAGE)


def is_mapped(address: int) -> bool:
    return not libc.mincore(address & -PAGE, PAGE, ctypes.create_string_buffer(1))


def _is_resident(page: int) -> bool:
    state = ctypes.create_string_buffer(b"\1")
    libc.mincore(page, PAGE, state)
    return bool(state.raw[0] & 1)


def drop_pages(address: int, size: int) -> bool:
    """Give private pages back to the kernel. Tell whether it took them."""
    return not libc.madvise(address, size, mmap.MADV_DONTNEED)


def locks_new_pages() -> bool:
    """Whether `mlockall(MCL_FUTURE)` is in force. Locked pages can't be dropped."""
    try:
        with contextlib.closing(map_anonymous(PAGE)) as probe:
            return not drop_pages(probe.address, PAGE)
    except OSError:
        return False


def replace_pages(address: int, size: int) -> bool:
    """Put untouched private pages in place of whatever is mapped there. Tell whether it worked."""
    flags = _ANONYMOUS | MAP_FIXED | MAP_NORESERVE
    return bool(libc.mmap(address, size, _READ_WRITE, flags, -1, 0) != -1)


def is_past_end_of_file(address: int) -> bool:
    """Whether touching the address would raise SIGBUS. Linux before 5.14 can't tell."""
    failed = libc.madvise(address & -PAGE, PAGE, _MADV_POPULATE_READ)
    return bool(failed) and ctypes.get_errno() == errno.EFAULT


def file_of(descriptor: int) -> tuple[int, int] | None:
    """The device and inode that the number stands for now, or None if it is closed."""
    try:
        status = os.fstat(descriptor)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def is_dma_buf(descriptor: int) -> bool:
    return _filesystem(descriptor) == _DMA_BUF_MAGIC


def is_shared_memory(descriptor: int) -> bool:
    return _filesystem(descriptor) == _TMPFS_MAGIC


def _filesystem(descriptor: int) -> int:
    # `os.fstatvfs` leaves the type out.
    status = _FilesystemStatus()
    return 0 if libc.fstatfs(descriptor, status) else int(status[0])


def _page_size(descriptor: int) -> int:
    """The kernel rounds a mapping of the file up to this, over whatever lies there."""
    return os.fstatvfs(descriptor).f_bsize if _filesystem(descriptor) == _HUGETLBFS_MAGIC else PAGE


def _map_file(
    descriptor: int,
    size: int,
    protection: int,
    flags: int,
    alignment: int = PAGE,
    dma_buf: int | None = None,
) -> HostMemory:
    page = _page_size(descriptor)
    # A file's huge page takes one fault only where the address is aligned to it.
    alignment = max(alignment, page, HUGE_PAGE if size >= HUGE_PAGE else PAGE)
    if alignment <= PAGE:
        address = _map(0, size, protection, flags, descriptor)
        return HostMemory(address, size, _unmapping(address, size), dma_buf)
    base, length, address = _reserve(size + -size % page, alignment, 0)
    memory = HostMemory(address, size, _unmapping(base, length), dma_buf)
    return _overlay(memory, size, protection, flags, descriptor)


def _overlay(
    memory: HostMemory, size: int, protection: int, flags: int, descriptor: int
) -> HostMemory:
    """Put a file in reserved memory, after its lead."""
    try:
        _map(memory.address + memory.lead, size, protection, flags | MAP_FIXED, descriptor)
    except BaseException:
        memory.close()
        raise
    return memory


def _reserve(size: int, alignment: int, protection: int, flags: int = 0) -> tuple[int, int, int]:
    """Map enough for `size` aligned bytes. Return the start, the length and the aligned address."""
    length = size + alignment - PAGE
    base = _map(0, length, protection, flags | _ANONYMOUS, -1)
    return base, length, base + -base % alignment


def _map(address: int, size: int, protection: int, flags: int, descriptor: int) -> int:
    """Python's own mmap duplicates the descriptor, which would halve how many can be open."""
    size = min(size, sys.maxsize)  # ctypes would silently wrap a larger one around.
    return checked(libc.mmap(address, size, protection, flags, descriptor, 0))


def checked(result: int) -> int:
    """What a call of `libc` returned. Raises its error if that is -1."""
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _unmapping(address: int, size: int) -> Callable[[], object]:
    return functools.partial(libc.munmap, address, size)
