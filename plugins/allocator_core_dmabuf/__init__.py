"""The `dmabuf` allocator: real dma-bufs, which cameras, GPUs and other devices can share.

PYTEST_DONT_REWRITE, as in `allocator_core`.
"""

import fcntl
import mmap
import os
import struct
from collections.abc import Callable
from pathlib import Path

from allocator_core import (
    BackendUnavailableError,
    ICustomAllocator,
    MemorySource,
    create_memfd,
    hookimpl,
    require_memory,
)

HEAPS = Path("/dev/dma_heap")
UDMABUF = Path("/dev/udmabuf")
UDMABUF_LIMIT = Path("/sys/module/udmabuf/parameters/size_limit_mb")

DMA_HEAP_IOCTL_ALLOC = 0xC0184800
HEAP_REQUEST = struct.Struct("=QIIQ")  # length, descriptor, its flags, heap flags
UDMABUF_CREATE = 0x40187542
UDMABUF_REQUEST = struct.Struct("=IIQQ")  # memfd, flags, offset, size
UDMABUF_FLAGS_CLOEXEC = 1
MIB = 1 << 20


class DmaBufAllocator(ICustomAllocator):
    """Descriptors from a dma-heap or from udmabuf.

    `heap` is a name in /dev/dma_heap, or "udmabuf". Left out, it is the system heap, or udmabuf
    where that can't be opened. A named heap never falls back.
    """

    def __init__(self, heap: str | None = None) -> None:
        if heap is not None and not isinstance(heap, str):
            raise TypeError(f"heap must be a name, such as 'system' or 'udmabuf', not {heap!r}")
        devices = {path.name: path for path in sorted(HEAPS.glob("*"))}
        if UDMABUF.exists():
            devices["udmabuf"] = UDMABUF
        obstacles = []
        for name in ("system", "udmabuf") if heap is None else (heap,):
            if name not in devices:
                obstacles.append(f"there is no heap {name!r}")
            elif not os.access(devices[name], os.R_OK, effective_ids=True):
                obstacles.append(f"this user may not open {devices[name]}")
            else:
                self.heap = name
                self._device = devices[name]
                return
        advice = (
            f"heap= may be one of: {', '.join(devices)}."
            if devices
            else f"This kernel offers neither {HEAPS} nor {UDMABUF}. To share memory between "
            "processes without a device, use the 'memfd' allocator."
        )
        raise BackendUnavailableError(f"cannot make dma-bufs: {' and '.join(obstacles)}. {advice}")

    def allocate(self, size: int, alignment: int) -> int:
        size += -size % mmap.PAGESIZE
        # Other heaps draw on memory set aside for them, and fail cleanly when it runs out.
        if self.heap == "udmabuf" or self.heap.startswith("system"):
            require_memory(size, pinned=True)
        device = os.open(self._device, os.O_RDONLY)
        try:
            return (_from_udmabuf if self.heap == "udmabuf" else _from_heap)(device, size)
        finally:
            os.close(device)

    def free(self, handle: int) -> None:
        os.close(handle)

    def GetMemorySourceType(self) -> MemorySource:
        return MemorySource.DmaBuf


def _from_heap(device: int, size: int) -> int:
    request = bytearray(HEAP_REQUEST.pack(size, 0, os.O_RDWR | os.O_CLOEXEC, 0))
    fcntl.ioctl(device, DMA_HEAP_IOCTL_ALLOC, request)
    return int(HEAP_REQUEST.unpack(request)[1])


def _from_udmabuf(device: int, size: int) -> int:
    # Past its limit, udmabuf answers with a bare EINVAL.
    if UDMABUF_LIMIT.exists() and size > (limit := int(UDMABUF_LIMIT.read_text())) * MIB:
        raise MemoryError(
            f"udmabuf makes buffers of at most {limit} MiB: use a dma-heap or raise {UDMABUF_LIMIT}"
        )
    pages = create_memfd(size, huge_pages=False)
    try:
        # Only with a mutable argument does `ioctl` return the result, here the descriptor.
        request = bytearray(UDMABUF_REQUEST.pack(pages, UDMABUF_FLAGS_CLOEXEC, 0, size))
        return int(fcntl.ioctl(device, UDMABUF_CREATE, request))
    finally:
        os.close(pages)


@hookimpl
def allocator_core_allocators() -> dict[str, Callable[..., ICustomAllocator]]:
    return {"dmabuf": DmaBufAllocator}
