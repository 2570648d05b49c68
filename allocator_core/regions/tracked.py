# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""Shows regions in `tracemalloc`, with their blocks as the keys."""

from __future__ import annotations

from typing import Any

import cython

from allocator_core.pool.attachment import Attachment

if not cython.compiled:  # the .pxd has these
    from allocator_core.pool.pool import Pool
    from allocator_core.regions.manager import MemoryManager

    Block: Any = None
    PyTraceMalloc_Untrack: Any = None
    show_in_tracemalloc: Any = None
    _DOMAIN = 0

TRACEMALLOC_DOMAIN = _DOMAIN
"""The domain under which `tracemalloc` shows regions."""


class Untracker(Attachment):
    """Takes blocks out of `tracemalloc`. It is attached only while it has some."""

    observes = True

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.keys: set[int] = set()

    def freed(self, block: Any) -> None:
        self._untrack(cython.cast(cython.size_t, block))

    def closing(self) -> None:
        with cython.critical_section(self.pool):  # as `freed` is
            for key in list(self.keys):
                block = cython.cast(cython.pointer[Block], cython.cast(cython.size_t, key))
                if key in self.keys and not self.pool.is_pinned(block):
                    self._untrack(key)

    def _untrack(self, key: int) -> int:
        if key in self.keys:
            PyTraceMalloc_Untrack(_DOMAIN, key)
            self.keys.discard(key)
            if not self.keys:
                self.pool.detach(self)
        return 0


def untrack_when_freed(manager: MemoryManager, block: Any) -> int:
    attach = manager.pool.attach
    with cython.critical_section(manager.pool):
        if manager.untracker is None:
            manager.untracker = Untracker(manager.pool)
        untracker = manager.untracker
        untracker.keys.add(cython.cast(cython.size_t, block))
        if len(untracker.keys) == 1:
            attach(untracker)
    return 0
