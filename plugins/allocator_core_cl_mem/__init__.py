"""The `cl_mem` allocator: buffers that the OpenCL driver owns.

PYTEST_DONT_REWRITE, as in `allocator_core`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from allocator_core import ICustomAllocator, MemorySource, hookimpl

if TYPE_CHECKING:
    import pyopencl as cl


class ClMemAllocator(ICustomAllocator):
    """Hands out `pyopencl.Buffer` objects of the backend's context."""

    def __init__(self, context: cl.Context) -> None:
        # Every plugin is imported at discovery, and most programs never need this library.
        import pyopencl as cl

        self._context = context
        self._on_cpu = all(device.type & cl.device_type.CPU for device in context.devices)
        self._largest = min(device.max_mem_alloc_size for device in context.devices)

    def allocate(self, size: int, alignment: int) -> cl.Buffer:
        import pyopencl as cl

        if size > self._largest:
            raise MemoryError(f"the device's largest buffer is {self._largest} bytes")
        if self._on_cpu:
            # Host memory is taken as the buffer is made. The backend reserves a GPU's itself.
            flags = cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR
            return cl.Buffer(self._context, flags, size)
        return cl.Buffer(self._context, cl.mem_flags.READ_WRITE, size)

    def free(self, handle: cl.Buffer) -> None:
        handle.release()

    def GetMemorySourceType(self) -> MemorySource:
        return MemorySource.Gralloc


@hookimpl
def allocator_core_allocators() -> dict[str, Callable[..., ICustomAllocator]]:
    return {"cl_mem": ClMemAllocator}
