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
from allocator_core.sharing.errors import TimedOutError
from allocator_core.sharing.frames import Frame
from allocator_core.sharing.payload import import_arrival
from allocator_core.sharing.regions import FrameLease
from allocator_core.system import background

if not cython.compiled:  # the .pxd imports these
    from allocator_core.backends.base import Backend
    from allocator_core.regions.region import MemoryRegion
    from allocator_core.sharing.announcements import Inbox
    from allocator_core.sharing.regions import lend, may_be_busy
    from allocator_core.sharing.ring import ReadingEnd
    from allocator_core.system.waiting import deadline_after
    from allocator_core.tensors.info import TensorInfo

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
        self.end.retire(self.index, self.number)

    def __dealloc__(self) -> None:
        if self.end is None:
            return
        if self.whole is None or self.end.inherited or not may_be_busy(self.whole):
            self.end.release(self.index, self.number)
        else:
            # The reader may be waiting for the very frame that needs this slot.
            background.call_when(
                functools.partial(regions.poll_commands, self.whole),
                functools.partial(_release, self.end, self.index, self.number),
            )


def _release(end: ReadingEnd, index: int, number: int) -> None:
    cython.cast(ReadingEnd, end).release(index, number)


@cython.no_gc
@cython.cclass
class Subscriber:
    """It has imported each of the writer's buffers that it has met a frame in."""

    def __init__(
        self, backend: Backend, end: ReadingEnd, inbox: Inbox, info: TensorInfo | None
    ) -> None:
        self.backend, self.end, self.inbox, self.info = backend, end, inbox, info
        self.imported: dict[int, MemoryRegion] = {}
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
            frame.number = expected = self.last_number
            while (index := self.end.hold_next(self.serial)) < 0:
                likely = self.last_info
                if hold.info is None and likely is not None and not self.is_writable:
                    frame.info = likely
                    hold.prepare(likely)
                if not self.end.wait(NEXT, 0, deadline):
                    raise TimedOutError(
                        "no frame came in the time allowed. This reader holds "
                        f"{self.end.count_held()} of {self.end.slots} slots."
                    )
                self.end.require_open()
            hold.end, hold.index, hold.number = self.end, index, self.end.record.number
            try:
                if self._fill(frame, region, hold, deadline):
                    if hold.number - 1 != expected:
                        frame.number = hold.number - 1
                    return frame
                frame._meta = None
            except BaseException:
                self.end.release(index, hold.number)
                hold.end = None  # type: ignore[assignment]
                raise

    def _fill(self, frame: Frame, region: MemoryRegion, hold: Hold, deadline: float) -> bool:
        """Make `frame` the one that is held. If this fails, the next call meets it again."""
        # Another thread may overwrite the record as soon as Python code runs.
        id, serial = self.end.record.buffer, self.end.record.info_serial
        frame.timestamp = self.end.record.timestamp
        if self.end.meta is not None:
            frame._meta = self.end.meta
        has_frees = self.end.record.frees > self.frees
        info: Any = self.last_info
        hold.extent = self.last_size
        if serial != self.serial:
            info = understand(self.end.description) if self.end.description else self.info
            if info is None:
                raise SharingError("the writer published a frame with no shape.")
            hold.extent = info.nbytes
            self.last_info, self.last_size, self.serial = info, hold.extent, serial
        if has_frees:
            self._forget_freed()
        whole = self.imported.get(id)
        if whole is None:
            whole = self._fetch(id, deadline)
            if whole is None:  # It was left out as far behind, and the writer has died since.
                self.end.advance(hold.number)
                return False
        if hold.extent > whole.size:
            raise SharingError(f"the writer put {info} in a buffer of {whole.size} bytes.")
        if info is not hold.info:
            frame.info = info
        lend(region, whole, hold, not self.is_writable)
        if not self.end.advance(hold.number):
            return False
        if hold.number - 1 > self.last_number:
            frame.missed = hold.number - 1 - self.last_number
        self.last_number = hold.number
        return True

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

    def _forget_freed(self) -> int:
        self.frees = self.end.frees()
        for id in list(self.imported):
            if not self.end.has_buffer(id):
                self.imported.pop(id, None)
        regions.release_dropped_soon(self.backend)
        return 0

    def _tidy(self) -> float | None:
        """Lets go of the buffers that the writer has, also while the reader makes no call."""
        inbox = self.inbox
        if self.end.closed:
            return None
        if self.end.frees() != self.frees:
            self._forget_freed()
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
        self.imported = {}
        background.remove(self._tidy)
