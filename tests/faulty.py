"""Allocators that each break one rule of the conformance suite."""

import ctypes
import mmap
import os
import threading
import time

import allocator_core as ac
from allocator_core.system import memfd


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
        # The second page of the address space is never mapped.
        return mmap.PAGESIZE if size > 40 << 20 and size % 2 else super().allocate(size, alignment)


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
