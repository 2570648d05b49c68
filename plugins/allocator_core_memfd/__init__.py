"""The `memfd` allocator: shared memory behind a descriptor that other processes can map.

PYTEST_DONT_REWRITE, as in `allocator_core`.
"""

import os
from collections.abc import Callable

from allocator_core import ICustomAllocator, MemorySource, create_memfd, hookimpl


class MemfdAllocator(ICustomAllocator):
    """Hands out memfds whose pages exist and whose size can't change, so no access gets SIGBUS.

    `protected=True` stands in for protected memory in tests. Only this library enforces it: the
    pages are ordinary ones, which any other code in the process could read.
    `huge_pages` is as in `create_memfd`.
    """

    def __init__(self, protected: bool = False, huge_pages: bool | None = None) -> None:
        if not isinstance(protected, bool):
            raise TypeError(f"protected must be True or False, not {protected!r}")
        self._source = MemorySource.DmaBufProtected if protected else MemorySource.DmaBuf
        self._huge_pages = huge_pages

    def allocate(self, size: int, alignment: int) -> int:
        return create_memfd(size, huge_pages=self._huge_pages)

    def free(self, handle: int) -> None:
        os.close(handle)

    def GetMemorySourceType(self) -> MemorySource:
        return self._source


@hookimpl
def allocator_core_allocators() -> dict[str, Callable[..., ICustomAllocator]]:
    return {"memfd": MemfdAllocator}
