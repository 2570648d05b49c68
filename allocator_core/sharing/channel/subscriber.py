"""The reader's `receive`, and its chore, which reads the writer's letters and reconnects."""

import contextlib
import gc
import select
import sys
import threading
import time

from allocator_core.backends.base import Backend
from allocator_core.errors import AllocatorError, SharingError
from allocator_core.regions import lending
from allocator_core.regions.region import MemoryRegion
from allocator_core.sharing import backends
from allocator_core.sharing.channel import names
from allocator_core.sharing.channel.frames import Frame
from allocator_core.sharing.channel.garbage import GarbageWatch
from allocator_core.sharing.channel.letters import GREETING_SECONDS, Subject
from allocator_core.sharing.channel.mailbox import FrameWaiter, Hold
from allocator_core.sharing.channel.subscription import SharedBuffer, Subscription, Terms
from allocator_core.sharing.description import understand
from allocator_core.sharing.errors import EndOfStreamError, TimedOutError, as_sharing_error
from allocator_core.sharing.payload import are_descriptors_scarce
from allocator_core.sharing.sockets import poll
from allocator_core.system import background
from allocator_core.system.waiting import deadline_after
from allocator_core.tensors.info import TensorInfo

_ANSWER_SECONDS = 0.05  # for the writer's thread, however short the caller's timeout
_TICK_SECONDS = 0.25
_CAMERA_BUFFERS = 4  # Foreign memory may run out before the slots do.


