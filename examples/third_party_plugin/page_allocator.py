"""A whole plugin. Install this folder with pip, and the name "pages" works on every backend."""

import mmap
from collections.abc import Callable

from allocator_core import ICustomAllocator, MemorySource, hookimpl


class PageAllocator(ICustomAllocator):
    """Anonymous pages, straight from the kernel."""

    def allocate(self, size: int, alignment: int) -> mmap.mmap:
        return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)

    def free(self, handle: mmap.mmap) -> None:
        handle.close()

    def GetMemorySourceType(self) -> MemorySource:
        return MemorySource.Malloc


@hookimpl
def allocator_core_allocators() -> dict[str, Callable[..., ICustomAllocator]]:
    return {"pages": PageAllocator}
