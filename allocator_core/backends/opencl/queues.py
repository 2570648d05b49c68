"""The OpenCL backend's queues, and how the shared code waits on them."""

import collections
import functools
from typing import Any

import pyopencl as cl

from allocator_core.errors import KernelError
from allocator_core.memory.timeline import Timeline

_STATUS = cl.event_info.COMMAND_EXECUTION_STATUS


class Queues(Timeline):
    """The backend's in-order queue, the caller's other queues, and side queues for transfers.

    Whatever is enqueued is flushed at once: the specification allows waiting on another queue's
    event, or polling one, only after that.
    """

    survives_fork = False

    def __init__(self, main: cl.CommandQueue) -> None:
        super().__init__()
        self.main = main
        self.context = main.context
        self.device = main.device
        self.foreign: list[cl.CommandQueue] = []
        self._transfers: collections.deque[cl.Event] = collections.deque()

    @functools.cached_property
    def ready(self) -> cl.CommandQueue:
        """For commands that wait for nothing, so that a busy queue never delays them."""
        return cl.CommandQueue(self.context, self.device)

    @functools.cached_property
    def waiting(self) -> cl.CommandQueue:
        """For transfers that follow an unfinished command."""
        return cl.CommandQueue(self.context, self.device)

    def side_queue(self, after: cl.Event | None) -> tuple[cl.CommandQueue, list[cl.Event]]:
        """The queue and the wait list for a transfer that must follow `after`."""
        return (self.ready, []) if after is None else (self.waiting, [after])

    def keep_until_done(self, transfer: cl.Event) -> None:
        """Dropping the event of an unfinished host transfer blocks, with the GIL held."""
        while self._transfers and _status(self._transfers[0]) <= 0:
            self._transfers.popleft()
        self._transfers.append(transfer)

    def add(self, queue: cl.CommandQueue) -> None:
        if not isinstance(queue, cl.CommandQueue):
            raise TypeError(f"queue must be a pyopencl.CommandQueue, not {queue!r}")
        with self.lock:
            if queue == self.main or queue in self.foreign:
                return
            if queue.context != self.context:
                raise ValueError("the queue belongs to another context than backend.context")
            earlier = self.published_event()
            if earlier is not None:
                cl.enqueue_barrier(queue, wait_for=[earlier])
            self.foreign.append(own_reference(queue))
            self.has_foreign_queues = True

    def enqueue_marker(self, wait_for: list[cl.Event]) -> cl.Event:
        # On an in-order queue, even a marker with a wait list follows all earlier commands.
        return _flushed(self.main, cl.enqueue_marker(self.main, wait_for=wait_for))

    def is_done(self, event: cl.Event) -> bool:
        status = _status(event)
        if status < 0:
            name = cl.status_code.to_string(status, "status %d")  # type: ignore[operator]
            raise KernelError(f"a command failed on the device ({name}).")
        return status == 0

    def wait_for(self, event: cl.Event) -> None:
        try:
            event.wait()
        except cl.Error as error:
            self.is_done(event)
            raise KernelError(f"waiting for the device failed ({error}).") from error
        # Not every driver reports a failed command from the wait itself.
        self.is_done(event)

    def mark_foreign_queues(self) -> list[cl.Event]:
        return [_flushed(queue, cl.enqueue_marker(queue)) for queue in self.foreign]

    def hold_foreign_queues(self, event: cl.Event) -> None:
        for queue in self.foreign:
            cl.enqueue_barrier(queue, wait_for=[event])


def own_reference(handle: Any) -> Any:
    """The same queue or buffer, unaffected when its other holder releases or closes it."""
    kind = cl.CommandQueue if isinstance(handle, cl.CommandQueue) else cl.Buffer
    return kind.from_int_ptr(handle.int_ptr)


def _status(event: cl.Event) -> int:
    return event.get_info(_STATUS)  # type: ignore[return-value]


def _flushed(queue: cl.CommandQueue, event: cl.Event) -> cl.Event:
    queue.flush()
    return event
