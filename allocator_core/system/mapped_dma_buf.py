"""A caller's own mapping of a dma-buf, which needs the sync ioctl like one of ours."""

import functools
import os

from allocator_core.errors import MemoryImportError, format_bytes
from allocator_core.system.address_space import name_at
from allocator_core.system.dma_buf_sync import DmaBufSync
from allocator_core.system.host import HostMemory, file_of


class _OwnersSync(DmaBufSync):
    def begin(self, mode: str) -> None:
        # The owner writes with no sync of ours, and a sync for reading would drop those lines.
        self.write_back()
        super().begin(mode)


class MappedDmaBuf(HostMemory):
    """`file` is the device and inode that the range maps, or None if it maps more than one run."""

    def __init__(self, address: int, size: int, file: tuple[int, int] | None) -> None:
        descriptor = None if file is None else _duplicate_descriptor_of(file)
        if descriptor is None:
            cause = "more than one mapping" if file is None else "a descriptor that is closed"
            raise MemoryImportError(
                f"cannot import {format_bytes(size)} at {address:#x}: it is a dma-buf, whose "
                f"caches can't be synced through {cause}. Import the descriptor, as DmaBuf."
            )
        super().__init__(address, size, functools.partial(os.close, descriptor), descriptor)
        self._sync = _OwnersSync(descriptor)


def is_dma_buf_at(address: int) -> bool:
    return name_at(address).startswith("/dmabuf:")


def _duplicate_descriptor_of(file: tuple[int, int]) -> int | None:
    """A dma-buf can't be opened by name. Python's `mmap` keeps a descriptor of what it maps."""
    for number in map(int, os.listdir("/proc/self/fd")):
        if file_of(number) == file:
            duplicate = os.dup(number)
            # Another thread may have closed it meanwhile, and opened something else.
            if file_of(duplicate) == file:
                return duplicate
            os.close(duplicate)
    return None
