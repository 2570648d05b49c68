# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""Lends a writer its frames, and hands them to the readers."""

from __future__ import annotations

import os
import select
from typing import TYPE_CHECKING, Any

import cython
from cython.cimports.allocator_core.sharing.layout import NEXT

from allocator_core.contract import MemorySource
from allocator_core.errors import KernelError, OutOfMemoryError
from allocator_core.sharing import forks, regions, seals
from allocator_core.sharing.description import describe
from allocator_core.sharing.diversion import Diversion
from allocator_core.sharing.errors import TimedOutError
from allocator_core.sharing.frames import Frame, checked_note, encode_meta
from allocator_core.sharing.regions import FrameLease
from allocator_core.sharing.sweeping import Sweeping
from allocator_core.system import host
from allocator_core.system.arguments import whole_number
from allocator_core.system.interrupts import uninterrupted

if not cython.compiled:  # the .pxd imports these
    from allocator_core.backends.base import Backend
    from allocator_core.regions.region import MemoryRegion
    from allocator_core.sharing.announcements import Outbox
    from allocator_core.sharing.buffers import Buffer, Buffers
    from allocator_core.sharing.parties import lock_end, notice_any_fork, unlock_end
    from allocator_core.sharing.regions import (
        finish_writes,
        forbid_writes,
        has_arrays,
        has_parts,
        lease_of,
        lend,
        lock_backend,
        revoke,
        unlock_backend,
        unmap,
    )
    from allocator_core.sharing.ring import Peer, WritingEnd
    from allocator_core.system.waiting import deadline_after, nanoseconds
    from allocator_core.tensors.info import TensorInfo

    NO_GIL = False

_NO_IMPORTS = cython.declare(object, MemorySource.Undefined)
_FRAME = cython.declare(type, Frame)


@cython.no_gc
@cython.cclass
class Loan(FrameLease):
    """The lease of a borrowed frame."""

    if TYPE_CHECKING:
        publisher: Publisher
        buffer: Buffer
        description: bytes
        serial: int
        has_slot: bool

    def before_export(self) -> None:
        lock_end(self.publisher.end)
        self.buffer.is_retired = True
        unlock_end(self.publisher.end)

    def __dealloc__(self) -> None:
        if self.buffer is not None:
            notice_any_fork(self.publisher.end)
            self.publisher.take_back(self.buffer, self.has_slot)


