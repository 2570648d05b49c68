"""Gets memory from a plugin, and checks its answers."""

import errno
import functools
import os

from allocator_core.contract import Handle, ICustomAllocator, MemorySource, can_purge
from allocator_core.errors import PluginError
from allocator_core.pool import handles
from allocator_core.pool.memory import OPAQUE_GRANULE, Memory
from allocator_core.pool.plugin_calls import calls_to
from allocator_core.system import host, machine
from allocator_core.system.arguments import byte_count
from allocator_core.system.host import PAGE, HostMemory

DESCRIPTOR_SOURCES = (MemorySource.DmaBuf, MemorySource.DmaBufProtected)
DEVICE_SOURCES = (MemorySource.Gralloc, MemorySource.OpaqueFd)
_VALID_SOURCES = (MemorySource.Malloc, *DESCRIPTOR_SOURCES, *DEVICE_SOURCES)
_EXHAUSTION_CODES = (errno.ENOMEM, errno.ENOSPC, errno.EMFILE, errno.ENFILE)


def is_exhaustion(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or (
        isinstance(error, OSError) and error.errno in _EXHAUSTION_CODES
    )


class Upstream:
    """One backend's line to its allocator."""

    def __init__(self, allocator: ICustomAllocator, name: str) -> None:
        self.name = name
        source = allocator.GetMemorySourceType()
        if isinstance(source, bool) or source not in _VALID_SOURCES:
            raise PluginError(
                f"GetMemorySourceType() of {name!r} returned {source!r}. It must return exactly "
                "one of MemorySource.Malloc, DmaBuf, DmaBufProtected, Gralloc and OpaqueFd."
            )
        self.source = MemorySource(source)
        self.plugin = calls_to(allocator)
        self.can_purge = can_purge(allocator)
        self.reusable = bool(allocator.reusable)
        self.capacity = _capacity_of(allocator, name)
        self.granule = OPAQUE_GRANULE if source == MemorySource.OpaqueFd else 1
        """A slab takes a multiple of this, whatever its size."""
        self.allocations = 0
        self.has_margins = False
        """A descriptor's memory lies between `alignment` private bytes and a private page."""

    def acquire(self, size: int, alignment: int) -> Memory:
        """Get `size` bytes. A `Malloc` source is aligned to a page at most, any other in full."""
        if self.source in DESCRIPTOR_SOURCES and self.capacity is None:
            machine.require_memory(size)
        asked = size + -size % self.granule - self._margins(alignment)
        handle = self.plugin.allocate(asked, min(alignment, PAGE))
        self.allocations += 1
        give_back = functools.partial(self.plugin.free, handle)
        try:
            return Memory(
                self.source, handle, size, self._host_memory(handle, size, alignment), give_back
            )
        except BaseException as error:
            # The frames of a failed check may still export the handle.
            error.__traceback__ = error.__context__ = None
            give_back()
            raise

    def _margins(self, alignment: int) -> int:
        return alignment + PAGE if self.has_margins else 0

    def _host_memory(self, handle: Handle, size: int, alignment: int) -> HostMemory:
        if self.source == MemorySource.OpaqueFd and not handles.is_open_descriptor(handle):
            raise self.wrong_kind(handle)
        if self.source in DEVICE_SOURCES:
            return host.map_anonymous(size, alignment, is_sparse=True)
        if self.source in DESCRIPTOR_SOURCES:
            return self._map_descriptor(handle, size, alignment)
        memory = self._address(handle, size)
        if memory.size < size:
            fault = f"{memory.size} bytes where {size} were asked for"
        elif memory.address % min(alignment, PAGE):
            fault = f"address {memory.address:#x}, which is not aligned to {min(alignment, PAGE)}"
        else:
            return memory
        memory.close()
        raise self.bad_handle(fault)

    def _address(self, handle: Handle, size: int) -> HostMemory:
        if handles.is_address(handle):
            return HostMemory(int(handle), size)
        if handles.is_pointer(handle):
            raise self.wrong_kind(handle)
        try:
            return host.export_buffer(handle)
        except (TypeError, ValueError, BufferError) as error:
            raise self.wrong_kind(handle, error) from None

    def _map_descriptor(self, handle: Handle, size: int, alignment: int) -> HostMemory:
        if not handles.is_descriptor(handle):
            raise self.wrong_kind(handle)
        try:
            size -= self._margins(alignment)
            actual = os.fstat(handle).st_size
            if actual < size:
                raise self.bad_handle(f"a descriptor of {actual} bytes where {size} were asked for")
            if self.source == MemorySource.DmaBufProtected and host.is_dma_buf(handle):
                return HostMemory(0, size)
            return host.map_descriptor(handle, size, alignment, self.has_margins)
        except OSError as error:
            if is_exhaustion(error):
                raise
            raise self.bad_handle(f"descriptor {handle}, which can't be mapped ({error})") from None

    def wrong_kind(self, handle: Handle, detail: object = None) -> PluginError:
        return self.bad_handle(handles.mismatch(handle, self.source, detail))

    def bad_handle(self, fault: str) -> PluginError:
        return PluginError(f"allocator {self.name!r} returned {fault}.")


def _capacity_of(allocator: ICustomAllocator, name: str) -> int | None:
    capacity = allocator.capacity
    try:
        return None if capacity is None else byte_count(capacity, "capacity")
    except (TypeError, ValueError) as error:
        raise PluginError(f"allocator {name!r}: {error}. It counts bytes, or is None.") from None
