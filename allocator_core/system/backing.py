"""What kind of pages lie under a mapping. A driver may share one kind and copy another."""

import enum
import functools
import os

from allocator_core.errors import MemoryImportError
from allocator_core.system import host, memfd
from allocator_core.system.address_space import survey


class Backing(enum.Enum):
    ANONYMOUS = enum.auto()
    """Private pages of no file, as on the heap."""
    SHARED_MEMORY = enum.auto()
    """A shared mapping of a memfd, or of no file."""
    DMA_BUF = enum.auto()
    FILE = enum.auto()
    """Anything else: a file, a device, a mixture, or what can't be told."""


def backing_of(descriptor: int) -> Backing:
    if host.is_dma_buf(descriptor):
        return Backing.DMA_BUF
    return Backing.SHARED_MEMORY if host.is_shared_memory(descriptor) else Backing.FILE


def backing_at(address: int, size: int) -> Backing:
    """With no descriptor to ask, a dma-buf is taken for a `FILE`."""
    try:
        place, _ = survey(address, size)
        if place is None:
            return Backing.ANONYMOUS
        if place[0] is not None and place[0][0] == _memfd_device():
            return Backing.SHARED_MEMORY
    except (OSError, MemoryImportError):
        pass
    return Backing.FILE


@functools.cache
def _memfd_device() -> int:
    descriptor = memfd.empty_memfd()
    try:
        return os.fstat(descriptor).st_dev
    finally:
        os.close(descriptor)
