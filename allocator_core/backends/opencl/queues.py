# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
# cython: auto_pickle=False
# cython: freethreading_compatible=False
"""The OpenCL backend's queues, and how the shared code waits on them."""

import collections
import math
import os
import threading
from typing import Any

import cython
import pyopencl as cl
from cython.cimports.allocator_core.system import atomics
from cython.cimports.allocator_core.system.threads import pthread_self, sched_yield
from cython.cimports.allocator_core.system.waiting import now, sleep_on, wake_on
from cython.cimports.cpython.exc import PyErr_CheckSignals

from allocator_core.backends.opencl import queue_watch, release_order
from allocator_core.backends.opencl.other_queues import OtherQueue
from allocator_core.backends.opencl.profiling import Profiler
from allocator_core.backends.opencl.pyopencl_internals import enqueue_read as _enqueue_read_buffer
from allocator_core.backends.opencl.pyopencl_internals import enqueue_write as _enqueue_write_buffer
from allocator_core.backends.opencl.pyopencl_internals import status_name
from allocator_core.errors import AllocatorError, KernelError
from allocator_core.ordering.timeline import Timeline

if not cython.compiled:  # the .pxd has these
    from allocator_core.backends.opencl.pyopencl_internals import (
        address_in_loader,
        event_status,
        is_running,
    )

    SetEventCallback = Any

