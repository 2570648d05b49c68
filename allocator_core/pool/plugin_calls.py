"""Calls a plugin one call at a time and never re-entered, across all backends that share it."""

import collections
import weakref
from typing import Any

from allocator_core.contract import Handle, ICustomAllocator
from allocator_core.errors import PluginError
from allocator_core.system import lifecycle
from allocator_core.system.unraisable import call_unraisably
from allocator_core.system.waiting import Lock
from allocator_core.system.weak import add_weakly, alive_in


class PluginCalls:
    """Callers defer signals, so that no handle is lost between the plugin and the pool."""

    def __init__(self, allocator: ICustomAllocator) -> None:
        self._allocator = allocator
        self.supplies: list[weakref.ref[Any]] = []
        """The `Supply` of each pool on this plugin."""
        self.reset()

    def reset(self) -> None:
        self._lock = Lock()
        self._to_free: collections.deque[Handle] = collections.deque()

    def allocate(self, size: int, alignment: int) -> Handle:
        if self._lock.is_mine():
            raise PluginError(
                f"{type(self._allocator).__name__} was asked for memory from inside one of its own "
                "calls. A plugin can't allocate from a backend that it serves."
            )
        try:
            with self._lock:
                self._free_now()
                return self._allocator.allocate(size, alignment)
        finally:
            self._free_queued()

    def free(self, handle: Handle) -> None:
        """Never waits: if the plugin is busy, the thread inside it frees the handle on leaving."""
        self._to_free.append(handle)
        self._free_queued()

    def purge(self, handle: Handle, offset: int, size: int) -> bool:
        """False if this thread is inside the plugin already."""
        if self._lock.is_mine():
            return False
        try:
            with self._lock:
                self._allocator.purge(handle, offset, size)
        finally:
            self._free_queued()
        return True

    def _free_queued(self) -> None:
        while self._to_free and self._lock.call_if_free(self._free_now):
            pass

    def _free_now(self) -> None:
        while self._to_free:
            call_unraisably(self._allocator.free, self._to_free.popleft())


_all_calls: set[weakref.ref[PluginCalls]] = set()
_lock = Lock()


def calls_to(allocator: ICustomAllocator) -> PluginCalls:
    with _lock:
        for calls in alive_in(_all_calls):
            if calls._allocator is allocator:  # A plugin needn't be hashable.
                return calls
        add_weakly(_all_calls, calls := PluginCalls(allocator))
        return calls


def _reset_in_child() -> None:
    global _lock
    _lock = Lock()
    for calls in alive_in(_all_calls):
        calls.reset()


lifecycle.at_fork(in_child=_reset_in_child)
