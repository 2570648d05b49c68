"""Makes every memfd pass for a dma-buf, and if asked, puts a write-back cache in front of it."""

import fcntl
import mmap
import os
import weakref

import numpy as np

from allocator_core.system import dma_buf_sync, host, mapped_dma_buf
from allocator_core.system.address_space import name_at

READ, WRITE, END = 1, 2, 4
LINE = 64
_CL_MEM_READ_ONLY = 4
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE


class WriteBackCache:
    """A dma-buf on an arm64 board whose devices don't snoop, at its least forgiving.

    The memfd's pages are what the CPU sees, with every line cached. Devices see `memory`. A line
    counts as dirty if it differs from what was loaded.
    """

    def __init__(self, descriptor):
        self.cpu = pages_of(descriptor)
        self.memory = np.frombuffer(mmap.mmap(-1, self.cpu.size), np.uint8)
        self.memory[:] = self._loaded = self.cpu.copy()

    def sync(self, flags):
        """As `arch_sync_dma_for_cpu`, and `arch_sync_dma_for_device` before Linux 5.19."""
        if flags & END and flags & WRITE:
            cpu, loaded, memory = (
                a.reshape(-1, LINE) for a in (self.cpu, self._loaded, self.memory)
            )
            dirty = (cpu != loaded).any(axis=1)
            memory[dirty] = loaded[dirty] = cpu[dirty]
        elif flags & READ:
            self.cpu[:] = self._loaded[:] = self.memory


class DmaBufs:
    """`syncs` lists the flags of each sync ioctl. A `driver` imports these from now on."""

    def __init__(self, monkeypatch, driver=None, cached=False):
        self.syncs, self._is_cached, self._caches = [], cached, {}
        monkeypatch.setattr(host, "is_dma_buf", host.is_shared_memory)
        monkeypatch.setattr(mapped_dma_buf, "name_at", _name_as_dma_buf)
        monkeypatch.setattr(dma_buf_sync, "_sync", self.sync)
        if driver is not None:
            driver.dma_bufs = self

    def sync(self, descriptor, flags):
        self.syncs.append(flags)
        if self._is_cached:
            self._cache(descriptor).sync(flags)

    def device_view(self, descriptor):
        """The bytes as a camera, a display or the GPU sees them."""
        return self._cache(descriptor).memory if self._is_cached else pages_of(descriptor)

    def _cache(self, descriptor):
        inode = os.fstat(descriptor).st_ino
        if inode not in self._caches:
            self._caches[inode] = WriteBackCache(descriptor)
        return self._caches[inode]

    def attach(self, driver, descriptor, flags, size):
        """The pages for a driver's import."""
        writable = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDWR
        driver.require(writable or flags & _CL_MEM_READ_ONLY, "the descriptor's access prevails")
        allocation = os.fstat(descriptor).st_size
        driver.require(size <= allocation + -allocation % mmap.PAGESIZE, "within the allocation")
        return self.device_view(descriptor)[:size]


def _name_as_dma_buf(address):
    return name_at(address).replace("/memfd:", "/dmabuf:")


def pages_of(descriptor):
    """A mapping that lasts as long as the array, and holds no descriptor."""
    size = os.fstat(descriptor).st_size
    size += -size % mmap.PAGESIZE
    try:
        with open(f"/proc/self/fd/{descriptor}", "r+b") as writable:
            mapping = host._map_file(writable.fileno(), size, _READ_WRITE, mmap.MAP_SHARED)
    except PermissionError:  # It is sealed against writing.
        mapping = host.map_copy_on_write(descriptor, size)
    pages = mapping.array(0, size)
    weakref.finalize(pages, mapping.close)
    return pages
