"""Calls a plugin one call at a time and never re-entered, across all backends that share it."""

import collections
import weakref
from typing import Any

from allocator_core.contract import Handle, ICustomAllocator
from allocator_core.errors import PluginError
from allocator_core.system import lifecycle
from allocator_core.system.unraisable import call_unraisably
from allocator_core.system.waiting import Lock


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


# Keyed by identity, as a plugin needn't be hashable. An entry keeps its plugin alive.
# A `WeakValueDictionary`'s callback would swallow a Ctrl-C.
_by_plugin: dict[int, weakref.ref[PluginCalls]] = {}
_lock = Lock()


def calls_to(allocator: ICustomAllocator) -> PluginCalls:
    with _lock:
        alive = _alive()
        calls = alive.setdefault(id(allocator), PluginCalls(allocator))
        _by_plugin[id(allocator)] = weakref.ref(calls)
        for key in _by_plugin.keys() - alive.keys():
            _by_plugin.pop(key, None)
        return calls


def _alive() -> dict[int, PluginCalls]:
    return {key: calls for key, held in _by_plugin.copy().items() if (calls := held()) is not None}


def _reset_in_child() -> None:
    global _lock
    _lock = Lock()
    for calls in _alive().values():
        calls.reset()


lifecycle.at_fork(in_child=_reset_in_child)
