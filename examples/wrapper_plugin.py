"""A plugin that wraps any other by name, and logs what the pool asks of it.

Registered as in third_party_plugin, it goes in front of an unchanged program's allocator:

    ALLOCATOR_CORE_ALLOCATOR=logged ALLOCATOR_CORE_ALLOCATOR_OPTIONS='{"inner": "memfd"}' python ...
"""

import logging
from collections.abc import Callable

import allocator_core as ac

log = logging.getLogger("allocations")


class Logged(ac.ICustomAllocator):
    def __init__(self, inner: ac.ICustomAllocator) -> None:
        self.inner = inner
        self.capacity, self.reusable = inner.capacity, inner.reusable

    def allocate(self, size: int, alignment: int) -> ac.Handle:
        log.info("allocate %d bytes", size)
        return self.inner.allocate(size, alignment)

    def free(self, handle: ac.Handle) -> None:
        log.info("free")
        self.inner.free(handle)

    def GetMemorySourceType(self) -> ac.MemorySource:
        return self.inner.GetMemorySourceType()


class LoggedAndPurging(Logged):
    """A class of its own: having `purge` brings large handles, which only some plugins can give."""

    def purge(self, handle: ac.Handle, offset: int, size: int) -> None:
        log.info("purge %d bytes", size)
        self.inner.purge(handle, offset, size)


def logged(inner: str = "aligned_malloc", **options: object) -> Logged:
    allocator = ac.load_allocator(inner, **options)  # It gets the backend's context if it needs it.
    return LoggedAndPurging(allocator) if ac.can_purge(allocator) else Logged(allocator)


@ac.hookimpl
def allocator_core_allocators() -> dict[str, Callable[..., ac.ICustomAllocator]]:
    return {"logged": logged}
