"""Correct allocators of the kinds that third parties write. They use public names only."""

import bisect
import collections
import ctypes
import fcntl
import mmap
import os
import secrets
import tempfile

import numpy as np

import allocator_core as ac

MIB = 1 << 20
libc = ctypes.CDLL(None, use_errno=True)


def address_of(buffer):
    return np.frombuffer(buffer, np.uint8).ctypes.data


class Pages(ac.ICustomAllocator):
    def allocate(self, size, alignment):
        return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)

    def free(self, handle):
        handle.close()

    def GetMemorySourceType(self):
        return ac.MemorySource.Malloc


class Purging(Pages):
    def purge(self, handle, offset, size):
        handle.madvise(mmap.MADV_DONTNEED, offset, size)


class PurgingLazily(Pages):
    def purge(self, handle, offset, size):
        handle.madvise(8, offset, size)  # MADV_FREE, which a conda build of `mmap` lacks


class Mimalloc(Pages):
    def __init__(self):
        try:
            self.library = ctypes.CDLL("libmimalloc.so.2")
        except OSError as error:
            raise ac.BackendUnavailableError(str(error)) from None
        self.library.mi_malloc_aligned.argtypes = ctypes.c_size_t, ctypes.c_size_t
        self.library.mi_malloc_aligned.restype = ctypes.c_void_p
        self.library.mi_free.argtypes = (ctypes.c_void_p,)

    def allocate(self, size, alignment):
        address = self.library.mi_malloc_aligned(size, alignment or 16)
        if not address:
            raise MemoryError
        return address

    def free(self, handle):
        self.library.mi_free(handle)


class Locked(Pages):
    """Keeps secrets out of swap, and wipes them."""

    reusable = False

    def allocate(self, size, alignment):
        pages = super().allocate(size, alignment)
        if libc.mlock(ctypes.c_void_p(address_of(pages)), ctypes.c_size_t(size)):
            pages.close()
            raise MemoryError("RLIMIT_MEMLOCK")
        return pages

    def free(self, handle):
        ctypes.memset(address_of(handle), 0, len(handle))
        handle.close()


class DiskSpill(Pages):
    """Sparse files that have no name."""

    def __init__(self, folder="/var/tmp", capacity=64 << 30):
        self.folder, self.capacity = folder, capacity

    def allocate(self, size, alignment):
        with tempfile.TemporaryFile(dir=self.folder) as file:
            file.truncate(size)
            return mmap.mmap(file.fileno(), size)


class PurgingDiskSpill(DiskSpill):
    def purge(self, handle, offset, size):
        handle.madvise(mmap.MADV_REMOVE, offset, size)


class PosixShm(Pages):
    def allocate(self, size, alignment):
        path = f"/dev/shm/{secrets.token_hex(8)}"
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            os.unlink(path)
            os.ftruncate(descriptor, size)
        except BaseException:
            os.close(descriptor)
            raise
        return descriptor

    def free(self, handle):
        os.close(handle)

    def GetMemorySourceType(self):
        return ac.MemorySource.DmaBuf


class CarveOut(Pages):
    """First fit over a fixed range, as on a board."""

    def __init__(self, size=16 * MIB, flags=mmap.MAP_PRIVATE):
        self.pages = mmap.mmap(-1, size, flags=flags)
        self.base, self.size, self.used = address_of(self.pages), size, []
        self.capacity = size

    def allocate(self, size, alignment):
        at = 0
        for start, end in [*self.used, (self.size, self.size)]:
            at += -at % (alignment or 64)
            if at + size <= start:
                bisect.insort(self.used, (at, at + size))
                return self.base + at
            at = end
        raise MemoryError("the carve-out is full")

    def free(self, handle):
        self.used = [span for span in self.used if span[0] != handle - self.base]


class Exclusive(CarveOut):
    """A device that only one may hold."""

    def __init__(self):
        self.device = open(__file__)  # noqa: SIM115
        try:
            fcntl.flock(self.device, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            raise ac.BackendUnavailableError("the device is in use") from None
        super().__init__()


class Counting(ac.ICustomAllocator):
    reusable = False

    def __init__(self, inner="aligned_malloc"):
        self.inner, self.calls = ac.load_allocator(inner), 0

    def allocate(self, size, alignment):
        self.calls += 1
        return self.inner.allocate(size, alignment)

    def free(self, handle):
        self.inner.free(handle)

    def GetMemorySourceType(self):
        return self.inner.GetMemorySourceType()


class Quarantining(Counting):
    """Holds on to the last few blocks, which looks like a leak for a while."""

    def __init__(self, inner="aligned_malloc"):
        super().__init__(inner)
        self.waiting = collections.deque()

    def allocate(self, size, alignment):
        if size > 16 << 20:  # Nine of the rules' largest blocks would take seconds to fill.
            raise MemoryError
        return super().allocate(size, alignment)

    def free(self, handle):
        self.waiting.append(handle)
        if len(self.waiting) > 8:
            self.inner.free(self.waiting.popleft())
