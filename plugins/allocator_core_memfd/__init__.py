"""The `memfd` allocator: shared memory behind a descriptor that other processes can map."""

import fcntl
import mmap
import os
from collections.abc import Callable

from allocator_core import ICustomAllocator, MemorySource, hookimpl


class MemfdAllocator(ICustomAllocator):
    """Hands out memfds whose pages exist and whose size can't change, so no access gets SIGBUS.

    `protected=True` stands in for protected memory in tests. Only this library enforces it: the
    pages are ordinary ones, which any other code in the process could read.
    """

    def __init__(self, protected: bool = False) -> None:
        if not isinstance(protected, bool):
            raise TypeError(f"protected must be True or False, not {protected!r}")
        self._source = MemorySource.DmaBufProtected if protected else MemorySource.DmaBuf
        self._machine_bytes = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE

    def allocate(self, size: int, alignment: int) -> int:
        # The kernel wouldn't refuse: it would reserve pages until the OOM killer woke.
        if size > self._machine_bytes:
            raise MemoryError(f"{size} bytes is more than this machine's memory")
        descriptor = os.memfd_create("allocator-core", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        try:
            os.posix_fallocate(descriptor, 0, size)
            # No F_SEAL_SEAL: the owner may still seal it against writes before sharing it.
            fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
        except BaseException:
            os.close(descriptor)
            raise
        return descriptor

    def free(self, handle: int) -> None:
        os.close(handle)

    def GetMemorySourceType(self) -> MemorySource:
        return self._source


@hookimpl
def allocator_core_allocators() -> dict[str, Callable[..., ICustomAllocator]]:
    return {"memfd": MemfdAllocator}
