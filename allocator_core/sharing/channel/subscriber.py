"""The reader's `receive`, and its thread, which reads the writer's letters and reconnects."""

import contextlib
import gc
import select
import threading
import time

from allocator_core.backends.base import Backend
from allocator_core.errors import AllocatorError, SharingError
from allocator_core.regions import lending
from allocator_core.regions.region import MemoryRegion
from allocator_core.sharing import backends, forks
from allocator_core.sharing.channel import names
from allocator_core.sharing.channel.bells import Bell
from allocator_core.sharing.channel.frames import Frame
from allocator_core.sharing.channel.garbage import GarbageWatch
from allocator_core.sharing.channel.letters import Subject
from allocator_core.sharing.channel.mailbox import FrameWaiter
from allocator_core.sharing.channel.subscription import SharedBuffer, Subscription, Terms, subscribe
from allocator_core.sharing.description import understand
from allocator_core.sharing.errors import EndOfStreamError, TimedOutError, WriterLostError
from allocator_core.sharing.payload import are_descriptors_scarce
from allocator_core.sharing.sockets import poll
from allocator_core.system.waiting import deadline_after
from allocator_core.tensors.info import TensorInfo

_ANSWER_SECONDS = 0.05  # for the writer's thread, however short the caller's timeout
_CAMERA_BUFFERS = 4  # Foreign memory may run out before the slots do.


