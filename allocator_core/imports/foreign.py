"""Checks a descriptor that someone else made, so that using it can't crash the process."""

import fcntl
import functools
import os
import stat
from collections.abc import Callable

from allocator_core.access.storage import Memory
from allocator_core.contract import MemorySource
from allocator_core.errors import MemoryImportError
from allocator_core.pool.upstream import is_exhaustion
from allocator_core.system import host, memfd

_WRITE_SEALS = memfd.SEAL_WRITE | memfd.SEAL_FUTURE_WRITE
_KINDS = {
    stat.S_IFIFO: "a pipe",
    stat.S_IFSOCK: "a socket",
    stat.S_IFCHR: "a device",
    stat.S_IFDIR: "a folder",
}


class DescriptorMemory(Memory):
    close_handle: Callable[[], None]

    def close_descriptor(self) -> None:
        """Go on with the mapping alone. A dma-buf can't, as its caches are synced by descriptor."""
        if self.host.dma_buf is None and not self.protected:
            self.handle = -1
            self.close_handle()


def file_of(descriptor: int) -> tuple[tuple[int, int], int, bool]:
    """Its device and inode, its size, and whether this descriptor can't map it for writing."""
    try:
        status, flags = os.fstat(descriptor), fcntl.fcntl(descriptor, fcntl.F_GETFL)
    except (OSError, OverflowError, ValueError):
        raise MemoryImportError(f"cannot import descriptor {descriptor}: it is closed.") from None
    if flags & os.O_ACCMODE == os.O_WRONLY or flags & os.O_PATH:
        raise MemoryImportError(
            f"cannot import descriptor {descriptor}: it isn't open for reading, or is a pipe."
        )
    try:
        is_sealed = fcntl.fcntl(descriptor, memfd.F_GET_SEALS) & _WRITE_SEALS != 0
    except OSError:  # Only shared memory has seals.
        is_sealed = False
    read_only = is_sealed or flags & os.O_ACCMODE != os.O_RDWR
    return (status.st_dev, status.st_ino), status.st_size, read_only


def open_descriptor(descriptor: int, source: MemorySource, size: int, read_only: bool) -> Memory:
    """Duplicate and map a dma-buf or a sealed memfd, which was seen to have `size` bytes."""
    own = -1
    try:
        own = os.dup(descriptor)
        fault = _descriptor_fault(own, size)
        if fault:
            raise MemoryImportError(f"cannot import descriptor {descriptor}: {fault}.")
        if source == MemorySource.DmaBufProtected and host.is_dma_buf(own):
            mapping = host.HostMemory(0, size)
        else:
            mapping = (host.map_read_only if read_only else host.map_descriptor)(own, size)
    except BaseException as error:
        if own >= 0:
            os.close(own)
        if isinstance(error, OSError) and not is_exhaustion(error):
            raise MemoryImportError(
                f"cannot import descriptor {descriptor}: it can't be mapped ({error.strerror})."
            ) from None
        raise
    close = functools.partial(_close_once, [own])
    memory = DescriptorMemory(source, own, size, mapping, close, read_only)
    memory.close_handle = close
    return memory


def _close_once(descriptors: list[int]) -> None:
    while descriptors:
        os.close(descriptors.pop())


def _descriptor_fault(descriptor: int, size: int) -> str | None:
    if not host.is_dma_buf(descriptor):
        mode = os.fstat(descriptor).st_mode
        if not stat.S_ISREG(mode):
            kind = _KINDS.get(stat.S_IFMT(mode), "not memory")
            return f"it is {kind}, where a dma-buf or a memfd is needed"
        # Huge-page memfds stay out too: a hole punched in one can't always be filled again.
        if not host.is_shared_memory(descriptor):
            return (
                "it is a file whose pages could be taken away while in use. "
                "Read it into a region, or use a sealed memfd of ordinary pages"
            )
        if not fcntl.fcntl(descriptor, memfd.F_GET_SEALS) & memfd.SEAL_SHRINK:
            return (
                "it isn't sealed, so whoever else holds it could shrink it while in use. "
                "Make it with allocator_core.create_memfd, or seal it with F_SEAL_SHRINK"
            )
    # Only now is the size known to last.
    if os.fstat(descriptor).st_size < size:
        return "it shrank while it was being imported"
    return None if size else "it is empty"
