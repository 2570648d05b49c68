"""The backend that needs only CUDA's driver."""

import functools
from typing import Any

from allocator_core.access.storage import Memory, Storage
from allocator_core.backends.base import Backend
from allocator_core.backends.cuda.gpu import Gpu, find_gpu
from allocator_core.contract import ICustomAllocator, MemorySource
from allocator_core.errors import KernelError
from allocator_core.ordering.timeline import Event, Timeline
from allocator_core.pool.lanes import UNIT


class CudaBackend(Backend):
    """A GPU's memory for PyTorch and CuPy. It runs no kernels, and the host gets copies."""

    name = "cuda"
    sources = MemorySource.OpaqueFd
    default_allocator = "cuda"
    alignment = UNIT

    def __init__(self, allocator: str | ICustomAllocator | None = None, **options: Any) -> None:
        super().__init__(allocator, timeline=_Transfers(), **options)

    def opaque_fd_uuid(self) -> bytes:
        return self._gpu.uuid

    @functools.cached_property
    def _gpu(self) -> Gpu:
        uuid = self.allocator.device_uuid  # The base class refuses one of the wrong kind.
        return find_gpu(uuid if isinstance(uuid, bytes) and len(uuid) == 16 else None)

    def wrap(self, memory: Memory) -> Storage:
        return _DeviceStorage(memory, self._gpu)

    def kernel(self, source: Any, name: str) -> Any:
        raise KernelError("the cuda backend runs no kernels. Use open_backend('opencl', 'cuda').")


class _Transfers(Timeline):
    """Each is over when its call returns."""

    survives_fork = False


class _DeviceStorage(Storage):
    """It is mapped at its first transfer, which most slabs never see."""

    zero_copy = False

    def __init__(self, memory: Memory, gpu: Gpu) -> None:
        super().__init__(memory)
        self._gpu, self._address = gpu, 0

    def make_view(self, offset: int, size: int) -> int:
        self._address = self._address or self._gpu.map(self.memory)
        return self._address + offset

    def download(self, offset: int, size: int, after: Event | None) -> None:
        self._gpu.transfer(self.memory.host.address + offset, self.make_view(offset, size), size)

    def upload(self, offset: int, size: int, after: Event | None) -> None:
        self._gpu.transfer(self.make_view(offset, size), self.memory.host.address + offset, size)

    def release(self) -> None:
        if self._address:
            self._gpu.unmap(self._address, self.memory.exported_size)
        super().release()