class Subscriber(forks.Inheritable):
    """Reads one writer, or with `reconnect` one after another. Any thread may call it."""

    def __init__(self, backend: Backend, terms: Terms) -> None:
        self._backend, self._terms = backend, terms
        self.waiter = FrameWaiter()
        self.info: TensorInfo | None = None
        self.owns_frames = False
        """Whether its frames are writable, and keep no descriptor."""
        # The one being read, and then its successors. It is replaced, and never changed.
        self._subscriptions: tuple[Subscription, ...] = ()
        self._failure: AllocatorError | None = None  # of the last try to reconnect
        self._garbage, self._reads_foreign = GarbageWatch(), False
        self._stop_bell = Bell()
        self._thread: threading.Thread | None = None
        forks.watch(self)

    def join(self, deadline: float) -> bool:
        """Try once to join a writer, and tell whether there was one."""
        subscription = subscribe(self._terms, self.waiter.bell, False, deadline)
        if subscription is not None:
            self._add(subscription)
            # Memory that the backend can't take is refused before the first frame.
            for buffer in subscription.buffers.values():
                self._import(subscription, buffer)
        return subscription is not None

    def start(self) -> None:
        thread = threading.Thread(None, self._follow, "allocator-core reader", daemon=True)
        thread.start()
        self._thread = thread

    def receive(self, timeout: float | None) -> Frame:
        waiter = self.waiter
        waiter.require_open()
        deadline = deadline_after(timeout)
        for subscription in self._subscriptions[:1]:
            # A reader that selects calls again only when there is a frame, so it acts sooner.
            if subscription.inbox.count_leases() > (not waiter.is_selected):
                self._make_room(subscription)
        has_time = True
        while True:
            subscriptions = self._subscriptions
            if not subscriptions:
                self._raise_failure()
            elif (frame := self._take(subscriptions[0])) is not None:
                waiter.refresh()
                return frame
            elif subscriptions[0].inbox.has_offer():
                self._wait_for_buffers(subscriptions[0], deadline)
                continue
            elif self._look_again(subscriptions[0], has_time):
                continue
            if not has_time:
                raise TimedOutError(self._why_no_frame())
            has_time = waiter.wait(deadline)

    def _take(self, subscription: Subscription) -> Frame | None:
        hold = subscription.inbox.take(subscription.buffers)
        if hold is None:
            return None
        try:
            whole = hold.buffer.region or self._import(subscription, hold.buffer)
            info = understand(hold.description) if hold.description else subscription.info
            if info is None or info.nbytes > whole.size:
                raise SharingError(f"the writer put {info} in a buffer of {whole.size} bytes.")
            hold.size = info.nbytes
            region = lending.lend(whole, hold, info.nbytes, not self.owns_frames)
            frame = Frame(info, region, self._backend, hold.timestamp, hold.meta)
            frame.number, frame.missed = hold.number - 1, hold.missed
            self._reads_foreign = hold.is_foreign
            return frame
        except BaseException:
            if not self.waiter.is_closed:
                subscription.buffers[hold.buffer_id] = hold.buffer
            hold.put_back()  # The next call meets the frame again.
            raise

    def _wait_for_buffers(self, subscription: Subscription, deadline: float) -> None:
        deadline = max(deadline, deadline_after(_ANSWER_SECONDS))
        while True:
            self.waiter.require_open()
            with self.waiter.lock:
                subscription.read_letters()
                if not subscription.awaits_buffers():
                    return
            if time.monotonic() > deadline:
                raise TimedOutError("the writer sent no memory for a frame in the time allowed.")
            # In steps, as the reader's thread may get the letter first.
            poll({subscription.link.fileno(): select.POLLIN}, deadline_after(0.001))

    def _import(self, subscription: Subscription, buffer: SharedBuffer) -> MemoryRegion:
        with self.waiter.lock:
            region = buffer.import_into(self._backend)
            is_hoarding = subscription.inbox.count_leases() > subscription.slots
            if self.owns_frames or (is_hoarding and are_descriptors_scarce(region)):
                lending.close_descriptor(region)
        return region

    def _look_again(self, subscription: Subscription, has_time: bool) -> bool:
        """No frame was on offer. Tell whether one may be now, or raise at the end of the stream."""
        inbox, waiter = subscription.inbox, self.waiter
        waiter.require_open()
        if inbox.redelivers:
            # Each member's loop holds its last frame, so enough members would take every slot.
            inbox.exempt_oldest(1)
        if not has_time:
            with waiter.lock, contextlib.suppress(SharingError):
                subscription.read_letters()
        if not inbox.has_ended():
            waiter.refresh()
            return False
        with waiter.lock:
            subscription.reclaim_from_dead()
            if inbox.has_offer() or subscription not in self._subscriptions:
                return True
            subscription.forget_unneeded()
            reconnect, successors = self._terms.reconnect, self._subscriptions[1:]
            if inbox.is_finished() and not (reconnect == "always" or successors):
                raise EndOfStreamError("the writer has closed the channel.")
            if not reconnect:
                raise WriterLostError("the channel's writer failed or died before it closed.")
            self._subscriptions = successors
            self._turn_to_first()
        subscription.close(True)
        return True

    def _turn_to_first(self) -> None:
        first = self._subscriptions[0] if self._subscriptions else None
        self.info = self.info if first is None else first.info
        self.waiter.turn_to(None if first is None else first.inbox, self._failure is not None)

    def _raise_failure(self) -> None:
        with self.waiter.lock:
            failure, self._failure = self._failure, None
            self._turn_to_first()
        if failure is not None:
            raise failure

    def _why_no_frame(self) -> str:
        for subscription in self._subscriptions[:1]:
            return (
                "no frame came in the time allowed. This reader holds "
                f"{subscription.inbox.count_leases()} of {subscription.slots} slots."
            )
        return "the writer is gone or has yet to start, and no other came in the time allowed."

    def _make_room(self, subscription: Subscription) -> None:
        """If the next frame would take the last slot, garbage may be holding the others."""
        inbox, slots, spare_slots = (
            subscription.inbox,
            subscription.slots,
            self._garbage.spare_slots,
        )
        if self._reads_foreign:
            slots, spare_slots = min(slots, _CAMERA_BUFFERS), 0
        if inbox.count_slots_held() + 1 >= slots and not inbox.exempt_oldest(spare_slots):
            self._garbage.collect(inbox.count_leases)

    def _add(self, subscription: Subscription) -> None:
        with self.waiter.lock:
            self._subscriptions, self._failure = (*self._subscriptions, subscription), None
            self._turn_to_first()

    def _follow(self) -> None:
        """The thread joins each new writer at once, so that a busy reader loses the least."""
        try:
            while not self.waiter.is_closed:
                newest = self._subscriptions[-1:]
                if newest and not newest[0].has_hung_up:
                    self._read_letters(newest[0])
                elif not self._terms.reconnect:
                    break
                else:
                    del newest
                    self._reconnect()
            self.waiter.refresh()
        finally:
            for subscription in self._subscriptions if self.waiter.is_closed else ():
                subscription.close(False)

    def _read_letters(self, subscription: Subscription) -> None:
        poll(dict.fromkeys([self._stop_bell.number, subscription.link.fileno()], select.POLLIN))
        try:
            with self.waiter.lock:
                subjects = subscription.read_letters()
        except SharingError:  # `receive` reports a full descriptor table.
            self._pause()
            return
        if subscription.has_hung_up:
            self.waiter.refresh()
        if Subject.FORGET in subjects or subscription.has_hung_up:
            backends.release_dropped(self._backend)
        # A program that turns the collector off has said where its finalisers may run.
        if Subject.STALLED in subjects and gc.isenabled():
            self._garbage.collect(subscription.inbox.count_leases, is_stalled=True)

    def _reconnect(self) -> None:
        try:
            if (subscription := subscribe(self._terms, self.waiter.bell, True, 0)) is not None:
                self._add(subscription)
                return
        except TimedOutError:
            pass
        except AllocatorError as error:
            with self.waiter.lock:
                self._failure = error
                self._turn_to_first()
        self._pause()

    def _pause(self) -> None:
        poll({self._stop_bell.number: select.POLLIN}, deadline_after(names.RETRY_SECONDS))

    def close(self, finished: bool, wait: bool) -> None:
        """A finaliser passes no `wait`."""
        if self.waiter.is_inherited():
            return
        for subscription in self._subscriptions:
            subscription.inbox.close(finished)
        self.waiter.close()
        self._stop_bell.ring()
        can_wait = not self.waiter.lock.is_mine() and self._thread is not threading.current_thread()
        if wait and can_wait and self._thread is not None:
            self._thread.join()
        for subscription in self._subscriptions:
            subscription.close(finished)

    def retire_held(self) -> None:
        for subscription in () if self.waiter.is_inherited() else self._subscriptions:
            subscription.inbox.retire_held()

    def disown(self) -> None:
        for subscription in self._subscriptions:
            subscription.disown()
