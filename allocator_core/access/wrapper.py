"""The base of what adds a step of its own around another kind of memory's."""

from collections.abc import Callable
from typing import Any

from allocator_core.access.interface import Access

_HOOKS = [name for name, value in vars(Access).items() if callable(value) and name[0] != "_"]


class Wrapper(Access):
    """It passes each hook that a subclass doesn't override straight to `inner`."""

    def __init__(self, inner: Access) -> None:
        super().__init__(inner.storage, inner.timeline, inner.copies)
        self.inner = inner
        self.zero_copy, self.defers_signals = inner.zero_copy, inner.defers_signals
        for name in _HOOKS:
            hook: Callable[..., Any] = getattr(type(self), name)
            if hook is getattr(Access, name):
                setattr(self, name, getattr(inner, name))

    def release(self) -> None:
        super().release()
        self.inner.release()