_set_event_callback = cython.cast(SetEventCallback, address_in_loader("clSetEventCallback"))
_ON_DEVICE = 1 << 2  # The host can enqueue nothing on a queue with this property.
_TRANSFERS_KEPT = 4
# A signal wakes nobody if it went to another thread, and some drivers don't call back on failure.
_SIGNAL_CHECK_SECONDS = 0.02
_completions = 0
# A CPU driver puts a waiting thread to sleep, and waking it takes longer than a short command.
_POLLING_SECONDS = 250e-6
# Up to this size, handing over between queues costs more than overlapping could save.
_MOST_INLINE_BYTES = 256 << 10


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
        self.is_rusticl = self.device.platform.name == "rusticl"
        self.others: dict[int, OtherQueue] = {}
        self._dropped: list[object] = []  # not empty when `others` needs a review
        self.shares_buffers = False
        """A caller has had a buffer on the backend's memory, so other queues matter."""
        self.main_is_private = False
        """Nobody else has the main queue, so it holds no command that the timeline doesn't know."""
        self.profiler = Profiler() if profiling else None
        self._transfers: collections.deque[cl.Event] = collections.deque()
        polls = self.device.type & cl.device_type.CPU and len(os.sched_getaffinity(0)) > 1
        self._polling_seconds = _POLLING_SECONDS if polls else 0
        # NVIDIA's own wait spins, and its callbacks come from a thread that is slow to wake.
        spins = "NVIDIA" in self.device.platform.name
        self._main_polling_seconds = math.inf if spins else self._polling_seconds
        self._main_thread = threading.main_thread().ident or 0
        self._failed: set[cl.Event] = set()
        self.ready = queue_watch.private_queue(self.context, self.device, profiling)
        """For commands that wait for nothing, so that a busy queue never delays them."""
        self.waiting = queue_watch.private_queue(self.context, self.device, profiling)
        """For transfers that follow an unfinished command."""
        self.uploads = queue_watch.private_queue(self.context, self.device, profiling)
        """Apart from downloads, as a device can move data both ways at once."""
        queue_watch.listen(self)

    def side_queue(self, after: cl.Event | None) -> tuple[cl.CommandQueue, list[cl.Event]]:
        """The queue and the wait list for a transfer that must follow `after`."""
        return (self.ready, []) if after is None else (self.waiting, [after])

    def download(
        self,
        buffer: cl.Buffer,
        offset: int,
        host: memoryview,
        after: cl.Event | None,
        is_awaited: bool = False,
    ) -> cl.Event:
        """If it `is_awaited` at once, the caller has no later command that it could hold up."""
        nothing_later = not self.events if after is None else after is self.events.get(self.issued)
        if nothing_later and self.main_is_private and _is_inline(host, is_awaited):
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

    def upload(
        self, buffer: cl.Buffer, offset: int, host: memoryview, after: cl.Event | None
    ) -> cl.Event:
        # `after` is on the main queue. So is the command that needs the bytes, which flushes it.
        is_inline = after is not None or _is_inline(host, False)
        return self._upload(self.main if is_inline else self.uploads, buffer, offset, host)

    def upload_aside(self, buffer: cl.Buffer, offset: int, host: memoryview) -> cl.Event:
        """For a caller who waits for it, and so mustn't wait for any kernel."""
        return self._upload(self.uploads, buffer, offset, host)

    def _upload(
        self, queue: cl.CommandQueue, buffer: cl.Buffer, offset: int, host: memoryview
    ) -> cl.Event:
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
        while self._transfers and not is_running(self._transfers[0]):
            self._transfers.popleft()

    def pending_transfers(self) -> list[cl.Event]:
        # Not failed ones, which would fail whatever waits for them.
        return [transfer for transfer in list(self._transfers) if is_running(transfer)]

    def is_idle(self) -> bool:
        """Whether every command of the backend's own is over."""
        self.poll()
        self.drop_finished_transfers()
        return not self.events and not self._transfers

    def wait_for_every_queue(self) -> None:
        self.settle(self.join())

    def finish_transfers(self) -> None:
        """Wait even for the downloads that only a mapping has asked for."""
        for transfer in list(self._transfers):
            self.wait_for(transfer)

    def notice(self, queue: cl.CommandQueue) -> None:
        """Take in a queue of the context, ahead of any command that it could get."""
        if queue.int_ptr == self.main.int_ptr:
            return
        if queue_watch.queue_info(queue, cl.command_queue_info.PROPERTIES) & _ON_DEVICE:
            return
        with self.lock:
            other = self.others.get(queue.int_ptr)
            is_new = other is None or other.is_dropped
            other = other or OtherQueue(queue)
            other.add_holder(queue, self._dropped.append)
            if is_new and (earlier := self.event_for_new_queue()) is not None:
                other.hold(earlier)
            self.others[queue.int_ptr] = other
            self.may_have_other_queues = self.shares_buffers
            if self._dropped:
                self._review()

    def add(self, queue: cl.CommandQueue) -> None:
        """`notice` for a queue that the caller names, who is about to share buffers with it."""
        if not queue_watch.is_queue(queue):
            raise TypeError(f"queue must be a pyopencl.CommandQueue, not {queue!r}")
        if queue.context != self.context:
            raise ValueError("the queue belongs to another context than backend.context")
        with self.lock:
            self.share_buffers()
            self.notice(queue)
            if (other := self.others.get(queue.int_ptr)) is not None:
                other.is_named = True

    def share_buffers(self, refusal: type[AllocatorError] = AllocatorError) -> None:
        """A caller is about to get a buffer, which is safe only if we learn of every queue."""
        if not self.shares_buffers and (unheard := queue_watch.try_hook(self.main)):
            raise refusal(
                f"cannot share buffers with pyopencl {cl.VERSION_TEXT}: the backend isn't told of "
                f"{unheard}, so a command of yours could write into memory that has been reused. "
                "Use backend.kernel and map, or another version of pyopencl."
            )
        self.shares_buffers = True
        self.may_have_other_queues = bool(self.others)

    def has_other_queues(self) -> bool:
        if self._dropped:
            self._review()
        return self.may_have_other_queues

    def _review(self) -> None:
        """Forget each queue that its callers have dropped, once its work is over."""
        seen = len(self._dropped)
        is_settled = True
        for handle, other in list(self.others.items()):
            other.check_if_dropped()
            if other.is_dropped and self.has_ended(other.marker()):
                self.others.pop(handle, None)
            elif other.is_dropped:
                is_settled = False
        del self._dropped[: seen if is_settled else seen - 1]
        self.may_have_other_queues = self.shares_buffers and bool(self.others)

    def enqueue_marker(self, wait_for: list[cl.Event]) -> cl.Event:
        # On an in-order queue, even a marker with a wait list follows all earlier commands.
        marker = cl.enqueue_marker(self.main, wait_for=wait_for)
        self.flush()
        return marker

    def is_done(self, event: cl.Event) -> bool:
        status = event_status(event.int_ptr)
        if status < 0:
            # PoCL 3.1 still notifies it when the other commands that it waited for end.
            self._failed.add(cl.Event.from_int_ptr(event.int_ptr))
            raise KernelError(f"a command failed on the device ({status_name(status)}).")
        return status == 0

    def wait_for(self, event: cl.Event) -> None:
        was_done = self.is_done(event)
        if not was_done:
            self.flush()
            handle = cython.cast(cython.size_t, event.int_ptr)
            if pthread_self() != self._main_thread:  # where no signal handler ever runs
                poll_event(handle, self._polling_seconds)
            elif not poll_event(handle, self._main_polling_seconds):
                sleep_until_ended(handle)
        try:
            event.wait()
        except cl.Error as error:
            self.is_done(event)
            raise KernelError(f"waiting for the device failed ({error}).") from error
        if not was_done:  # Not every driver reports a failed command from the wait itself.
            self.is_done(event)

    def make_visible(self, event: cl.Event) -> int:
        """By the specification, asking for an event's status is no synchronisation point."""
        self.wait_quietly(event)
        return 0

    def mark_other_queues(self) -> list[cl.Event]:
        others = list(self.others.values()) if self.shares_buffers else []
        markers = [other.marker() for other in others]
        if any(other.is_dropped for other in others):
            self._dropped.append(None)
        return markers

    def hold_other_queues(self, event: cl.Event) -> None:
        for other in list(self.others.values()):
            other.hold(event)


