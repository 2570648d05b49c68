# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""How diagnostics hear of what a pool does."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import cython

if not cython.compiled:  # the .pxd has these
    PyTraceMalloc_Untrack: Any = None
    show_in_tracemalloc: Any = None
    _DOMAIN = 0

TRACEMALLOC_DOMAIN = _DOMAIN
"""The domain under which `tracemalloc` shows regions."""


class Observer:
    """A link in a pool's chain of observers. An override ends by calling the method here.

    The calls come from inside the pool's books and from finalisers. So an override must run no
    Python code, start no collection and take no lock.
    """

    if TYPE_CHECKING:
        following: Observer | None

    def allocated(self, block: Any) -> None:
        if self.following is not None:
            self.following.allocated(block)

    def freed(self, block: Any) -> None:
        if self.following is not None:
            self.following.freed(block)

    def slab_added(self, slab: Any) -> None:
        if self.following is not None:
            self.following.slab_added(slab)

    def slab_released(self, slab: Any) -> None:
        if self.following is not None:
            self.following.slab_released(slab)

    def copied(self, size: int, cause: str) -> None:
        if self.following is not None:
            self.following.copied(size, cause)

    def closing(self) -> None:
        if self.following is not None:
            self.following.closing()


class Observed:
    """The base of a pool. With no observer, each hook costs one branch."""

    if TYPE_CHECKING:
        observer: Observer | None
        untracker: Untracker | None

    def attach(self, observer: Observer) -> None:
        observer.following = self.observer
        self.observer = observer

    def forget(self, observer: Observer) -> None:
        """It keeps its `following`, so that it can leave in the middle of a call."""
        if self.observer is observer:
            self.observer = observer.following
            return
        earlier = self.observer
        while earlier is not None:
            if earlier.following is observer:
                earlier.following = observer.following
            earlier = earlier.following

    def untrack_when_freed(self, block: Any) -> None:
        """For a block that `tracemalloc` has just taken on, with its identity as the key."""
        if self.untracker is None:
            self.untracker = Untracker()
        if self.untracker.subject is None:
            self.untracker.subject = self
            self.attach(self.untracker)
        self.untracker.blocks.add(block)


class Untracker(Observer):
    """Takes blocks out of `tracemalloc`. It is in the chain only while it has some."""

    def __init__(self) -> None:
        self.subject: Observed | None = None
        self.blocks: set[Any] = set()

    def freed(self, block: Any) -> None:
        if block in self.blocks:
            self._untrack(block)
        Observer.freed(self, block)

    def closing(self) -> None:
        for block in list(self.blocks):
            if not block.pins and block in self.blocks:
                self._untrack(block)
        Observer.closing(self)

    def _untrack(self, block: Any) -> None:
        PyTraceMalloc_Untrack(
            _DOMAIN, cython.cast(cython.size_t, cython.cast(cython.p_void, block))
        )
        self.blocks.discard(block)
        if not self.blocks and self.subject is not None:
            self.subject.forget(self)
            self.subject = None
