# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""Asks the kernel what lies at an address of this process."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

import cython
from cython.cimports.libc.errno import EFAULT, errno
from cython.cimports.libc.string import memset
from cython.cimports.posix.mman import madvise
from cython.cimports.posix.unistd import close

from allocator_core.errors import MemoryImportError, format_bytes
from allocator_core.system.host import PAGE, HostMemory

if not cython.compiled:  # the .pxd declares these
    ioctl = makedev = Query = cython.NULL

MAPS = "/proc/self/maps"
_PROCMAP_QUERY = cython.declare(cython.ulong, 0xC0686611)
_READABLE = cython.declare(cython.int, 1)
_WRITABLE = cython.declare(cython.int, 2)
_SHARED = cython.declare(cython.int, 8)
_MADV_POPULATE_READ = cython.declare(cython.int, 22)
_PAGE = cython.declare(cython.size_t, PAGE)


class AddressSpace:
    """Linux 6.11 answers for one address. Before that, the whole list has to be read."""

    if TYPE_CHECKING:
        descriptor: int
        is_open: bool
        found_read_only: bool  # some of the last range can't be written
        area: Any  # the last answer

    def __dealloc__(self) -> None:
        self.close()

    def close(self) -> None:
        if self.is_open:
            close(self.descriptor)
            self.is_open = False

    def survey(self, start: int, size: int) -> Any:
        """A range's place. Sets `found_read_only`, and raises unless all is readable.

        The place is None unless a file lies under the range. Then it is the file and the offset in
        it, the file being None unless the range shares one run of its pages.
        """
        reached, read_only, place = start, False, None
        while reached < start + size:
            if not self._look_up(reached) or not self.area.flags & _READABLE:
                raise unreadable(start, size, reached)
            read_only = read_only or not self.area.flags & _WRITABLE
            here = None
            if self.area.inode:
                here = None, 0
                if self.area.flags & _SHARED:
                    file = makedev(self.area.major, self.area.minor), self.area.inode
                    here = file, self.area.offset + start - self.area.start  # type: ignore
            place = here if reached == start or here == place else (None, 0)
            reached = self.area.stop
        if place is not None and is_past_end_of_file(start + size - 1):
            raise cut_short(start, size)
        self.found_read_only = read_only
        return place

    def _look_up(self, address: int) -> bool:
        if not self.is_open:
            self.descriptor = os.open(MAPS, os.O_RDONLY)
            self.is_open = True
        memset(cython.address(self.area), 0, cython.sizeof(Query))
        self.area.size = cython.sizeof(Query)
        self.area.address = address
        if ioctl(self.descriptor, _PROCMAP_QUERY, cython.address(self.area)) == 0:
            return True
        return self._read_up_to(address)

    def _read_up_to(self, address: int) -> bool:
        os.lseek(self.descriptor, 0, os.SEEK_SET)
        with open(self.descriptor, "rb", closefd=False) as lines:
            for line in lines:
                first, _, rest = line.partition(b"-")
                last, _, rest = rest.partition(b" ")
                if int(last, 16) > address:
                    access, offset, device, inode = rest.split()[:4]
                    self.area.start, self.area.stop = int(first, 16), int(last, 16)
                    self.area.flags = (
                        _READABLE * (b"r" in access)
                        | _WRITABLE * (b"w" in access)
                        | _SHARED * (b"s" in access)
                    )
                    major, minor = device.split(b":")
                    self.area.major, self.area.minor = int(major, 16), int(minor, 16)
                    self.area.offset, self.area.inode = int(offset, 16), int(inode)
                    return bool(self.area.start <= address)
        return False


class MappedFile(HostMemory):
    """A caller's mapping of a file, which anyone may have truncated since its last use."""

    bracketed = True

    def begin_access(self, mode: str) -> None:
        if is_past_end_of_file(self.address + self.size - 1):
            raise cut_short(self.address, self.size)

    begin_commands = begin_access


def place_of(start: int, size: int) -> Any:
    """`AddressSpace.survey`, for a caller that keeps no descriptor open."""
    return AddressSpace().survey(start, size)


def is_past_end_of_file(address: int) -> bool:
    """Whether touching it would raise SIGBUS. Linux before 5.14 can't tell."""
    page = cython.cast(cython.p_void, address - address % _PAGE)
    return bool(madvise(page, _PAGE, _MADV_POPULATE_READ) != 0 and errno == EFAULT)


def cut_short(start: int, size: int) -> MemoryImportError:
    return MemoryImportError(
        f"cannot use {format_bytes(size)} at {start:#x}: the file that is mapped there is too "
        "short, as when it has been truncated or saved anew. Map it again."
    )


def unreadable(start: int, size: int, reached: int) -> MemoryImportError:
    return MemoryImportError(
        f"cannot import {format_bytes(size)} at {start:#x}: "
        f"this process has no readable memory at {reached:#x}."
    )