def _is_inline(host: memoryview, overlaps_nothing: bool) -> bool:
    return overlaps_nothing or len(host) <= _MOST_INLINE_BYTES


def refusal(transfer: str, error: cl.Error) -> KernelError:
    """A driver may wait for earlier commands inside the call, and so report their failure there."""
    return KernelError(f"this {transfer}, or a command before it, failed on the device ({error}).")


def own_reference(buffer: Any) -> Any:
    """The same buffer, unaffected when its other holder releases it."""
    return cl.Buffer.from_int_ptr(buffer.int_ptr)


def poll_event(event: int, seconds: float) -> int:
    """Spin without the GIL, and tell whether the event ended in time. Lets Ctrl-C through."""
    deadline = now() + seconds
    while True:
        with cython.nogil:
            next_check = min(deadline, now() + _SIGNAL_CHECK_SECONDS)
            running = event_status(event) > 0
            while running and now() < next_check:
                sched_yield()  # The driver's own threads may need this core.
                running = event_status(event) > 0
        if not running or next_check == deadline:
            return not running
        PyErr_CheckSignals()


def sleep_until_ended(event: int) -> int:
    """For the main thread: nothing interrupts a wait inside the driver."""
    _set_event_callback(event, 0, _on_complete, cython.NULL)
    while True:
        seen = atomics.load(cython.address(_completions), atomics.ACQUIRE)
        if event_status(event) <= 0:
            return 0
        PyErr_CheckSignals()
        with cython.nogil:
            sleep_on(cython.address(_completions), seen, _SIGNAL_CHECK_SECONDS)


def _on_complete(event: int, status: int, unused: Any) -> None:
    """It runs on a driver's thread, perhaps while the process exits, so it is C alone."""
    atomics.add(cython.address(_completions), 1, atomics.RELEASE)
    wake_on(cython.address(_completions), 1)
