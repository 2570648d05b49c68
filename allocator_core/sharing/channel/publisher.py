"""The writer's calls: `borrow`, `publish`, and its other waits."""

import functools
import os
import time
from collections.abc import Callable

from allocator_core.backends.base import Backend
from allocator_core.errors import KernelError, OutOfMemoryError, RegionFreedError
from allocator_core.regions import lending
from allocator_core.regions.region import MemoryRegion
from allocator_core.sharing import backends, forks
from allocator_core.sharing.channel.buffers import Buffers, OwnBuffer
from allocator_core.sharing.channel.dispatch import Borrowing, Dispatcher
from allocator_core.sharing.channel.foreign import ForeignBuffer, ForeignBuffers
from allocator_core.sharing.channel.frames import Frame, checked_note, encode_meta, encoded_meta_of
from allocator_core.sharing.channel.garbage import GarbageWatch
from allocator_core.sharing.channel.letters import ReaderLinks
from allocator_core.sharing.channel.mailbox import Hold
from allocator_core.sharing.description import describe
from allocator_core.sharing.errors import TimedOutError, as_sharing_error
from allocator_core.sharing.payload import Payload
from allocator_core.system.arguments import whole_number
from allocator_core.system.waiting import deadline_after
from allocator_core.tensors.info import TensorInfo
from allocator_core.tensors.tensor import Tensor

_SHORTEST_NAP_SECONDS, _LONGEST_NAP_SECONDS = 1e-5, 0.02


