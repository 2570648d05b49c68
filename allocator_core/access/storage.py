"""What passes between the pool and a backend for each piece of memory that a plugin returns."""

from typing import Any, Protocol

from allocator_core.ordering.timeline import Event
from allocator_core.pool.memory import Memory

__all__ = ["Memory", "Storage", "Window"]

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
    can_remap = False
    """Whether the host may go on using bytes between their `unmap` and the end of a new `map`."""
    native = False
    """The driver imported the memory itself, and `acquire` and `hand_back` bracket its use."""
    reads_beside_host = False
    """Native memory is the host's or the device's as a whole. With this, both may read at once."""

    loans: Any = None
    """The backend's `Loans`, once any of this memory has been lent to another API."""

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
        self._whole = whole
        self.native, self.reads_beside_host = whole.native, whole.reads_beside_host
        self._origin = memory.host.address - whole.memory.host.address

    def make_view(self, offset: int, size: int) -> Any:
        return self._whole.make_view(self._origin + offset, size)

    def map(self, offset: int, size: int, mode: str, after: Event | None) -> Event | None:
        return self._whole.map(self._origin + offset, size, mode, after)

    def unmap(self, offset: int, size: int, mode: str) -> Event | None:
        return self._whole.unmap(self._origin + offset, size, mode)


class Borrower(Protocol):
    """Another API on the backend's device, to which `OpaqueFd` memory is lent."""

    def map(self, memory: Memory) -> int:
        """Its address for the memory."""

    def unmap(self, address: int, size: int) -> None: ...

    def mark(self) -> Event:
        """An event that follows all its work so far. Safe in a finaliser."""

    def has_passed(self, event: Event, wait: bool) -> bool: ...

    def recycle(self, event: Event) -> None: ...

    def finish(self) -> None:
        """Wait for all its work so far."""

    def copy(self, target: int, source: int, size: int) -> None:
        """Copy on the device, and wait for that."""
