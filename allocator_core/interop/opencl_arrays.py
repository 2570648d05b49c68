# cython: language_level=3, annotation_typing=False, infer_types=True, binding=True
"""Makes `pyopencl.array` allocate from a backend."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import cython

if not cython.compiled:  # the .pxd imports these
    import pyopencl as cl

    from allocator_core.backends.base import Backend
    from allocator_core.interop.loans import Lender
    from allocator_core.regions.region import MemoryRegion

    PyEval_GetFrame: Any = None

_CACHE_WAY = 4096
_LEAST_STAGGERED = 16 << 10
_MOST_REMEMBERED = 4096


def pyopencl_allocator(
    backend: Backend, queue: cl.CommandQueue | None = None
) -> Callable[[int], cl.Buffer]:
    """A callable for pyopencl's `allocator=`. The backend learns the queue of each new array.

    Name any other queue that uses the arrays, as `queue` or with `backend.add_queue`.
    """
    from pyopencl import device_type

    from allocator_core.backends.opencl.backend import OpenCLBackend

    if not isinstance(backend, OpenCLBackend):
        raise TypeError(f"pyopencl needs a backend from open_backend('opencl'), not {backend!r}")
    backend.add_queue(backend.queue if queue is None else queue)
    return ArrayAllocator(backend, bool(backend.device.type & device_type.CPU))


class ArrayAllocator:
    """Returns buffers that hold their memory until they are dropped."""

    def __init__(self, backend: Any, staggers: bool) -> None:
        from pyopencl.array import Array

        self.allocate: Callable[[int], MemoryRegion] = backend.allocate
        self.add_queue = backend.add_queue
        self.known_queue = backend.queue
        self.array_constructor = Array.__init__.__code__
        self.pool = backend._pool
        self.lender: Lender = self.pool.front.setdefault(Lender, Lender(self.pool))
        self.staggers = staggers and self.pool.pooled
        self.turns: dict[int, int] = {}

    def __call__(self, size: int) -> cl.Buffer:
        self._learn_queue()
        fits = type(size) is int and 0 < size <= self.pool.largest - _CACHE_WAY
        buffer: cl.Buffer | None = self.lender.lend_again(size) if fits else None
        if buffer is None:
            self.pool.prepare()
            self.lender.take_back()
            staggered = self.staggers and fits and size >= _LEAST_STAGGERED
            buffer = self.lender.lend(self._staggered(size) if staggered else self.allocate(size))
        return buffer

    def _learn_queue(self) -> int:
        """pyopencl passes only a size, and memory is reused in the order of the known queues."""
        caller = PyEval_GetFrame()
        if caller and cython.cast(object, caller).f_code is self.array_constructor:
            queue = cython.cast(object, caller).f_locals.get("queue")
            if queue is not self.known_queue and queue is not None:
                self.add_queue(queue)
                self.known_queue = queue
        return 0

    def _staggered(self, size: int) -> MemoryRegion:
        """Start each block's array at another place in the slack of its size class.

        pyopencl's kernels stride by a power of two, so on a CPU operands that start alike fight
        for one cache set, and take several times as long.
        """
        unit, capacity = self.pool.unit, self.pool.capacity_for(size + 1)
        places = 1 + min(capacity - size, _CACHE_WAY - unit) // unit
        region = self.allocate(size + (places - 1) * unit)
        if len(self.turns) >= _MOST_REMEMBERED:
            self.turns.clear()
        # A block keeps its place, so that its sub-buffer is made only once.
        address = region.block.slab.address + region.block.offset
        turn = self.turns.setdefault(address, len(self.turns))
        region.start, region.size = turn % places * unit, size
        return region
