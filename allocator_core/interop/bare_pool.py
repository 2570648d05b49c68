"""A pool of host memory with no backend around it.

`allocator-core run` needs no region or tensor, and each process would pay to import them.
"""

from typing import Any

from allocator_core.contract import ICustomAllocator
from allocator_core.pool import upstream
from allocator_core.pool.attachment import Progress
from allocator_core.pool.memory import Memory
from allocator_core.pool.pool import Pool
from allocator_core.pool.settings import HOST_ALIGNMENT, Settings


class _Unwrapped:
    """No device has a hold on the memory."""

    purgeable = True

    def release(self) -> None:
        pass

    def abandon(self) -> None:
        pass

    def is_released(self) -> bool:
        return True


class BarePool:
    """What `Malloc` and the pool need of a host backend. It lasts until the process ends."""

    name = "host"

    def __init__(self, allocator: ICustomAllocator, allocator_name: str, **options: Any) -> None:
        self.allocator_name = allocator_name
        plugin = upstream.Upstream(allocator, allocator_name)
        self._pool = Pool(plugin, Progress(), Settings(plugin, HOST_ALIGNMENT, **options))

    def _wrap_slab(self, memory: Memory) -> _Unwrapped:
        return _Unwrapped()

    def pins_memory(self) -> bool:
        return False

    def is_exhaustion(self, error: BaseException) -> bool:
        return upstream.is_exhaustion(error)
