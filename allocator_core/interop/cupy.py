"""CuPy on a backend's device memory."""

from typing import Any

import cupy

from allocator_core.backends.base import Backend
from allocator_core.errors import OutOfMemoryError

__all__ = ["memory_pool"]

_CUDA_ERROR_MEMORY_ALLOCATION = 2


def memory_pool(backend: Backend) -> Any:
    """A `cupy.cuda.MemoryPool` that draws on `backend`, whose allocator is `cuda`.

    Use it through `cupy.cuda.set_allocator(pool.malloc)` or `cupy.cuda.using_allocator`.
    """
    cuda = backend._require_cuda("CuPy's pool")

    def allocate(size: int) -> Any:
        if (current := cupy.cuda.runtime.getDevice()) != cuda.gpu.index:
            raise ValueError(f"this pool is for GPU {cuda.gpu.index}, and {current} is current")
        try:
            loan = cuda.loans.lend(backend.allocate(size), size)
        except OutOfMemoryError as error:
            # Only on this error does CuPy give back its cache and try again.
            raise cupy.cuda.runtime.CUDARuntimeError(_CUDA_ERROR_MEMORY_ALLOCATION) from error
        memory = cupy.cuda.UnownedMemory(loan.address, size, loan, cuda.gpu.index)
        return cupy.cuda.MemoryPointer(memory, 0)

    return cupy.cuda.MemoryPool(allocate)