@cython.no_gc
@cython.cclass
class Publisher:
    """It lasts as long as the channel or any of its frames. Its end's lock guards it."""

    def __init__(
        self, backend: Backend, end: WritingEnd, info: TensorInfo | None, trusts_readers: bool
    ) -> None:
        self.end, self.info = end, info
        self.is_sealed = not trusts_readers
        self.buffers = Buffers(backend, end, self.end.slots, self.is_sealed)
        self.outboxes: list[Outbox] = []  # replaced, and never changed
        self.audience = 0  # rises with each reader that joins
        # The last frame's. An empty description stands for the channel's own.
        self.last_info, self.last_description, self.serial = info, b"", 0
        self.last_size = 0 if info is None else info.nbytes
        self.is_swept = False  # The pool has a sweep ahead of it.
        if not seals.forbid_writing(self.end.own.descriptor):
            raise OSError("this kernel can't seal memory against writing, as Linux 5.1 can")
        try:
            if info is not None:
                self.buffers.reserve(info.nbytes, self.end.slots)
            else:
                # An unfit allocator is refused at once.
                self.take_back(self.buffers.take(0), False)
                self.buffers.expire(True)
        except BaseException:
            self.buffers.close()
            raise
        self.sweeping: Any = Sweeping(backend, self)
        forks.watch(self)

    def borrow(self, timeout: float | None, info: TensorInfo) -> Frame:
        self.end.require_open()
        deadline = deadline_after(timeout)
        loan: Any = Loan.__new__(Loan)
        self._describe(loan, info)
        slots = self.end.slots
        while loan.buffer is None:
            while not self._claim(slots):
                if not self.end.wait(NEXT, slots, deadline):
                    raise TimedOutError(self._why_no_slot())
                self.end.require_open()
            try:
                buffer = self.buffers.take(loan.extent)
            except BaseException as error:
                lock_end(self.end)
                self.end.unclaim()
                slots = self.end.borrowed + self.end.occupied
                unlock_end(self.end)
                if not isinstance(error, OutOfMemoryError) or not self._will_return(loan.extent):
                    raise
            else:
                loan.publisher, loan.buffer = self, buffer
        lock_end(self.end)
        buffer.is_lent = loan.has_slot = True
        backend, sweeping = self.buffers.backend, None
        if not (buffer.is_reserved or self.is_swept):
            self.is_swept, sweeping = True, self.sweeping
        unlock_end(self.end)
        if backend is None:
            self.end.require_open()
        if sweeping is not None:
            sweeping.plan()
        frame: Frame = _FRAME.__new__(_FRAME)
        frame.info, frame._backend, frame._flags = info, backend, _NO_IMPORTS
        frame._parts = frame.parent = frame.number = frame.timestamp = frame._meta = None
        frame.missed = 0
        frame._region = lend(MemoryRegion.__new__(MemoryRegion), buffer.region, loan, False)
        return frame

    def _describe(self, loan: Loan, info: TensorInfo) -> int:
        lock_end(self.end)
        is_known = info is self.last_info
        loan.extent, loan.serial = self.last_size, self.serial
        loan.description = self.last_description
        unlock_end(self.end)
        if not is_known:
            loan.description = (
                b"" if info is self.info else checked_note(describe(info), "a TensorInfo")
            )
            loan.extent = size = info.nbytes
            lock_end(self.end)
            _dropped, self.last_info = self.last_info, info
            self.last_size, self.last_description = size, loan.description
            self.serial += 1
            loan.serial = self.serial
            unlock_end(self.end)
        return 0

    def _claim(self, slots: int) -> bool:
        """Take a slot, and make the buffers that came back with it idle."""
        lock_end(self.end)
        try:
            has_slot = self.end.claim(slots)
            if has_slot:
                self._collect()
            return has_slot
        finally:
            self.buffers.unlock(False)

    def _will_return(self, size: int) -> bool:
        """Whether readers will soon give back memory. One that waits may keep its last frame."""
        buffer = cython.declare(Buffer)
        if not regions.could_allocate(self.buffers.open_backend(), size):
            return False
        lock_end(self.end)
        try:
            for buffer in self.end.in_flight if self.end.occupied else ():
                is_unread = buffer.is_offered and buffer.number > self.end.slowest
                if is_unread or (buffer.is_reserved and buffer.capacity >= size):
                    return True
            return False
        finally:
            unlock_end(self.end)

    def _why_no_slot(self) -> str:
        end = self.end
        if (present := end.count_readers()) < end.min_readers:
            return (
                f"{present} of the {end.min_readers} readers that min_readers asks for came "
                "in the time allowed."
            )
        return f"no slot of {end.slots} came free in the time allowed: {self.occupants()}."

    def occupants(self) -> str:
        found, (readers, borrowed) = [], self.end.occupants()
        for process, held, unread in readers:
            who = f"process {process}" if process else "another container"
            found.append(f"a reader in {who} holds {held} and has {unread} unread")
        if borrowed:
            found.append(f"the writer, process {os.getpid()}, has borrowed {borrowed}")
        return "; ".join(found) or "they have come free since"

    def _collect(self) -> int:
        """Hold the lock until `Buffers.unlock`."""
        buffer, self.end.returned = self.end.returned, None
        while buffer is not None:
            following, buffer.next_returned = buffer.next_returned, None
            buffer.is_published = False
            if not buffer.is_lent:
                self.buffers.put(buffer)
            buffer = following
        return 0

    def take_back(self, buffer: Buffer, has_slot: bool) -> int:
        """A finaliser's call. Whoever has the buffer next waits for this frame's commands."""
        lock_end(self.end)
        try:
            buffer.is_lent = False
            if not buffer.is_published:
                self.buffers.put(buffer)
            if has_slot:
                self.end.unclaim()
        finally:
            self.buffers.unlock(False)
        return 0

    def publish(self, frame: Frame, meta: object, timestamp: int | None) -> None:
        self.end.require_open()
        if not isinstance(frame, _FRAME):
            raise TypeError(f"publish takes a frame from borrow(), not {frame!r}")
        region: Any = frame._region
        lease = lease_of(region)
        if type(lease) is not Loan or cython.cast(Loan, lease).publisher is not self:
            raise ValueError("this frame wasn't borrowed from this channel")
        loan = lease
        moment = 0 if timestamp is None else _checked_timestamp(timestamp)
        encoded = b"" if meta is None else encode_meta(meta)
        self._finish(region, loan)
        lock_backend(region)  # It keeps other threads from mapping, freeing or publishing it.
        try:
            if NO_GIL:
                self._finish(region, loan)  # The long wait was without the lock.
            number = self._hand_over(
                region, loan, encoded, cython.address(moment), timestamp is None
            )
        finally:
            unlock_backend(region)
        frame.number, frame.timestamp = number - 1, moment
        if encoded:
            frame._meta = encoded

    def _finish(self, region: MemoryRegion, loan: Loan) -> int:
        try:
            unmap(region)
            finish_writes(region)
        except KernelError:
            loan.before_export()  # It retires the buffer, or the next frame in it would be blamed.
            raise
        return 0

    def _hand_over(
        self, region: MemoryRegion, loan: Loan, meta: bytes, moment: Any, stamps: bool
    ) -> int:
        """Return the frame's number. Hold the backend's lock."""
        buffer, number = loan.buffer, 0
        self._prepare_for_readers(buffer, loan.extent)
        lock_end(self.end)
        is_inherited = buffer.is_inherited
        unlock_end(self.end)
        try:
            if is_inherited or has_arrays(region):
                buffer = self._cut_loose(region, buffer, is_inherited)
            while True:
                region.require_live()  # Another thread may have come first while those waited.
                lock_end(self.end)
                if buffer.audience == self.audience and not self.end.closed:
                    loan.has_slot, buffer.is_published = False, True
                    if stamps:
                        moment[0] = nanoseconds()
                    number = self.end.publish(
                        buffer, moment[0], loan.serial, loan.description, meta
                    )
                unlock_end(self.end)
                if number:
                    break
                self.end.require_open()
                self._prepare_for_readers(buffer, loan.extent)
        except BaseException:
            if buffer is not loan.buffer:
                self.take_back(buffer, False)
            elif loan.has_slot:
                buffer.end_diversion()
            raise
        revoke(region)
        if has_parts(loan.buffer.region):
            loan.buffer.guard = forbid_writes(loan.buffer.region)
        return number

    def _cut_loose(self, region: MemoryRegion, buffer: Buffer, is_inherited: bool) -> Buffer:
        """Return a buffer with the frame's bytes, which no array of the writer's can change."""
        if not is_inherited and self._can_divert(buffer):
            # Two threads may be publishing it, and a second `begin` would lose the shared mapping.
            with region.manager.timeline.lock, uninterrupted:
                if not buffer.is_diverted:
                    diversion = buffer.diversion or Diversion(buffer.stored, buffer.descriptor)
                    buffer.diversion, buffer.is_diverted = diversion, diversion.begin()
            if buffer.is_diverted:
                return buffer
        why = "that a forked child has" if is_inherited else "whose arrays are still alive"
        regions.count_copy(region, region.size, f"to publish a frame {why}")
        copy = self.buffers.take(region.size)
        try:
            with (
                region.subregion(0, region.size).map("r") as source,
                copy.region.subregion(0, region.size).map("discard") as target,
            ):
                target[:] = source
        except BaseException:
            self.take_back(copy, False)
            raise
        return copy

    def _outboxes(self) -> list[Outbox]:
        lock_end(self.end)
        outboxes = self.outboxes
        unlock_end(self.end)
        return outboxes

    def _can_divert(self, buffer: Buffer) -> bool:
        # A trusted reader in this process may be using the writer's own mapping.
        for outbox in () if self.is_sealed else self._outboxes():
            if outbox.peer.process == os.getpid():
                return False
        return not host.is_dma_buf(buffer.descriptor)

    def _prepare_for_readers(self, buffer: Buffer, size: int) -> int:
        """It has work to do for the first frame in a buffer since a reader joined."""
        lock_end(self.end)
        audience = self.audience
        unlock_end(self.end)
        if buffer.audience == audience:
            return 0
        if buffer.filled > size and not buffer.is_diverted:
            # The newcomers weren't meant to see what is left of larger frames.
            with buffer.region.subregion(size, buffer.filled - size).map("discard") as rest:
                rest.fill(0)
            buffer.filled = size
        for outbox in self._outboxes():
            outbox.offer(buffer, self.buffers.by_id)
        buffer.audience = audience
        return 0

    def admit(self, outbox: Outbox, is_latest: bool) -> None:
        peer = cython.cast(Peer, outbox.peer)
        outbox.is_admitted = True
        lock_end(self.end)
        try:
            self.outboxes = [*self.outboxes, outbox]
            self.audience += 1
            self.end.admit(peer, is_latest)
        finally:
            unlock_end(self.end)
        self.end.note_change()
        self._announce_unread(outbox)
        with self.buffers.announcing:
            for buffer in list(self.buffers.by_id.values()):
                if buffer.is_reserved and not outbox.knows(buffer):
                    outbox.announce(buffer)

    def _announce_unread(self, outbox: Outbox) -> None:
        with self.buffers.announcing:
            for buffer in self.end.unread_by(outbox.peer):
                if not outbox.knows(buffer):
                    outbox.announce(buffer)

    def announce(self, outbox: Outbox, id: int) -> None:
        with self.buffers.announcing:
            if (buffer := self.buffers.by_id.get(id)) is not None:
                outbox.announce(buffer)

    def dismiss(self, outbox: Outbox) -> None:
        self.end.dismiss(outbox.peer)
        lock_end(self.end)
        try:
            self.outboxes = [other for other in self.outboxes if other is not outbox]
        finally:
            unlock_end(self.end)

    def give_back(self, everything: bool) -> bool:
        """Free the spare buffers that are idle, or were at the last call. Tell if any are left."""
        lock_end(self.end)
        try:
            if not self.end.closed:
                self.end.sweep()
                self._collect()
            self.is_swept = False  # A `borrow` that comes in meanwhile plans the next sweep itself.
        finally:
            self.buffers.unlock(True)
        return self.buffers.expire(everything)

    def watch(self, selector: select.epoll) -> None:
        self.end.watch(selector)

    def retire_held(self) -> None:
        self.buffers.retire_held()

    def disown(self) -> None:
        self.end.disown()

    def close(self, finished: bool, wait: bool) -> None:
        outboxes: list[Outbox] = []
        try:
            for outbox in () if self.end.is_closed() else self._outboxes():
                self._announce_unread(outbox)
        finally:
            self.end.close(finished)
            self.buffers.close()
            lock_end(self.end)
            outboxes, self.outboxes = self.outboxes, outboxes
            sweeping, self.sweeping = self.sweeping, None
            unlock_end(self.end)
            if sweeping is not None:
                sweeping.close()


def _checked_timestamp(timestamp: Any) -> int:
    value = timestamp if type(timestamp) is int else whole_number(timestamp, "timestamp")
    try:
        return cython.cast(cython.Py_ssize_t, value)  # type: ignore[no-any-return]
    except OverflowError:
        raise ValueError(f"timestamp must fit 64 bits with a sign, and is {value}") from None
