"""Allocators that each break one rule of the conformance suite."""

import ctypes
import mmap
import os
import threading
import time

import allocator_core as ac
from allocator_core.system import memfd
from realistic import CarveOut, PosixShm, address_of


class Sound(ac.ICustomAllocator):
    def allocate(self, size, alignment):
        return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)

    def free(self, handle):
        pass

    def GetMemorySourceType(self):
        return ac.MemorySource.Malloc


class AlignsTo64(Sound):
    def allocate(self, size, alignment):
        return memoryview(super().allocate(size + 64, alignment))[64:]


class CapsItsSize(Sound):
    def allocate(self, size, alignment):
        return super().allocate(min(size, 2 << 20) if size % 2 else size, alignment)


class ReusesLiveBlocks(Sound):
    def __init__(self):
        self.favourite = super().allocate(1000, 0)

    def allocate(self, size, alignment):
        return self.favourite if size == 1000 else super().allocate(size, alignment)


class ReturnsNull(Sound):
    def allocate(self, size, alignment):
        try:
            return super().allocate(size, alignment)
        except OSError:
            return 0


class KeepsMemory(Sound):
    def __init__(self):
        self.kept = []

    def free(self, handle):
        self.kept.append(handle)


class KeepsDescriptors(Sound):
    def allocate(self, size, alignment):
        if size == 100:
            memfd.empty_memfd()
        return super().allocate(size, alignment)


class KnowsOneThread(Sound):
    def __init__(self):
        self.mine = threading.local()
        self.mine.frees = 0

    def free(self, handle):
        self.mine.frees += 1


class AliasesItsPages(Sound):
    """At the kernel rule's size, two pages are one. A kernel's writes then undo each other."""

    def allocate(self, size, alignment):
        memory = super().allocate(size, alignment)
        if size == 40_004:
            page = memfd.empty_memfd()
            os.ftruncate(page, mmap.PAGESIZE)
            start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
            for offset in (0, mmap.PAGESIZE):
                shared_and_fixed = mmap.MAP_SHARED | 0x10
                place = ctypes.c_void_p(start + offset), ctypes.c_size_t(mmap.PAGESIZE)
                ctypes.CDLL(None).mmap(*place, 3, shared_and_fixed, page, ctypes.c_long(0))
            os.close(page)
        return memory


class Crashes(Sound):
    def allocate(self, size, alignment):
        # Nothing is mapped between the program and its libraries.
        return 1 << 40 if size > 40 << 20 and size % 2 else super().allocate(size, alignment)


class Hangs(Sound):
    def allocate(self, size, alignment):
        time.sleep(60)


class Descriptors(Sound):
    def allocate(self, size, alignment):
        descriptor = memfd.empty_memfd()
        os.ftruncate(descriptor, size)
        return descriptor

    def free(self, handle):
        os.close(handle)

    def GetMemorySourceType(self):
        return ac.MemorySource.DmaBuf


class HidesEmfile(Descriptors):
    def allocate(self, size, alignment):
        try:
            return super().allocate(size, alignment)
        except OSError as error:
            raise RuntimeError("no descriptor") from error


class OneBufferForAll(Sound):
    def __init__(self, context):
        import pyopencl as cl

        self.buffer = cl.Buffer(context, cl.mem_flags.READ_WRITE, 1 << 20)

    def allocate(self, size, alignment):
        return self.buffer

    def GetMemorySourceType(self):
        return ac.MemorySource.Gralloc


class NeverTakesBack(CarveOut):
    def __init__(self):
        super().__init__(4 << 30)
        self.at = 0

    def allocate(self, size, alignment):
        start = self.at + -self.at % (alignment or 64)
        if start + size > self.size:
            raise MemoryError
        self.at = start + size
        return self.base + start

    def free(self, handle):
        pass


class KeepsLargeSpans(CarveOut):
    def __init__(self):
        super().__init__(1 << 30)

    def free(self, handle):
        self.used = [(a, b) for a, b in self.used if a != handle - self.base or b - a > 8 << 20]


