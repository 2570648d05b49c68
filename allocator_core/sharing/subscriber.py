# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""Lends a reader the frames of one writer, and notices when each is no longer in use."""

from __future__ import annotations

import contextlib
import functools
import select
import time
from typing import TYPE_CHECKING, Any

import cython
from cython.cimports.allocator_core.sharing.layout import NEXT

from allocator_core.contract import MemorySource
from allocator_core.errors import SharingError
from allocator_core.sharing import regions
from allocator_core.sharing.description import understand
from allocator_core.sharing.errors import EndOfStreamError, TimedOutError, WriterLostError
from allocator_core.sharing.frames import Frame
from allocator_core.sharing.payload import import_arrival
from allocator_core.sharing.regions import FrameLease
from allocator_core.system import background

if not cython.compiled:  # the .pxd imports these
    from allocator_core.backends.base import Backend
    from allocator_core.regions.region import MemoryRegion
    from allocator_core.sharing.announcements import Inbox
    from allocator_core.sharing.parties import lock_end, notice_any_fork, unlock_end
    from allocator_core.sharing.regions import has_parts, lend, may_be_busy
    from allocator_core.sharing.ring import AT_THE_END, WRITER_LOST, ReadingEnd
    from allocator_core.system.waiting import deadline_after
    from allocator_core.tensors.info import TensorInfo

    NO_GIL = False
    record: Any = None

_NO_IMPORTS = cython.declare(object, MemorySource.Undefined)
_FRAME = cython.declare(type, Frame)
_TIDY_SECONDS = 0.5
_ANSWER_SECONDS = 0.05  # for the writer's thread, however short the caller's timeout


@cython.no_gc
@cython.cclass
class Hold(FrameLease):
    """The lease of a received frame."""

    if TYPE_CHECKING:
        end: ReadingEnd
        index: int
        number: int

    def before_export(self) -> None:
        lock_end(self.end)
        self.end.retire(self.index, self.number)
        unlock_end(self.end)

    def __dealloc__(self) -> None:
        if self.end is None:
            return
        notice_any_fork(self.end)
        if self.whole is None or self.end.inherited or not may_be_busy(self.whole):
            _release(self.end, self.index, self.number)
        else:
            # The reader may be waiting for the very frame that needs this slot.
            background.call_when(
                functools.partial(regions.poll_commands, self.whole),
                functools.partial(_release, self.end, self.index, self.number),
            )


def _release(end: ReadingEnd, index: int, number: int) -> int:
    lock_end(end)
    end.release(index, number)
    unlock_end(end)
    return 0


