"""Recycled host arrays that a GPU reads and writes at the bus's full speed."""

import math
from typing import Any

import pyopencl as cl
from numpy.typing import NDArray

from allocator_core.backends.host import HostBackend
from allocator_core.backends.opencl.mirror import try_to_pin
from allocator_core.contract import ICustomAllocator, MemorySource
from allocator_core.ordering.timeline import Timeline
from allocator_core.system import host, machine
from allocator_core.tensors.info import TensorInfo

_MOST_LIVE_BYTES = 1 << 30


class _PinnedPages(ICustomAllocator):
    def __init__(self, context: cl.Context) -> None:
        self._context = context
        self._held: dict[int, tuple[cl.Buffer | None, host.HostMemory]] = {}

    def allocate(self, size: int, alignment: int) -> int:
        pages = host.map_anonymous(size)
        self._held[pages.address] = try_to_pin(self._context, pages.array(0, size).data), pages
        return pages.address

    def free(self, handle: int) -> None:
        pages = self._held.pop(handle)[1]  # The pin goes first.
        pages.close()

    def GetMemorySourceType(self) -> MemorySource:
        return MemorySource.Malloc


class _DriverBound(Timeline):
    survives_fork = False


class PinnedArrays:
    """A pool of their own. Like any ordinary array, they count against no backend's `limit`."""

    def __init__(self, context: cl.Context, cache_seconds: float) -> None:
        seconds = None if math.isinf(cache_seconds) else cache_seconds
        self._pool = HostBackend(
            _PinnedPages(context), cache_seconds=seconds, timeline=_DriverBound()
        )
        self._most_bytes = min(_MOST_LIVE_BYTES, machine.total_memory() // 16)

    def empty(self, size: int, info: TensorInfo | None = None) -> NDArray[Any] | None:
        """None once the program holds many: pinned memory can't be swapped out."""
        pool, room = self._pool, self._most_bytes - size
        if pool._pool.reserved_bytes > room and pool.stats().live_bytes > room:
            return None
        try:
            return pool.allocate(size)._array(info)
        except MemoryError:
            return None

    def trim(self) -> None:
        if not self._pool._pool.closed:  # as it is at exit
            self._pool.trim()
