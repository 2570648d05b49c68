"""The queues of a backend's context other than its own, on which a caller may use its buffers."""

import collections
import contextlib
import weakref
from collections.abc import Callable

import pyopencl as cl

from allocator_core.backends.opencl.pyopencl_internals import is_running
from allocator_core.backends.opencl.queue_watch import private_reference


class _Presence:
    """An attribute of a `CommandQueue`, which itself takes no weak reference."""


class _Reference:
    """All that the backends hold of a queue. With one each, none could tell that it is the last."""

    def __init__(self, queue: cl.CommandQueue) -> None:
        self.queue = private_reference(queue)
        # PoCL 3.1 aborts the process if a command fails after its event was released.
        self.unfinished: collections.deque[cl.Event] = collections.deque()


_references = weakref.WeakValueDictionary[int, _Reference]()


class OtherQueue:
    """One queue, from when it is made until its callers have dropped it and its work is over."""

    def __init__(self, queue: cl.CommandQueue) -> None:
        self._shared = _references.setdefault(queue.int_ptr, _Reference(queue))
        self._queue, self._unfinished = self._shared.queue, self._shared.unfinished
        self._holders: list[weakref.ref[_Presence]] = []
        self.is_named = False
        """The caller told us of it, and so may also use it through a bare handle."""
        self._last_marker: cl.Event | None = None

    def add_holder(self, queue: cl.CommandQueue, on_drop: Callable[..., object]) -> None:
        presence = vars(queue).setdefault("_allocator_core_presence", _Presence())
        others = [holder for holder in self._holders if holder() not in (None, presence)]
        self._holders = [*others, weakref.ref(presence, on_drop)]
        self._last_marker = None

    @property
    def is_dropped(self) -> bool:
        return self._last_marker is not None

    def check_if_dropped(self) -> None:
        if not self.is_dropped and not any(holder() for holder in self._holders):
            self._drop_finished()
            if not self.is_named or self._queue.reference_count == 1:
                self._last_marker = self._enqueue_marker()

    def marker(self) -> cl.Event:
        """An event for the queue's work so far."""
        self.check_if_dropped()
        return self._last_marker or self._enqueue_marker()

    def hold(self, event: cl.Event) -> None:
        """Make later commands wait for an event of the backend's queue."""
        if not self.is_dropped:
            self._drop_finished()
            self._unfinished.append(cl.enqueue_barrier(self._queue, wait_for=[event]))

    def _enqueue_marker(self) -> cl.Event:
        self._drop_finished()
        self._unfinished.append(marker := cl.enqueue_marker(self._queue))
        self._queue.flush()
        return marker

    def _drop_finished(self) -> None:
        """On PoCL an event holds its queue, and so shows in the queue's reference count."""
        with contextlib.suppress(IndexError, ValueError):  # Another backend's thread came first.
            while self._unfinished and not is_running(oldest := self._unfinished[0]):
                self._unfinished.remove(oldest)
