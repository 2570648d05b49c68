# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""The OpenCL backend's queues, and how the shared code waits on them."""

import collections
import os
from typing import Any, TypeAlias

import cython
import pyopencl as cl
from cython.cimports.allocator_core.system.threads import sched_yield

# What `enqueue_copy` calls, after checks that take longer than the driver does.
from pyopencl._cl import _enqueue_read_buffer, _enqueue_write_buffer

from allocator_core.backends.opencl import release_order
from allocator_core.backends.opencl.profiling import Profiler
from allocator_core.errors import KernelError
from allocator_core.ordering.timeline import Timeline

if not cython.compiled:  # the .pxd imports this
    from allocator_core.system.clock import now

_get_info = cl.Event.get_info
_STATUS = cl.event_info.COMMAND_EXECUTION_STATUS
_TRANSFERS_KEPT = 4
# A CPU driver puts a waiting thread to sleep, and waking it takes longer than a short command.
_POLLING_SECONDS = 250e-6
# Up to this size, handing over between queues costs more than overlapping could save.
_MOST_INLINE_BYTES = 256 << 10

MirroredRange: TypeAlias = tuple[cl.Buffer, int, memoryview]
"""A buffer, an offset in it, and the host's copy of the bytes there."""


class Queues(Timeline):
    """The backend's in-order queue, the caller's other queues, and side queues for transfers.

    Every call ends with its commands flushed: the specification allows waiting on another queue's
    event, or polling one, only after that.
    """

    survives_fork = False

    def __init__(self, main: cl.CommandQueue, profiling: bool = False) -> None:
        Timeline.__init__(self)
        self.main = main
        self.flush = main.flush
        self.context = main.context
        self.device = main.device
        self.view_alignment = self.device.mem_base_addr_align // 8
        self.release_order_matters = release_order.matters(self.device)
        self.foreign: list[cl.CommandQueue] = []
        self.main_is_private = False
        """Nobody else has the main queue, so it holds no command that the timeline doesn't know."""
        self.profiler = Profiler() if profiling else None
        self._transfers: collections.deque[cl.Event] = collections.deque()
        polls = self.device.type & cl.device_type.CPU and len(os.sched_getaffinity(0)) > 1
        self._polling_seconds = _POLLING_SECONDS if polls else 0
        self._failed: set[cl.Event] = set()
        self.ready = new_queue(self.context, self.device, profiling)
        """For commands that wait for nothing, so that a busy queue never delays them."""
        self.waiting = new_queue(self.context, self.device, profiling)
        """For transfers that follow an unfinished command."""
        self.uploads = new_queue(self.context, self.device, profiling)
        """Apart from downloads, as a device can move data both ways at once."""

    def side_queue(self, after: cl.Event | None) -> tuple[cl.CommandQueue, list[cl.Event]]:
        """The queue and the wait list for a transfer that must follow `after`."""
        return (self.ready, []) if after is None else (self.waiting, [after])

    def download(self, place: MirroredRange, after: cl.Event | None) -> cl.Event:
        buffer, offset, host = place
        nothing_later = not self.events if after is None else after is self.events.get(self.issued)
        if nothing_later and self.main_is_private and len(host) <= _MOST_INLINE_BYTES:
            queue, wait_for = self.main, None
        else:
            queue, wait_for = self.side_queue(after)
        try:
            event = _enqueue_read_buffer(queue, buffer, host, offset, wait_for, False)
        except cl.Error as error:
            raise refusal("download", error) from None
        queue.flush()
        self._note_transfer(event, "download", host)
        return event

    def upload(self, place: MirroredRange, after: cl.Event | None) -> cl.Event:
        buffer, offset, host = place
        # `after` is on the main queue. So is the command that needs the bytes, which flushes it.
        queue = self.main if after is not None or len(host) <= _MOST_INLINE_BYTES else self.uploads
        try:
            event = _enqueue_write_buffer(queue, buffer, host, offset, None, False)
        except cl.Error as error:
            raise refusal("upload", error) from None
        if queue is not self.main:
            queue.flush()
        self._note_transfer(event, "upload", host)
        return event

    def _note_transfer(self, event: cl.Event, kind: str, host: memoryview) -> int:
        # Dropping the event of an unfinished host transfer would block, with the GIL held.
        self._transfers.append(event)
        if len(self._transfers) >= _TRANSFERS_KEPT:
            self.drop_finished_transfers()
        if self.profiler is not None:
            self.profiler.add(event, kind, nbytes=len(host))
        return 0

    def drop_finished_transfers(self) -> None:
        while self._transfers and _status(self._transfers[0]) <= 0:
            self._transfers.popleft()

    def pending_transfers(self) -> list[cl.Event]:
        # Not failed ones, which would fail whatever waits for them.
        return [transfer for transfer in list(self._transfers) if _status(transfer) > 0]

    def is_idle(self) -> bool:
        """Whether every command of the backend's own is over."""
        self.poll()
        self.drop_finished_transfers()
        return not self.events and not self._transfers

    def finish_transfers(self) -> None:
        """Wait even for the downloads that only a mapping has asked for."""
        for transfer in list(self._transfers):
            self.wait_for(transfer)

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
                self._kept(cl.enqueue_barrier(queue, wait_for=[earlier]))
            self._forget_dropped_queues()
            self.foreign.append(own_reference(queue))
            self.has_foreign_queues = True

    def _forget_dropped_queues(self) -> None:
        """Otherwise a program that keeps making queues would pay for each at every free."""
        self.drop_finished_transfers()  # A kept marker holds its queue.
        dropped = [queue for queue in self.foreign if queue.reference_count == 1]
        for queue in dropped:
            queue.finish()
        self.foreign = [queue for queue in self.foreign if queue not in dropped]

    def enqueue_marker(self, wait_for: list[cl.Event]) -> cl.Event:
        # On an in-order queue, even a marker with a wait list follows all earlier commands.
        return _flushed(self.main, cl.enqueue_marker(self.main, wait_for=wait_for))

    def is_done(self, event: cl.Event) -> bool:
        status = _status(event)
        if status < 0:
            # PoCL 3.1 still notifies it when the other commands that it waited for end.
            self._failed.add(cl.Event.from_int_ptr(event.int_ptr))
            name = cl.status_code.to_string(status, "status %d")  # type: ignore[operator]
            raise KernelError(f"a command failed on the device ({name}).")
        return status == 0

    def wait_for(self, event: cl.Event) -> None:
        if self._polling_seconds:
            deadline = now() + self._polling_seconds
            while not self.is_done(event) and now() < deadline:
                with cython.nogil:
                    sched_yield()  # The driver's own threads may need this core.
        try:
            event.wait()
        except cl.Error as error:
            self.is_done(event)
            raise KernelError(f"waiting for the device failed ({error}).") from error
        # Not every driver reports a failed command from the wait itself.
        self.is_done(event)

    def make_visible(self, event: cl.Event) -> int:
        """By the specification, asking for an event's status is no synchronisation point."""
        self.wait_quietly(event)
        return 0

    def mark_foreign_queues(self) -> list[cl.Event]:
        return [self._kept(_flushed(queue, cl.enqueue_marker(queue))) for queue in self.foreign]

    def hold_foreign_queues(self, event: cl.Event) -> None:
        for queue in self.foreign:
            self._kept(cl.enqueue_barrier(queue, wait_for=[event]))

    def _kept(self, event: cl.Event) -> cl.Event:
        """PoCL 3.1 aborts the process if a command fails after its event was released."""
        self.drop_finished_transfers()
        self._transfers.append(event)
        return event


def refusal(transfer: str, error: cl.Error) -> KernelError:
    """A driver may wait for earlier commands inside the call, and so report their failure there."""
    return KernelError(f"this {transfer}, or a command before it, failed on the device ({error}).")


def new_queue(context: cl.Context, device: cl.Device, profiling: bool) -> cl.CommandQueue:
    if profiling:
        return cl.CommandQueue(context, device, cl.command_queue_properties.PROFILING_ENABLE)
    return cl.CommandQueue(context, device)


def own_reference(handle: Any) -> Any:
    """The same queue or buffer, unaffected when its other holder releases or closes it."""
    kind = cl.CommandQueue if isinstance(handle, cl.CommandQueue) else cl.Buffer
    return kind.from_int_ptr(handle.int_ptr)


def _status(event: cl.Event) -> int:
    return _get_info(event, _STATUS)  # type: ignore[return-value]


def _flushed(queue: cl.CommandQueue, event: cl.Event) -> cl.Event:
    queue.flush()
    return event
