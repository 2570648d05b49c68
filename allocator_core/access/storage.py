"""What passes between the pool and a backend for each piece of memory that a plugin returns."""

from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from allocator_core.ordering.timeline import Event
from allocator_core.pool.memory import Memory

__all__ = ["ArrayTransfers", "Memory", "Storage", "Window"]

_MOST_VIEWS = 512


class Storage:
    """One `Memory` as a backend holds it. The pool cuts regions from it by offset.

    With `zero_copy` true, host and device work on the same bytes, and `map` and `unmap` bracket
    host access. Otherwise the framework tracks which side is newer, calls `download` and `upload`
    for just those ranges, and counts the bytes. Calls come one at a time. `after` is an event
    that the operation must follow, or None. An operation returns its own event, or None if done.
    """

    zero_copy = True
    """Whether the device works on `memory.host` itself."""
    native = False
    """The driver imported the memory itself, and `acquire` and `hand_back` bracket its use."""
    reads_beside_host = False
    """Native memory is the host's or the device's as a whole. With this, both may read at once."""

    # A device's write would crash the process, so only `const` parameters may have it.
    faults_on_write = False
    # The copy-on-write mapping, if any, that the device has in place of read-only memory.
    private_pages: Any = None
    # The `Access` class of a new kind of memory. By default, `kinds` tells from what is set above.
    access: Any = None

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        """The `Memory` that it wraps."""
        self.outlives_memory = not self.zero_copy
        """Whether this may sit unused while its host memory is freed and other takes its place."""
        self._views: dict[tuple[int, int], Any] = {}

    def make_view(self, offset: int, size: int) -> Any:
        """The device's handle to a range, whose offset is a multiple of `view_alignment`."""
        return self.memory.host.array(offset, size)

    def map(self, offset: int, size: int, mode: str, after: Event | None) -> Event | None:
        """Make a range ready for the host, in a mode of `MemoryRegion.map`."""
        return None

    def unmap(self, offset: int, size: int, mode: str) -> Event | None:
        """Give a mapped range back to the device."""
        return None

    def download(self, offset: int, size: int, after: Event | None) -> Event | None:
        """Copy a range from the device to `memory.host`."""
        raise NotImplementedError

    def upload(self, offset: int, size: int, after: Event | None) -> Event | None:
        """Copy a range from `memory.host` to the device."""
        raise NotImplementedError

    def acquire(self) -> None:
        """Take all of the memory for the commands that follow, unless it is taken."""

    def hand_back(self) -> bool:
        """Undo `acquire` after the commands so far. Tell whether that enqueued a command."""
        return False

    def release(self) -> None:
        """Let go of the memory. No command uses it any more."""
        self._views.clear()

    def is_released(self) -> bool:
        """Polled after `release`. The plugin's `free` waits until the driver has let go too."""
        return True

    def view(self, offset: int, size: int) -> Any:
        """`make_view`, remembered: a recycled block asks for the same range again."""
        view = self._views.get((offset, size))
        if view is None:
            if len(self._views) >= _MOST_VIEWS:
                self._views.clear()
            view = self._views[offset, size] = self.make_view(offset, size)
        return view


class Window(Storage):
    """Part of zero-copy storage that something else keeps alive."""

    def __init__(self, memory: Memory, whole: Storage) -> None:
        super().__init__(memory)
        self.whole = whole
        self.native, self.reads_beside_host = whole.native, whole.reads_beside_host
        self._origin = memory.host.address - whole.memory.host.address

    def make_view(self, offset: int, size: int) -> Any:
        return self.whole.make_view(self._origin + offset, size)

    def map(self, offset: int, size: int, mode: str, after: Event | None) -> Event | None:
        return self.whole.map(self._origin + offset, size, mode, after)

    def unmap(self, offset: int, size: int, mode: str) -> Event | None:
        return self.whole.unmap(self._origin + offset, size, mode)


class ArrayTransfers(Protocol):
    """A backend's way between an ordinary array and staged storage. Callers hold its lock."""

    def upload(self, storage: Any, offset: int, data: NDArray[np.uint8]) -> None:
        """Once this returns or raises, nothing reads `data` any more."""

    def new_array(self, info: Any) -> NDArray[Any]:
        """An array to download a tensor into."""

    def download(
        self, storage: Any, offset: int, data: NDArray[np.uint8], after: Event | None
    ) -> Event: ...

    def forget_downloads(self) -> None:
        """Let go of the arrays of those that are over."""