class Publisher(forks.Inheritable):
    """Any number of threads may call it. `Server` does the rest of a writer's work."""

    def __init__(
        self, backend: Backend, dispatcher: Dispatcher, info: TensorInfo | None, is_trusting: bool
    ) -> None:
        self.backend, self.dispatcher, self.info = backend, dispatcher, info
        self._is_sealed = not is_trusting
        self.links = ReaderLinks()
        dispatcher.announce_buffer = self.links.announce
        self.buffers = Buffers(backend, dispatcher, self.links, self._is_sealed)
        self.foreign = ForeignBuffers(dispatcher, self.links, self._is_sealed)
        self.has_waited = False
        """Whether any thread has been in `wait_until` since the server cleared this."""
        self._garbage = GarbageWatch()
        self._last_described: tuple[TensorInfo | None, bytes] = None, b""
        forks.watch(self)

    def borrow(self, timeout: float | None, info: TensorInfo) -> Frame:
        self.dispatcher.require_open()
        if info is not self.info:
            self._describe(info)
        size = info.nbytes
        lease, buffer = self._take_slot_and_buffer(size, deadline_after(timeout))
        return Frame(info, lending.lend(buffer.region, lease, size, False), self.backend)

    def _take_slot_and_buffer(self, size: int, deadline: float) -> tuple[Borrowing, OwnBuffer]:
        while True:
            lease = self.dispatcher.borrow() or self._wait_for_slot(deadline)
            try:
                if self.dispatcher.count_leases() > self.dispatcher.slots + 1:
                    self.collect_garbage()  # The arrays of published frames keep their buffers.
                return lease, self.buffers.take(lease, size)
            except BaseException as error:
                lease.end()
                if not isinstance(error, OutOfMemoryError):
                    raise
                if not self._wait_for_memory(size, deadline):
                    raise

    def _wait_for_slot(self, deadline: float) -> Borrowing:
        dispatcher = self.dispatcher
        with dispatcher.lock:
            has_borrowed = dispatcher.borrowed > 0
        if has_borrowed:
            self.collect_garbage()
        while (lease := dispatcher.borrow()) is None:
            if not dispatcher.wait(deadline):
                raise TimedOutError(self._why_no_slot())
        return lease

    def _wait_for_memory(self, size: int, deadline: float) -> bool:
        """False if readers won't give any back. One that waits may keep its last frame."""
        dispatcher, has_idle = self.dispatcher, functools.partial(self.buffers.has_idle, size)
        if not backends.could_allocate(self.backend, size):
            return False
        with dispatcher.lock:
            dispatcher.settle()
            occupied = dispatcher.occupied
            fits = any(each.is_reserved and each.size >= size for each in self.buffers.all)
            is_held = occupied or dispatcher.let_off
            if not is_held or not (fits or (occupied and self.has_unread())):
                return False
        if not self.wait_until(lambda: dispatcher.occupied < occupied or has_idle(), deadline):
            raise TimedOutError(f"no memory came free in the time allowed: {self.occupants()}.")
        return True

    def publish(
        self, tensor: Tensor, meta: object, timestamp: int | None, timeout: float | None
    ) -> None:
        self.dispatcher.require_open()
        if not isinstance(tensor, Tensor):
            raise TypeError(
                f"publish takes a Tensor, not {type(tensor).__name__}. "
                "Borrow a frame, and put an array in it with copy_from."
            )
        deadline = deadline_after(timeout)
        region = tensor.region
        lease = lending.lease_of(region)
        encoded = encoded_meta_of(tensor) if meta is None else encode_meta(meta)
        if timestamp is None and isinstance(tensor, Frame):
            timestamp = tensor.timestamp
        if timestamp is not None:
            timestamp = _checked_timestamp(timestamp)
        is_own = type(lease) is Borrowing and lease.dispatcher is self.dispatcher
        if is_own and isinstance(tensor, Frame):
            return self._publish_borrowed(tensor, region, lease, encoded, timestamp)
        with as_sharing_error("publish this tensor"):
            return self._publish_other(tensor, lease, encoded, timestamp, deadline)

    def _publish_borrowed(
        self,
        frame: Frame,
        region: MemoryRegion,
        lease: Borrowing,
        meta: bytes,
        timestamp: int | None,
    ) -> None:
        buffer, shown = lease.posting.buffer, lease
        description = b"" if frame.info is self.info else self._describe(frame.info)
        is_anothers = False
        try:
            if is_anothers := not lease.set_publishing(True):
                raise RegionFreedError(
                    "this frame has been published, and is no longer the writer's."
                )
            region.unmap()
            buffer.frozen = lending.freeze(buffer.region)
            has_arrays = buffer.has_arrays()
            if buffer.is_inherited:
                shown = self._copy(frame, "to publish a frame that a forked child has")
            elif has_arrays and not self._divert(buffer):
                shown = self._copy(frame, "to publish a frame whose arrays are still alive")
            self.dispatcher.post(lease, shown, shown, (description, meta, timestamp))
        except BaseException as error:
            if isinstance(error, KernelError):
                buffer.retire()  # or the next frame in it would be blamed
            if lease.posting.has_slot and not is_anothers:
                buffer.thaw()
                lease.set_publishing(False)
            raise
        frame.number, frame.timestamp = shown.posting.number - 1, shown.posting.timestamp
        frame._meta = meta
        region.free()
        if not has_arrays and lending.has_parts(buffer.region):
            self._divert(buffer)  # A sub-tensor can still give a read-only array.

    def _divert(self, buffer: OwnBuffer) -> bool:
        # A trusted reader in this process may be using the writer's own mapping.
        if not self._is_sealed and any(link.process == os.getpid() for link in self.links[:]):
            return False
        return buffer.divert()

    def _copy(self, tensor: Tensor, cause: str) -> Borrowing:
        """A lease, with no slot, of a buffer that has all of the tensor's bytes."""
        size = tensor.info.nbytes
        with self.dispatcher.lock:
            lease = self.dispatcher.new_lease(False)
        self._fill(self.buffers.take(lease, size), Payload(tensor.region.subregion(0, size)), cause)
        return lease

    def _fill(self, buffer: OwnBuffer, payload: Payload, cause: str) -> None:
        with (
            payload.contents(cause) as contents,
            buffer.region.subregion(0, payload.size).map("discard") as target,
        ):
            target[:] = contents
        lending.finish_writes(buffer.region)

    def _publish_other(
        self, tensor: Tensor, owner: object, meta: bytes, timestamp: int | None, deadline: float
    ) -> None:
        lease = self.dispatcher.borrow() or self._wait_for_slot(deadline)
        try:
            hold = owner if isinstance(owner, Hold) else None
            # Another writer's unpublished frame may yet change.
            if not isinstance(owner, Borrowing) and self.foreign.take(lease, tensor, hold):
                description, for_latest = self._describe(tensor.info), lease
                if self._would_starve_owner(lease.posting.buffer, tensor, hold):
                    for_latest = self._copy(tensor, "for `latest` readers that hold many frames")
            else:
                lease.end()
                payload = Payload(tensor)
                description = self._describe(payload.info or tensor.info)
                lease, buffer = self._take_slot_and_buffer(payload.size, deadline)
                self._fill(buffer, payload, "to publish it, as readers can't have its descriptor")
                for_latest = lease
            self.dispatcher.post(lease, lease, for_latest, (description, meta, timestamp))
        finally:
            lease.end()
            self.dispatcher.count_readers()  # It notices a frame that no reader got.

    def _would_starve_owner(self, buffer: ForeignBuffer, tensor: Tensor, hold: Hold | None) -> bool:
        """`latest` readers may keep frames for good, so they get at most half the owner's."""
        if not self.dispatcher.withdraw_from_latest():
            return False
        # The owner's frames may go to other channels too.
        held = {
            each.file.st_ino
            for writer in forks.watched()
            if type(writer) is Publisher and not writer.dispatcher.is_inherited()
            for each in writer.dispatcher.foreign_with_latest()
        }
        held &= {each.file.st_ino for each in self.foreign.all[:]}
        supply = self.dispatcher.slots if hold is None else hold.buffer.slots
        # The owner needs a buffer to go on with, and a relay's loop holds another.
        needed = 1 + (hold is not None)
        most = min((min(supply, self.dispatcher.slots) + 1) // 2, supply - needed)
        if tensor.region.imported if hold is None else hold.is_foreign:
            # A camera has only the buffers that it has shown. Each other reader's loop holds one.
            with self.dispatcher.lock:
                needed += self.dispatcher.count_most_members()
                most = min(most, len(self.foreign.all) - needed)
        return len(held | {buffer.file.st_ino}) > most

    def _describe(self, info: TensorInfo) -> bytes:
        last = self._last_described
        if info is not last[0]:
            last = self._last_described = info, checked_note(describe(info), "a TensorInfo")
        return last[1]

    def wait_until(self, condition: Callable[[], object], deadline: float) -> bool:
        """Tell whether `condition`, which is called under the lock, came true in time."""
        started = time.monotonic()
        while True:
            self.dispatcher.require_open()
            with self.dispatcher.lock:
                self.dispatcher.settle()
                if condition():
                    return True
            if (now := time.monotonic()) >= deadline:
                return False
            self.has_waited = True
            # A nap adds about 3% to the wait. gevent patches this sleep.
            nap = min((now - started) / 32, _LONGEST_NAP_SECONDS, deadline - now)
            time.sleep(max(nap, _SHORTEST_NAP_SECONDS))

    def has_unread(self) -> bool:
        """Whether any frame that takes a slot is yet to be read. Hold the lock."""
        return any(group.unread() for group in self.dispatcher.groups if not group.is_latest)

    def collect_garbage(self, is_stalled: bool = False) -> None:
        self._garbage.collect(self.dispatcher.count_leases, is_stalled)

    def _why_no_slot(self) -> str:
        dispatcher = self.dispatcher
        if (present := dispatcher.count_readers()) < dispatcher.min_readers:
            return (
                f"{present} of the {dispatcher.min_readers} readers that min_readers asks for came "
                "in the time allowed."
            )
        return f"no slot of {dispatcher.slots} came free in the time allowed: {self.occupants()}."

    def occupants(self) -> str:
        found = []
        with self.dispatcher.lock:
            for link in self.links:
                if link.group is not None and not link.group.is_latest:
                    held, unread = link.group.count_held(link.member), len(link.group.unread())
                    who = f"process {link.process}" if link.process else "another container"
                    if held or unread:
                        found.append(f"a reader in {who} holds {held} and has {unread} unread")
            if borrowed := self.dispatcher.borrowed:
                found.append(f"the writer, process {os.getpid()}, has borrowed {borrowed}")
        return "; ".join(found) or "they have come free since"

    def retire_held(self) -> None:
        self.buffers.retire_lent()

    def disown(self) -> None:
        self.foreign.disown()
        self.buffers.all = []
        self.dispatcher.groups.clear()


def _checked_timestamp(timestamp: int) -> int:
    value = timestamp if type(timestamp) is int else whole_number(timestamp, "timestamp")
    if not -(1 << 63) <= value < 1 << 63:
        raise ValueError(f"timestamp must fit 64 bits with a sign, and is {value}")
    return value
