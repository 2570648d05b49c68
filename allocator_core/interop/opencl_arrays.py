# cython: language_level=3, annotation_typing=False, infer_types=True, binding=True
# cython: freethreading_compatible=False
"""Makes `pyopencl.array` allocate from a backend."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import cython

from allocator_core.pool.size_classes import round_to_class

if not cython.compiled:  # the .pxd imports these
    import pyopencl as cl

    from allocator_core.backends.base import Backend
    from allocator_core.regions.region import MemoryRegion

_CACHE_WAY = 4096
_LEAST_STAGGERED = 16 << 10
_MOST_REMEMBERED = 4096


def pyopencl_allocator(
    backend: Backend, queue: cl.CommandQueue | None = None
) -> Callable[[int], cl.Buffer]:
    """A callable for pyopencl's `allocator=`. Its arrays are safe on every queue."""
    from pyopencl import device_type

    from allocator_core.backends.opencl.backend import OpenCLBackend

    if not isinstance(backend, OpenCLBackend):
        raise TypeError(f"pyopencl needs a backend from open_backend('opencl'), not {backend!r}")
    backend.add_queue(backend.queue)  # Which also says that the caller has buffers from now on.
    if queue is not None:
        backend.add_queue(queue)
    return ArrayAllocator(backend, bool(backend.device.type & device_type.CPU)).buffer


class ArrayAllocator:
    """Returns buffers that hold their memory until they are dropped."""

    def __init__(self, backend: Any, staggers: bool) -> None:
        from allocator_core.backends.opencl.exports import export

        self.allocate: Callable[[int], MemoryRegion] = backend._array_source()
        self.export = export
        settings = backend._pool.settings
        self.unit, self.largest = settings.unit, settings.largest
        self.staggers = staggers and settings.pooled
        self.turns: dict[int, int] = {}

    def buffer(self, size: int) -> cl.Buffer:
        fits = type(size) is int and _LEAST_STAGGERED <= size <= self.largest - _CACHE_WAY
        region = self._staggered(size) if self.staggers and fits else self.allocate(size)
        view, pin = region._expose()
        return self.export(view, pin)

    def _staggered(self, size: int) -> MemoryRegion:
        """Start each block's array at another place in a page, within the slack of its size class.

        pyopencl's kernels stride by a power of two, so on a CPU operands that start alike fight
        for one cache set, and take several times as long.
        """
        unit, capacity = self.unit, round_to_class(size + 1, self.unit)
        places = 1 + min(capacity - size, _CACHE_WAY - unit) // unit
        region = self.allocate(size + (places - 1) * unit)
        if len(self.turns) >= _MOST_REMEMBERED:
            self.turns.clear()
        # A block keeps its place, so that its sub-buffer is made only once.
        allocation = region.require_live()
        address = allocation.segment.address + allocation.offset
        turn = self.turns.setdefault(address, len(self.turns))
        region.start, region.size = (turn - address // unit) % places * unit, size
        return region