class Subscriber:
    """Reads one writer, or with `reconnect` one after another. Any thread may call it."""

    def __init__(self, backend: Backend, terms: Terms) -> None:
        self._backend, self._terms = backend, terms
        self.waiter = FrameWaiter()
        self.waiter.watch(self.waiter.bell.number)
        self.info: TensorInfo | None = None
        self.owns_frames = False
        """Whether its frames are writable, and keep no descriptor."""
        # The one being read, and then its successors. It is replaced, and never changed.
        self._subscriptions: tuple[Subscription, ...] = ()
        self._joining: Subscription | None = None  # one whose writer has yet to answer
        self._failure: AllocatorError | None = None  # of the last try to reconnect
        self._garbage, self._reads_foreign = GarbageWatch(), False
        self.loops: list[None] = []
        """One item for each thread or task that waits for a frame."""
        self._has_finished = False  # It was closed with its work done.

    def join(self, deadline: float) -> bool:
        """Tell whether there was a writer to join. It has until `deadline`, or a second."""
        deadline = max(deadline, deadline_after(GREETING_SECONDS))
        while (joining := self._advance_join(False)) is not None:
            if not poll({joining.link.fileno(): select.POLLIN}, deadline):
                raise TimedOutError(f"the writer of {self._terms.name!r} didn't answer in time.")
        for subscription in self._subscriptions:
            # Memory that the backend can't take is refused before the first frame.
            for buffer in subscription.buffers.values():
                self._import(subscription, buffer)
        return bool(self._subscriptions)

    def _advance_join(self, is_returning: bool) -> Subscription | None:
        """Call the writer, or read its answer. Return the subscription while that is awaited."""
        with as_sharing_error("open a channel"):
            joining, self._joining = self._joining, None
            if joining is None:
                if (link := names.connect(self._terms.name)) is None:
                    return None
                joining = Subscription(link, self._terms, self.waiter.bell, is_returning)
                self.waiter.watch(link.fileno())
            try:
                joining.read_letters()
                self._joining = None if joining.is_welcome or joining.has_hung_up else joining
            finally:
                if joining.is_welcome:
                    # A writer that keeps restarting mustn't use up a busy reader's descriptors.
                    first, rest = self._subscriptions[:1], self._subscriptions[1:]
                    unread = [each for each in rest if each.inbox.frames_of_others()]
                    self._subscriptions, self._failure = (*first, *unread, joining), None
                    self._turn_to_first()
                elif self._joining is None:
                    self.waiter.unwatch(joining.link.fileno())
        return self._joining

    def start(self) -> None:
        background.add(self._tend, names.RETRY_SECONDS)

    def receive(self, timeout: float | None) -> Frame:
        waiter = self.waiter
        waiter.require_open()
        deadline = deadline_after(timeout)
        for subscription in self._subscriptions[:1]:
            # A reader that selects calls again only when there is a frame, so it acts sooner.
            if subscription.inbox.count_leases() > (not waiter.is_selected):
                self._make_room(subscription)
        self.loops.append(None)
        try:
            return self._wait_for_frame(deadline)
        finally:
            self.loops.pop()

    def _wait_for_frame(self, deadline: float) -> Frame:
        waiter, has_time, has_waited = self.waiter, True, False
        while True:
            if subscriptions := self._subscriptions:
                subscription = subscriptions[0]
                hold = subscription.inbox.take(subscription.buffers, len(self.loops))
                if hold is not None:
                    return self._frame_of(subscription, hold)
            if has_waited and self._look_again(deadline):
                continue
            if not has_time:
                raise TimedOutError(self._why_no_frame())
            until = deadline
            if not subscriptions or subscriptions[0].inbox.awaits_others:
                # Nothing signals a new writer, or another member's end.
                until = min(deadline, deadline_after(names.RETRY_SECONDS))
            has_time, has_waited = waiter.wait(until) or until < deadline, True

    def _frame_of(self, subscription: Subscription, hold: Hold) -> Frame:
        try:
            whole = hold.buffer.region or self._import(subscription, hold.buffer)
            info = understand(hold.description) if hold.description else subscription.info
            if info is None or (size := info.nbytes) > whole.size:
                raise SharingError(f"the writer put {info} in a buffer of {whole.size} bytes.")
            hold.size = size
            region = lending.lend(whole, hold, size, not self.owns_frames)
            frame = Frame(info, region, self._backend, hold.timestamp, hold.meta)
            frame.number, frame.missed = hold.number - 1, hold.missed
            self._reads_foreign = hold.is_foreign
            self.waiter.refresh()
            return frame
        except BaseException:
            if not self.waiter.is_closed:
                subscription.buffers[hold.buffer_id] = hold.buffer
            hold.put_back()  # The next call meets the frame again.
            raise

    def _import(self, subscription: Subscription, buffer: SharedBuffer) -> MemoryRegion:
        with self.waiter.lock:
            region = buffer.import_into(self._backend)
            is_hoarding = subscription.inbox.count_leases() > subscription.slots
            if self.owns_frames or (is_hoarding and are_descriptors_scarce(region)):
                lending.close_descriptor(region)
        return region

    def _look_again(self, deadline: float) -> bool:
        """No frame could be taken. Tell whether one may be now, or raise at the stream's end."""
        with self.waiter.lock:
            self.waiter.require_open()
            subjects = self._read_letters()
        self._act_on(subjects)
        with self.waiter.lock:
            if not self._subscriptions:
                failure, self._failure = self._failure, None
                self._turn_to_first()
                if failure is not None:
                    raise failure
                return False
            first = self._subscriptions[0]
            if not first.awaits_buffers():
                return self._move_on(first) if first.inbox.has_ended() else first.inbox.has_offer()
        if time.monotonic() > deadline + _ANSWER_SECONDS:
            raise TimedOutError("the writer sent no memory for a frame in the time allowed.")
        # In steps, as another thread may get the letter first.
        poll({first.link.fileno(): select.POLLIN}, deadline_after(0.001))
        return True

    def _move_on(self, first: Subscription) -> bool:
        """`_look_again` for a writer that has ended."""
        first.watch_others()
        if first.inbox.has_offer():
            return True
        first.inbox.mark_held()
        if first.inbox.awaits_others:
            self.waiter.refresh()
            return False
        first.forget_unneeded()
        reconnect, successors = self._terms.reconnect, self._subscriptions[1:]
        if first.inbox.is_finished() and not (reconnect == "always" or successors):
            raise EndOfStreamError("the writer has closed the channel.")
        if not reconnect:
            raise SharingError("the channel's writer failed or died before it closed.")
        self._subscriptions = successors
        self._turn_to_first()
        self.waiter.unwatch(first.link.fileno())
        first.close(True)
        return True

    def _turn_to_first(self) -> None:
        first = self._subscriptions[0] if self._subscriptions else None
        self.info = self.info if first is None else first.info
        self.waiter.turn_to(None if first is None else first.inbox, self._failure is not None)

    def _why_no_frame(self) -> str:
        for subscription in self._subscriptions[:1]:
            return (
                "no frame came in the time allowed. This reader holds "
                f"{subscription.inbox.count_leases()} of {subscription.slots} slots."
            )
        return "the writer is gone or has yet to start, and no other came in the time allowed."

    def _make_room(self, subscription: Subscription) -> None:
        """If the next frame would take the last slot, garbage may be holding the others."""
        inbox, slots = subscription.inbox, subscription.slots
        spare_slots = self._garbage.spare_slots
        if self._reads_foreign:
            slots, spare_slots = min(slots, _CAMERA_BUFFERS), 0
        if inbox.count_slots_held() + 1 >= slots and not inbox.exempt_oldest(spare_slots):
            self._garbage.collect(inbox.count_leases)

    def _read_letters(self) -> set[int]:
        """Also join each new writer at once, so that a busy reader loses least. Hold the lock."""
        subjects: set[int] = set()
        for subscription in self._subscriptions:
            subjects |= subscription.read_letters()
            if subscription.has_hung_up:
                self.waiter.unwatch(subscription.link.fileno())
            if subscription.inbox.awaits_others:
                subscription.watch_others()
        if self._terms.reconnect and all(each.has_hung_up for each in self._subscriptions):
            try:
                self._advance_join(True)
            except AllocatorError as error:
                self._failure = error
                self._turn_to_first()
        self.waiter.refresh()
        return subjects

    def _act_on(self, subjects: set[int]) -> None:
        """Users' code may run, so hold no lock."""
        if Subject.FORGET in subjects:
            backends.release_dropped(self._backend)
        # A program that turns the collector off has said where its finalisers may run.
        if Subject.STALLED in subjects and gc.isenabled():
            for subscription in self._subscriptions[-1:]:
                self._garbage.collect(subscription.inbox.count_leases, is_stalled=True)

    def _tend(self) -> float | None:
        """The background thread's chore, for a reader that is busy elsewhere."""
        if not self.waiter.is_closed:
            with contextlib.suppress(SharingError):  # `receive` reports a full descriptor table.
                self._act_on(self.waiter.try_with_lock(self._read_letters) or set())
        if self.waiter.is_closed:
            self._leave()  # A finaliser may have closed the reader during this call.
            return None
        return names.RETRY_SECONDS if self._terms.reconnect else _TICK_SECONDS

    def close(self, finished: bool) -> None:
        """Safe in a finaliser."""
        if self.waiter.is_inherited():
            return
        if finished and self._terms.group is not None:
            # A `finally` or an `atexit` handler may be closing a member whose frame is not done.
            finished = sys.exception() is None and threading.current_thread().is_alive()
        self._has_finished = finished
        self._leave()
        self.waiter.close()
        background.remove(self._tend)

    def finish_closing(self) -> None:
        """Another thread may have been joining a writer."""
        if not self.waiter.is_inherited():
            with self.waiter.lock:
                self._leave()

    def _leave(self) -> None:
        self._joining = None
        for subscription in self._subscriptions:
            subscription.close(self._has_finished)