@cython.no_gc
@cython.cclass
class Subscriber:
    """It has imported each of the writer's buffers that it has met a frame in.

    Its end's lock guards what it remembers of the last frame.
    """

    def __init__(
        self, backend: Backend, end: ReadingEnd, inbox: Inbox, info: TensorInfo | None
    ) -> None:
        self.backend, self.end, self.inbox, self.info = backend, end, inbox, info
        self.imported: dict[int, MemoryRegion] = {}  # A single call on it needs no lock.
        self.is_writable, self.keeps_descriptors = False, True
        self.last_number = self.end.cursor  # `missed` counts from it
        self.last_info, self.last_size, self.serial = info, 0, -1
        self.frees = 0
        background.add(self._tidy, _TIDY_SECONDS)

    def import_arrived(self) -> None:
        """So that memory which the backend can't take is refused before the first frame."""
        with self.inbox.lock:
            for id in self.inbox.arrived():
                self._import(id)

    def receive(self, timeout: float | None) -> Frame:
        self.end.require_open()
        deadline = deadline_after(timeout)
        # All that can be done before the wait, as everything is slow after a sleep.
        frame: Frame = _FRAME.__new__(_FRAME)
        frame._backend, frame._flags = self.backend, _NO_IMPORTS
        frame._parts = frame.parent = frame._meta = None
        frame.missed = 0
        while True:
            hold = Hold.__new__(Hold)
            frame._region = region = MemoryRegion.__new__(MemoryRegion)
            lock_end(self.end)
            expected, frees = self.last_number, self.frees
            unlock_end(self.end)
            frame.number = expected
            while (info := self._hold_next(frame, hold, cython.address(record))) is None:
                if not self.end.wait(NEXT, 0, deadline):
                    raise TimedOutError(
                        "no frame came in the time allowed. This reader holds "
                        f"{self.end.count_held()} of {self.end.slots} slots."
                    )
                self.end.require_open()
            # If any of this fails, the next call meets the frame again.
            try:
                frame.timestamp = record.timestamp
                if type(info) is bytes:
                    info = self._understand(info, hold, record.info_serial)
                frame.info = info
                if record.frees > frees:
                    self._forget_freed(record.frees)
                if self._fill(frame, region, hold, record.buffer, deadline):
                    if hold.number - 1 != expected:
                        frame.number = hold.number - 1
                    hold.end = self.end
                    return frame
                frame._meta = None
            except BaseException:
                _release(self.end, hold.index, hold.number)
                raise
            _release(self.end, hold.index, hold.number)

    def _hold_next(self, frame: Frame, hold: Hold, record: Any) -> Any:
        """The held frame's `TensorInfo`, or its description if that is new. None if there is none.

        The end's copy of the record lasts only until another thread's call.
        """
        lock_end(self.end)
        try:
            index = self.end.hold_next(self.serial)
            if index >= 0:
                record[0] = self.end.record
                hold.index, hold.number, hold.extent = index, record.number, self.last_size
                if self.end.meta is not None:
                    frame._meta = self.end.meta
                return self.last_info if record.info_serial == self.serial else self.end.description
        finally:
            unlock_end(self.end)
        if index == AT_THE_END:
            raise EndOfStreamError("the writer has closed the channel.")
        if index == WRITER_LOST:
            raise WriterLostError("the channel's writer failed or died before it closed.")
        return None

    def _understand(self, description: bytes, hold: Hold, serial: int) -> TensorInfo:
        info = understand(description) if description else self.info
        if info is None:
            raise SharingError("the writer published a frame with no shape.")
        hold.extent = info.nbytes
        lock_end(self.end)
        _dropped, self.last_info = self.last_info, info
        self.last_size, self.serial = hold.extent, serial
        unlock_end(self.end)
        return info

    def _fill(
        self, frame: Frame, region: MemoryRegion, hold: Hold, id: int, deadline: float
    ) -> bool:
        """Put `frame` on the buffer that is held. Tell whether it is this thread's."""
        whole = self.imported.get(id)
        if whole is None:
            whole = self._fetch(id, deadline)
        # None if it was left out as far behind, and the writer has died since.
        if whole is not None:
            if hold.extent > whole.size:
                raise SharingError(
                    f"the writer put {frame.info} in a buffer of {whole.size} bytes."
                )
            lend(region, whole, hold, not self.is_writable)
        lock_end(self.end)
        is_mine = self.end.advance(hold.number) and whole is not None
        missed = hold.number - 1 - self.last_number
        if is_mine:
            self.last_number = hold.number
        unlock_end(self.end)
        if is_mine and missed > 0:
            frame.missed = missed
        return is_mine

    def _fetch(self, id: int, deadline: float) -> MemoryRegion | None:
        inbox = self.inbox
        deadline = max(deadline, deadline_after(_ANSWER_SECONDS))
        while True:
            with inbox.lock:
                self.end.require_open()
                inbox.collect(id)
                if id in inbox.arrived():
                    self._import(id)
                if id in self.imported or inbox.has_ended or not self.end.has_buffer(id):
                    return self.imported.get(id)
                inbox.request(id)
            # In steps, as another thread may read the answer.
            has_news = inbox.wait(min(deadline, deadline_after(_ANSWER_SECONDS)))
            if not has_news and time.monotonic() > deadline:
                raise TimedOutError("the writer sent no memory for a frame in the time allowed.")

    def _import(self, id: int) -> None:
        with self.inbox.taking(id) as (descriptor, size):
            if id not in self.imported:
                whole = import_arrival(self.backend, descriptor, size)
                is_hoarding = self.end.count_held() > self.end.slots
                if not self.keeps_descriptors or (
                    is_hoarding and regions.are_descriptors_scarce(whole)
                ):
                    regions.close_descriptor(whole)
                self.imported[id] = whole

    def _forget_freed(self, frees: int) -> int:
        """Let go of the buffers that the writer has, if its count of those is news."""
        lock_end(self.end)
        is_news = frees > self.frees
        if is_news:
            self.frees = self.end.frees()
        unlock_end(self.end)
        if not is_news:
            return 0
        for id in list(self.imported):
            if not self.end.has_buffer(id):
                self._forget(id)
        regions.release_dropped_soon(self.backend)
        return 0

    def _forget(self, id: int) -> None:
        whole = self.imported.pop(id, None)
        if NO_GIL and whole is not None:
            # The writer frees no buffer whose frame it knows to be held.
            lock_end(self.end)
            may_have_frame = self.end.has_let_go
            unlock_end(self.end)
            if not (may_have_frame and has_parts(whole)) and not regions.try_to_free(whole):
                background.call_when(functools.partial(regions.try_to_free, whole), int)

    def _tidy(self) -> float | None:
        """Lets go of the buffers that the writer has, also while the reader makes no call."""
        inbox = self.inbox
        if self.end.is_closed():
            return None
        self._forget_freed(self.end.frees())
        if inbox.lock.acquire(False):
            try:
                with contextlib.suppress(SharingError):  # `receive` reports a full table.
                    inbox.collect()
            finally:
                inbox.lock.release()
        return _TIDY_SECONDS

    def watch(self, selector: select.epoll) -> None:
        self.end.watch(selector)

    def close(self, finished: bool, wait: bool) -> None:
        self.end.close(finished)
        self.imported.clear()
        background.remove(self._tidy)
