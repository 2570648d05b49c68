"""Keeps a plugin's memory from going back while the driver has users that we weren't told of."""

import contextlib
from collections.abc import Iterator
from typing import Any

from allocator_core.system.background import call_when
from allocator_core.system.waiting import wait_until

_PATIENCE_SECONDS = 0.01


class RootGuard:
    """Delays the release of a storage's memory until nothing else holds its root buffer.

    That covers commands on unknown queues, which would otherwise run on memory that is gone.
    """

    def __init__(self, storage: Any) -> None:
        self._root = type(storage._root).from_int_ptr(storage._root.int_ptr)
        self._harmless_references = 1
        self._release_memory = storage.memory.release
        storage.memory.release = self._release_when_unused

    @classmethod
    def of(cls, storage: Any) -> "RootGuard":
        if not hasattr(storage, "root_guard"):
            storage.root_guard = cls(storage)
        guard: RootGuard = storage.root_guard
        return guard

    @contextlib.contextmanager
    def ignoring_one_view(self) -> Iterator[None]:
        """For a buffer's finaliser, which runs just before the buffer lets go of its view."""
        self._harmless_references += 1
        try:
            yield
        finally:
            self._harmless_references -= 1

    def _is_unused(self) -> bool:
        return bool(self._root.reference_count <= self._harmless_references)

    def _release_when_unused(self) -> None:
        if wait_until(self._is_unused, _PATIENCE_SECONDS):
            self._release()
        else:
            call_when(self._is_unused, self._release)

    def _release(self) -> None:
        release_memory = self._release_memory
        del self._root, self._release_memory
        release_memory()
