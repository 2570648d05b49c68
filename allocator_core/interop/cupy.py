"""CuPy on a backend's device memory."""

from typing import Any

import cupy

from allocator_core.backends.base import Backend
from allocator_core.backends.cuda.c_calls import CupyBlock
from allocator_core.backends.cuda.streams import FOREIGN
from allocator_core.errors import OutOfMemoryError
from allocator_core.pool.lanes import UNIT

__all__ = ["memory_pool"]


def memory_pool(backend: Backend) -> Any:
    """A `cupy.cuda.MemoryPool` that takes each array straight from `backend`, and caches nothing.

    Use it through `cupy.cuda.set_allocator(pool.malloc)` or `cupy.cuda.using_allocator`.
    """
    return _MemoryPool(backend)


class _MemoryPool(cupy.cuda.MemoryPool):  # type: ignore[misc]
    """The base class only keeps the limit. The free blocks are those that PyTorch shares too."""

    def __init__(self, backend: Backend) -> None:
        super().__init__()
        self.streams = backend._require_cuda("CuPy's pool").stream_pool(backend)
        self.backend, self.used = backend, 0

    def malloc(self, size: int) -> Any:
        index = self.streams.gpu.index
        if (current := cupy.cuda.runtime.getDevice()) != index:
            raise ValueError(f"this pool is for GPU {index}, and {current} is current")
        if size <= 0:
            return super().malloc(size)
        size += -size % UNIT
        if 0 < (limit := self.get_limit()) < self.used + size:
            raise cupy.cuda.memory.OutOfMemoryError(size, self.used, limit)
        try:
            block = CupyBlock(self, size, cupy.cuda.get_current_stream)
        except OutOfMemoryError as error:
            reserved, limit = self.backend.stats().reserved_bytes, self.backend._pool.settings.limit
            raise cupy.cuda.memory.OutOfMemoryError(size, reserved, limit or 0) from error
        memory = cupy.cuda.UnownedMemory(block.address, size, block, index)
        return cupy.cuda.MemoryPointer(memory, 0)

    def holder_of(self, stream: Any) -> object:
        return FOREIGN if isinstance(stream, getattr(cupy.cuda, "ExternalStream", ())) else stream

    def drop_on(self, address: int, stream: Any) -> bool:
        """An array that is dropped under another stream has probably been used there."""
        return self.streams.drop_on(address, stream.ptr, self.holder_of(stream))

    def free_all_blocks(self, stream: Any = None) -> None:
        if not self.backend._pool.closed:
            self.backend.trim()

    def n_free_blocks(self) -> int:
        return self.streams.count_free_blocks()

    def used_bytes(self) -> int:
        return self.used

    def free_bytes(self) -> int:
        return self.streams.mapped_bytes - self.streams.lanes.used_bytes

    def total_bytes(self) -> int:
        return self.used + self.free_bytes()
