# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""The `with` block of `use_for_numpy`. It is compiled so that Ctrl-C can't land inside it."""

from __future__ import annotations

import contextvars
from typing import Any

import cython

from allocator_core.interop.numpy_handler import Handler, install

_open_entries: contextvars.ContextVar[tuple[object, tuple[Entry, ...]]]
_open_entries = contextvars.ContextVar("NumPy's allocators", default=(None, ()))


@cython.cclass
class Entry:
    """One entry of a block."""

    def __init__(self, handler: Handler) -> None:
        self.handler, self.capsule = handler, handler.capsule()
        self.token: Any = None


@cython.cclass
class NumPyBlock:
    """Generators end their blocks in any order. So each context lists its open entries.

    The newest is installed. With none left, NumPy gets back what it had before the first.
    """

    def __init__(self, backend: Any) -> None:
        self.backend = backend
        self.entries: dict[Entry, bool] = {}

    def __enter__(self) -> None:
        entry = Entry(Handler(self.backend))
        original, others = _open_entries.get()
        replaced = install(entry.capsule)
        entry.token = _open_entries.set((original if others else replaced, (*others, entry)))
        self.entries[entry] = True

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        original, entries = _open_entries.get()
        # Several threads or tasks may be in this one block, and each leaves by its own entry.
        for entry in reversed(entries):
            if self.entries.pop(entry, False):
                break
        else:
            entry, _ = self.entries.popitem()
        token, entry.token = entry.token, None
        try:
            _open_entries.reset(token)
        except ValueError:
            # A generator has moved to another thread or task, and the first is out of reach.
            entry.handler.retire()
            return
        others = tuple(
            [each for each in entries if each is not entry and not each.handler.is_retired]
        )
        _open_entries.set((original if others else None, others))
        install(others[-1].capsule if others else original)

    def __del__(self) -> None:
        # On Python 3.14, Ctrl-C can come between a `with`'s entry and its block.
        while self.entries:
            self.__exit__(None, None, None)
