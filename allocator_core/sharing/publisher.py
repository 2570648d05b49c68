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
    from allocator_core.sharing.regions import (
        finish_writes,
        forbid_writes,
        has_parts,
        has_writable_views,
        lease_of,
        lend,
        revoke,
        unmap,
    )
    from allocator_core.sharing.ring import WritingEnd
    from allocator_core.system.clock import nanoseconds
    from allocator_core.system.waiting import deadline_after
    from allocator_core.tensors.info import TensorInfo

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
        self.buffer.is_retired = True

    def __dealloc__(self) -> None:
        if self.buffer is not None:
            self.publisher.take_back(self.buffer, self.has_slot)


@cython.no_gc
@cython.cclass
class Publisher:
    """It lasts as long as the channel or any of its frames."""

    def __init__(
        self, backend: Backend, end: WritingEnd, info: TensorInfo | None, trusts_readers: bool
    ) -> None:
        self.backend: Any = backend
        self.end, self.info = end, info
        self.is_sealed = not trusts_readers
        self.buffers = Buffers(backend, end, self.end.slots, self.is_sealed)
        self.outboxes: list[Outbox] = []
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
                self.buffers.put(self.buffers.take(0))  # An unfit allocator is refused at once.
                self.buffers.expire(True)
        except BaseException:
            self.buffers.close()
            raise
        self.sweeping: Any = Sweeping(backend, self)
        forks.watch(self)

    def borrow(self, timeout: float | None, info: TensorInfo) -> Frame:
        self.end.require_open()
        deadline = deadline_after(timeout)
        if info is not self.last_info:
            self._describe(info)
        loan: Any = Loan.__new__(Loan)
        loan.counts_views = True
        loan.extent, loan.description, loan.serial = (
            self.last_size,
            self.last_description,
            self.serial,
        )
        slots = self.end.slots
        while loan.buffer is None:
            while not self.end.claim(slots):
                if not self.end.wait(NEXT, slots, deadline):
                    raise TimedOutError(self._why_no_slot())
                self.end.require_open()
            try:
                self._collect()
                buffer = self.buffers.take(loan.extent)
                buffer.is_lent = loan.has_slot = True
                loan.publisher, loan.buffer = self, buffer
            except BaseException as error:
                self.end.unclaim()
                if not isinstance(error, OutOfMemoryError) or not self._will_return(loan.extent):
                    raise
                slots = self.end.borrowed + self.end.occupied
        if not (buffer.is_reserved or self.is_swept):
            self.is_swept = True
            self.sweeping.plan()
        frame: Frame = _FRAME.__new__(_FRAME)
        frame.info, frame._backend, frame._flags = info, self.backend, _NO_IMPORTS
        frame._parts = frame.parent = frame.number = frame.timestamp = frame._meta = None
        frame.missed = 0
        frame._region = lend(MemoryRegion.__new__(MemoryRegion), buffer.region, loan, False)
        return frame

    def _describe(self, info: TensorInfo) -> None:
        description = b"" if info is self.info else checked_note(describe(info), "a TensorInfo")
        self.last_size = info.nbytes
        self.last_info, self.last_description = info, description
        self.serial += 1

    def _will_return(self, size: int) -> bool:
        """Whether readers will soon give back memory. One that waits may keep its last frame."""
        buffer = cython.declare(Buffer)
        if not self.end.occupied or not regions.could_allocate(self.backend, size):
            return False
        for buffer in self.end.in_flight:
            is_unread = buffer.is_offered and buffer.number > self.end.slowest
            if is_unread or (buffer.is_reserved and buffer.capacity >= size):
                return True
        return False

    def _why_no_slot(self) -> str:
        end = self.end
        if end.present < end.min_readers:
            return (
                f"{end.present} of the {end.min_readers} readers that min_readers asks for came "
                "in the time allowed."
            )
        return f"no slot of {end.slots} came free in the time allowed: {self.occupants()}."

    def occupants(self) -> str:
        found = []
        for process, held, unread in self.end.occupants():
            who = f"process {process}" if process else "another container"
            found.append(f"a reader in {who} holds {held} and has {unread} unread")
        if self.end.borrowed:
            found.append(f"the writer, process {os.getpid()}, has borrowed {self.end.borrowed}")
        return "; ".join(found) or "they have come free since"

    def _collect(self) -> int:
        # All at once, as freeing a buffer lets other threads in.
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
        buffer.is_lent = False
        if not buffer.is_published:
            self.buffers.put(buffer)
        if has_slot:
            self.end.unclaim()
        return 0

    def publish(self, frame: Frame, meta: object, timestamp: int | None) -> None:
        self.end.require_open()
        if not isinstance(frame, _FRAME):
            raise TypeError(f"publish takes a frame from borrow(), not {frame!r}")
        region: Any = frame._region
        lease = lease_of(region)
        if type(lease) is not Loan or cython.cast(Loan, lease).publisher is not self:
            raise ValueError("this frame wasn't borrowed from this channel")
        loan, buffer = lease, cython.cast(Loan, lease).buffer
        moment = 0 if timestamp is None else _checked_timestamp(timestamp)
        encoded = b"" if meta is None else encode_meta(meta)
        try:
            unmap(region)
            finish_writes(region)
        except KernelError:
            buffer.is_retired = True  # Or the next frame in it would be blamed.
            raise
        if buffer.audience != self.audience:
            self._prepare_for_readers(buffer, loan.extent)
        try:
            if buffer.is_inherited or has_writable_views(region):
                buffer = self._cut_loose(region, buffer)
            while buffer.audience != self.audience:
                self._prepare_for_readers(buffer, loan.extent)
            # Another thread may have come first while those waited.
            self.end.require_open()
            lease_of(region)
        except BaseException:
            if buffer is not loan.buffer:
                self.buffers.put(buffer)
            elif not buffer.is_published:
                buffer.end_diversion()
            raise
        if has_parts(region, loan.buffer.region):
            loan.buffer.guard = forbid_writes(region)
        loan.has_slot, buffer.is_published = False, True
        if timestamp is None:
            moment = nanoseconds()
        number = self.end.publish(buffer, moment, loan.serial, loan.description, encoded)
        revoke(region)
        frame.number, frame.timestamp = number - 1, moment
        if encoded:
            frame._meta = encoded

    def _cut_loose(self, region: MemoryRegion, buffer: Buffer) -> Buffer:
        """Return a buffer with the frame's bytes, which no array of the writer's can change."""
        if not buffer.is_inherited and self._can_divert(buffer):
            with uninterrupted:
                buffer.diversion = buffer.diversion or Diversion(buffer.stored, buffer.descriptor)
                buffer.is_diverted = buffer.diversion.begin()
            if buffer.is_diverted:
                return buffer
        why = "that a forked child has" if buffer.is_inherited else "whose slices are still alive"
        regions.count_copy(region, region.size, f"to publish a frame {why}")
        copy = self.buffers.take(region.size)
        try:
            with (
                region.subregion(0, region.size).map("r") as source,
                copy.region.subregion(0, region.size).map("discard") as target,
            ):
                target[:] = source
        except BaseException:
            self.buffers.put(copy)
            raise
        return copy

    def _can_divert(self, buffer: Buffer) -> bool:
        # A trusted reader in this process may be using the writer's own mapping.
        for outbox in () if self.is_sealed else self.outboxes:
            if outbox.peer.process == os.getpid():
                return False
        return not host.is_dma_buf(buffer.descriptor)

    def _prepare_for_readers(self, buffer: Buffer, size: int) -> int:
        """For the first frame in a buffer since a reader joined."""
        audience = self.audience
        if buffer.filled > size and not buffer.is_diverted:
            # The newcomers weren't meant to see what is left of larger frames.
            with buffer.region.subregion(size, buffer.filled - size).map("discard") as rest:
                rest.fill(0)
            buffer.filled = size
        for outbox in self.outboxes:
            outbox.offer(buffer, self.buffers.by_id)
        buffer.audience = audience
        return 0

    def admit(self, outbox: Outbox, is_latest: bool) -> None:
        self.outboxes = [*self.outboxes, outbox]
        self.audience += 1
        outbox.is_admitted = True
        self.end.admit(outbox.peer, is_latest)
        self._announce_unread(outbox)
        for buffer in list(self.buffers.by_id.values()):
            if buffer.is_reserved and not outbox.knows(buffer):
                outbox.announce(buffer)

    def _announce_unread(self, outbox: Outbox) -> None:
        for buffer in self.end.unread_by(outbox.peer):
            if not outbox.knows(buffer):
                outbox.announce(buffer)

    def announce(self, outbox: Outbox, id: int) -> None:
        if (buffer := self.buffers.by_id.get(id)) is not None:
            outbox.announce(buffer)

    def dismiss(self, outbox: Outbox) -> None:
        self.end.dismiss(outbox.peer)
        self.outboxes = [other for other in self.outboxes if other is not outbox]

    def give_back(self, everything: bool) -> bool:
        """Free the spare buffers that are idle, or were at the last call. Tell if any are left."""
        if not self.end.closed:
            self.end.sweep()
            self._collect()
        self.is_swept = False  # A `borrow` that comes in meanwhile plans the next sweep itself.
        return self.buffers.expire(everything)

    def watch(self, selector: select.epoll) -> None:
        self.end.watch(selector)

    def retire_held(self) -> None:
        self.buffers.retire_held()

    def disown(self) -> None:
        self.end.disown()

    def close(self, finished: bool, wait: bool) -> None:
        try:
            for outbox in () if self.end.closed else self.outboxes:
                self._announce_unread(outbox)
        finally:
            self.end.close(finished)
            self.buffers.close()
            self.outboxes, self.backend = [], None
            sweeping, self.sweeping = self.sweeping, None
            if sweeping is not None:
                sweeping.close()


def _checked_timestamp(timestamp: Any) -> int:
    value = timestamp if type(timestamp) is int else whole_number(timestamp, "timestamp")
    try:
        return cython.cast(cython.Py_ssize_t, value)  # type: ignore[no-any-return]
    except OverflowError:
        raise ValueError(f"timestamp must fit 64 bits with a sign, and is {value}") from None