class OverrunsItsArena(CarveOut):
    def __init__(self, size=64 << 20):
        super().__init__(size)
        self.size = 1 << 50


class OverrunsALargeArena(OverrunsItsArena):
    def __init__(self):
        super().__init__(512 << 20)


class WrapsAround(OverrunsItsArena):
    def allocate(self, size, alignment):
        offset = super().allocate(size, alignment) - self.base
        return self.base + (offset if offset + size <= len(self.pages) else 0)


class CutsItsSize(Sound):
    """With no `argtypes`, ctypes passes an int."""

    def __init__(self):
        self.libc = ctypes.CDLL(None)
        self.libc.memalign.restype = ctypes.c_void_p

    def allocate(self, size, alignment):
        address = self.libc.memalign(alignment or 16, size)
        if not address:
            raise MemoryError
        return address

    def free(self, handle):
        self.libc.free(ctypes.c_void_p(handle))


class CutsItsFile(Descriptors):
    def allocate(self, size, alignment):
        return super().allocate(size & 0xFFFFFFFF, alignment)


class LeaksIfItCannotMap(Sound):
    def allocate(self, size, alignment):
        descriptor = memfd.empty_memfd()
        try:
            os.ftruncate(descriptor, size)
        except OSError:
            os.close(descriptor)
            raise
        pages = mmap.mmap(descriptor, size)
        os.close(descriptor)
        return pages


class LeaksOverItsQuota(PosixShm):
    def allocate(self, size, alignment):
        descriptor = super().allocate(min(size, 1 << 30), alignment)
        if size > 1 << 30:
            raise MemoryError
        return descriptor


class KeepsLargeBlocks(KeepsMemory):
    threshold = 8 << 20

    def free(self, handle):
        if len(handle) > self.threshold:
            self.kept.append(handle)


class KeepsHugeBlocks(KeepsLargeBlocks):
    threshold = 128 << 20


class SharesItsArena(CarveOut):
    arena = mmap.mmap(-1, 16 << 20, flags=mmap.MAP_PRIVATE)

    def __init__(self):
        super().__init__()
        self.base = address_of(self.arena)


class SharesItsFile(CarveOut):
    """Each instance has addresses of its own, on the same pages."""

    file = None

    def __init__(self):
        super().__init__()
        SharesItsFile.file = self.file or Descriptors().allocate(self.size, 0)
        self.pages = mmap.mmap(self.file, self.size)
        self.base = address_of(self.pages)


class OverstatesItsCapacity(CarveOut):
    def __init__(self):
        super().__init__()
        self.capacity *= 2


class CapacityInWords(Sound):
    capacity = "64 MiB"


class ReusableAsAMethod(Sound):
    def reusable(self):
        return False


class PurgesFromTheStart(Sound):
    def purge(self, handle, offset, size):
        handle.madvise(mmap.MADV_DONTNEED, 0, size)


class PurgesToTheEnd(Sound):
    def purge(self, handle, offset, size):
        handle.madvise(mmap.MADV_DONTNEED, offset)


class PurgesAnotherHandle(CarveOut):
    def purge(self, handle, offset, size):
        self.pages.madvise(mmap.MADV_DONTNEED, offset, size)


class PurgesNothing(Sound):
    def purge(self, handle, offset, size):
        pass


class PurgesByProtecting(Sound):
    def purge(self, handle, offset, size):
        ctypes.CDLL(None).mprotect(ctypes.c_void_p(address_of(handle) + offset), size, 0)


class PurgesSharedPages(Sound):
    def allocate(self, size, alignment):
        return mmap.mmap(-1, size)

    def purge(self, handle, offset, size):
        handle.madvise(mmap.MADV_DONTNEED, offset, size)


class PopulatesWhatItPurges(Sound):
    def allocate(self, size, alignment):
        return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE)

    purge = PurgesSharedPages.purge


class DescriptorAsAddress(Descriptors):
    GetMemorySourceType = Sound.GetMemorySourceType


class PointerObject(Sound):
    def allocate(self, size, alignment):
        self.pages = super().allocate(size, alignment)
        return ctypes.c_void_p(address_of(self.pages))
