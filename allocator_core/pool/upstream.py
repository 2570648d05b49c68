"""Calls a plugin: one call at a time, never re-entered, and with its answers checked."""

import collections
import errno
import functools
import os
import threading
import weakref
from typing import Any

from allocator_core.contract import Handle, ICustomAllocator, MemorySource
from allocator_core.errors import PluginError
from allocator_core.regions.storage import Memory
from allocator_core.system import host, machine
from allocator_core.system.host import PAGE, HostMemory
from allocator_core.system.unraisable import call_unraisably

DESCRIPTOR_SOURCES = (MemorySource.DmaBuf, MemorySource.DmaBufProtected)
_VALID_SOURCES = (MemorySource.Malloc, *DESCRIPTOR_SOURCES, MemorySource.Gralloc)
_EXHAUSTION_CODES = (errno.ENOMEM, errno.ENOSPC, errno.EMFILE, errno.ENFILE)


def is_exhaustion(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or (
        isinstance(error, OSError) and error.errno in _EXHAUSTION_CODES
    )


class _Turnstile:
    """Serialises the calls to one plugin instance, across all the backends that share it."""

    def __init__(self, allocator: ICustomAllocator) -> None:
        self.allocator = allocator
        self.reset()

    def reset(self) -> None:
        # Never entered twice. This kind knows its owner, which no flag could after a Ctrl-C.
        self._lock: Any = threading.RLock()
        self._to_free: collections.deque[Handle] = collections.deque()

    def allocate(self, size: int, alignment: int) -> Handle:
        if self._lock._is_owned():
            raise PluginError(
                f"{type(self.allocator).__name__} was asked for memory from inside one of its own "
                "calls. A plugin can't allocate from a backend that it serves."
            )
        try:
            # Since Python 3.14, Ctrl-C can come between a `with`'s entry and its block.
            self._lock.acquire()
            self._free_now()
            return self.allocator.allocate(size, alignment)
        finally:
            try:  # noqa: SIM105, as below
                self._lock.release()
            except RuntimeError:
                pass
            self._free_queued()

    def free(self, handle: Handle) -> None:
        """Never waits: if the plugin is busy, the thread inside it frees the handle on leaving."""
        self._to_free.append(handle)
        self._free_queued()

    def _free_queued(self) -> None:
        while self._to_free and not self._lock._is_owned():
            try:
                if not self._lock.acquire(blocking=False):
                    return
                self._free_now()
            finally:
                try:  # noqa: SIM105, as Ctrl-C in `suppress` would leave the lock held
                    self._lock.release()
                except RuntimeError:
                    pass

    def _free_now(self) -> None:
        while self._to_free:
            call_unraisably(self.allocator.free, self._to_free.popleft())


# Keyed by identity, as a plugin needn't be hashable. An entry keeps its plugin alive.
_turnstiles: weakref.WeakValueDictionary[int, _Turnstile] = weakref.WeakValueDictionary()
_turnstiles_lock = threading.RLock()


def _reset_in_child() -> None:
    global _turnstiles_lock
    _turnstiles_lock = threading.RLock()
    for turnstile in _turnstiles.values():
        turnstile.reset()


os.register_at_fork(after_in_child=_reset_in_child)


class Upstream:
    """One backend's line to its allocator."""

    def __init__(self, allocator: ICustomAllocator, name: str) -> None:
        self.name = name
        source = allocator.GetMemorySourceType()
        if isinstance(source, bool) or source not in _VALID_SOURCES:
            raise PluginError(
                f"GetMemorySourceType() of {name!r} returned {source!r}. It must return exactly "
                "one of MemorySource.Malloc, DmaBuf, DmaBufProtected and Gralloc."
            )
        self.source = MemorySource(source)
        with _turnstiles_lock:
            self._plugin = _turnstiles.setdefault(id(allocator), _Turnstile(allocator))
        self.allocations = 0
        self.has_margins = False
        """A descriptor's memory lies between `alignment` private bytes and a private page."""

    def acquire(self, size: int, alignment: int) -> Memory:
        """Get `size` bytes. A `Malloc` source is aligned to a page at most, any other in full."""
        if self.source in DESCRIPTOR_SOURCES:
            machine.require_memory(size)
        handle = self._plugin.allocate(size - self._margins(alignment), min(alignment, PAGE))
        self.allocations += 1
        give_back = functools.partial(self._plugin.free, handle)
        try:
            return Memory(
                self.source, handle, size, self._reach(handle, size, alignment), give_back
            )
        except BaseException as error:
            # The frames of a failed check may still export the handle.
            error.__traceback__ = error.__context__ = None
            give_back()
            raise

    def _margins(self, alignment: int) -> int:
        return alignment + PAGE if self.has_margins else 0

    def _reach(self, handle: Handle, size: int, alignment: int) -> HostMemory:
        if self.source == MemorySource.Gralloc:
            return host.map_anonymous(size, alignment)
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
        if _is_int(handle):
            if not 0 < handle < 1 << 64:
                raise self.bad_handle(f"{handle}, which is a null or impossible address")
            return HostMemory(int(handle), size)
        try:
            return host.export_buffer(handle)
        except (TypeError, ValueError, BufferError) as error:
            raise self.bad_handle(
                f"a {type(handle).__name__}, where a Malloc source needs an address or a writable "
                f"contiguous buffer ({error})"
            ) from None

    def _map_descriptor(self, handle: Handle, size: int, alignment: int) -> HostMemory:
        if not _is_int(handle) or not 0 <= handle < 1 << 31:
            raise self.bad_handle(f"{handle!r}, where a descriptor source needs a file descriptor")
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

    def bad_handle(self, fault: str) -> PluginError:
        return PluginError(f"allocator {self.name!r} returned {fault}.")


def _is_int(handle: Handle) -> bool:
    return isinstance(handle, int) and not isinstance(handle, bool)
