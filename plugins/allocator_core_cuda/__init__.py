"""The `cuda` allocator: a GPU's memory, which OpenCL, OpenGL ES and CUDA's libraries can all use.

PYTEST_DONT_REWRITE, as in `allocator_core`.
"""

import errno
import os
from collections.abc import Callable
from typing import Any

from allocator_core import BackendUnavailableError, ICustomAllocator, MemorySource, hookimpl

_ERROR_NUMBERS = {
    "CUDA_ERROR_OUT_OF_MEMORY": errno.ENOMEM,
    "CUDA_ERROR_OPERATING_SYSTEM": errno.EMFILE,  # All that an export says with no descriptor left.
}


class CudaAllocator(ICustomAllocator):
    """Memory of the GPU that CUDA numbers `device`."""

    def __init__(self, device: int = 0) -> None:
        if type(device) is not int or not 0 <= device < 1 << 31:
            raise TypeError(f"device must be CUDA's number for a GPU, such as 0, not {device!r}")
        self._cuda = cuda = _started_driver()
        self._descriptor = cuda.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
        self._kind = kind = cuda.CUmemAllocationProp()
        kind.type = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        kind.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        kind.location.id, kind.requestedHandleTypes = device, self._descriptor
        least = cuda.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        try:
            gpu = _checked(*cuda.cuDeviceGet(device))
            self._granule = _checked(*cuda.cuMemGetAllocationGranularity(kind, least))
            self.capacity = _checked(*cuda.cuDeviceTotalMem(gpu))
            self.device_uuid = _checked(*cuda.cuDeviceGetUuid(gpu)).bytes
        except OSError as error:
            raise BackendUnavailableError(
                f"CUDA has no GPU {device} that exports its memory ({error.strerror})."
            ) from None

    def allocate(self, size: int, alignment: int) -> int:
        memory = _checked(*self._cuda.cuMemCreate(size + -size % self._granule, self._kind, 0))
        try:
            export = self._cuda.cuMemExportToShareableHandle(memory, self._descriptor, 0)
            descriptor = int(_checked(*export))
        finally:
            # From here on the descriptor keeps the memory.
            self._cuda.cuMemRelease(memory)
        os.set_inheritable(descriptor, False)
        return descriptor

    def free(self, handle: int) -> None:
        os.close(handle)

    def GetMemorySourceType(self) -> MemorySource:
        return MemorySource.OpaqueFd


def _started_driver() -> Any:
    try:
        # Every plugin is imported at discovery, and most programs never need this library.
        from cuda.bindings import driver
    except ImportError:
        raise BackendUnavailableError(
            "the cuda allocator needs cuda-bindings (the `cuda` extra): pip install cuda-bindings"
        ) from None
    try:
        _checked(*driver.cuInit(0))
    except (OSError, RuntimeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "NVIDIA's driver is missing"
        raise BackendUnavailableError(
            f"CUDA doesn't start ({reason}). For a device's memory without it, use the 'cl_mem' "
            "allocator."
        ) from None
    return driver


def _checked(status: Any, value: Any = None) -> Any:
    if status:
        raise OSError(_ERROR_NUMBERS.get(status.name, errno.EIO), status.name)
    return value


@hookimpl
def allocator_core_allocators() -> dict[str, Callable[..., ICustomAllocator]]:
    return {"cuda": CudaAllocator}
