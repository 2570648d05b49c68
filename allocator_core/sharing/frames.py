# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""Lends a channel's slots out as tensors, and notices when each is no longer in use."""

from __future__ import annotations

import _thread
import time
from typing import TYPE_CHECKING, Any

import cython
from cython.cimports.allocator_core.sharing.layout import NEXT

from allocator_core.contract import MemorySource
from allocator_core.sharing.regions import FrameLease
from allocator_core.sharing.waiting import TimedOutError
from allocator_core.system.unraisable import call_unraisably
from allocator_core.tensors.info import TensorInfo
from allocator_core.tensors.tensor import Tensor

if not cython.compiled:  # the .pxd imports these
    from allocator_core.regions.region import MemoryRegion
    from allocator_core.sharing.regions import (
        allow_writes,
        backend_of,
        finish_writes,
        forbid_writes,
        has_parts,
        lease_of,
        lend,
        may_be_busy,
        poll_commands,
        revoke,
    )
    from allocator_core.sharing.ring import End, ReadingEnd, WritingEnd
    from allocator_core.sharing.waiting import deadline_after

_NO_IMPORTS = MemorySource.Undefined
_FIRST_PAUSE, _LONGEST_PAUSE = 0.0001, 0.002


class Frame(Tensor):
    """A tensor on one of a channel's slots."""

    __slots__ = ("missed", "number")

    number: int | None
    """How many frames were published before it. None until it is published."""
    missed: int
    """How many frames this reader skipped just before it."""


@cython.no_gc
@cython.cclass
class Hold(FrameLease):
    if TYPE_CHECKING:
        slots: Slots
        slot: int

    def __dealloc__(self) -> None:
        if self.slots is not None:
            self.slots.let_go(self.slot)


@cython.no_gc
@cython.cclass
class Slots:
    """One end's regions. They last as long as the channel or any of its frames."""

    def __init__(self, end: End, info: TensorInfo, regions: list[MemoryRegion]) -> None:
        self.end = end
        self.info = info
        self.regions = regions
        self.guards: list[Any] = [None] * len(regions)
        self.lingering: list[int] = []  # dropped, with commands that may not be over
        self.has_watcher = False

    def borrow(self, timeout: float | None) -> Frame:
        end = cython.cast(WritingEnd, self.end)
        end.require_open()
        deadline = deadline_after(timeout)
        while (slot := end.claim()) < 0:
            self._wait(deadline, "no slot came free")
        guard = self.guards[slot]
        if guard is not None:
            self.guards[slot] = None
            allow_writes(guard)
        return self._lend(self._blank_frame(), slot, False)

    def publish(self, frame: Frame) -> None:
        end = cython.cast(WritingEnd, self.end)
        end.require_open()
        if not isinstance(frame, Frame):
            raise TypeError(f"publish takes a frame from borrow(), not {frame!r}")
        region: Any = frame._region
        hold = lease_of(region)
        if hold.slots is not self:
            raise ValueError("this frame wasn't borrowed from this channel")
        region.unmap()
        finish_writes(region)
        # Another thread may have come first while that waited.
        end.require_open()
        lease_of(region)
        if has_parts(region, self.regions[hold.slot]):
            self.guards[hold.slot] = forbid_writes(region)
        revoke(region)
        number = end.publish(hold.slot)
        frame.number = number - 1

    def receive(self, timeout: float | None) -> Frame:
        end = cython.cast(ReadingEnd, self.end)
        end.require_open()
        deadline = deadline_after(timeout)
        frame = self._blank_frame()  # now, as everything is slow after a sleep
        while True:
            before = end.cursor
            slot = end.take()
            if slot >= 0:
                break
            self._wait(deadline, "no frame came")
        frame.number = end.cursor - 1
        if end.cursor - 1 > before:
            frame.missed = end.cursor - 1 - before
        return self._lend(frame, slot, True)

    def _wait(self, deadline: float, failure: str) -> int:
        if not self.end.wait(NEXT, 0, deadline):
            held = int(self.end.held).bit_count()
            raise TimedOutError(
                f"{failure} in the time allowed. This end holds {held} of {self.end.slots} slots."
            )
        return self.end.require_open()

    def _blank_frame(self) -> Frame:
        frame = Frame.__new__(Frame)
        frame.info, frame._backend = self.info, backend_of(self.regions[0])
        frame._flags, frame._parts, frame.parent = _NO_IMPORTS, None, None
        frame.number, frame.missed = None, 0
        return frame

    def _lend(self, frame: Frame, slot: int, read_only: bool) -> Frame:
        hold = Hold.__new__(Hold)
        hold.slots, hold.slot, hold.extent = self, slot, self.info.nbytes
        frame._region = lend(self.regions[slot], hold, read_only)
        return frame

    def let_go(self, slot: int) -> int:
        """A finaliser's call, which mustn't reach the driver."""
        region = self.regions[slot]
        if self.end.inherited or not may_be_busy(region):
            self.end.release(slot)
            return 0
        self.lingering.append(slot)
        if not self.has_watcher:
            # The owner may be waiting for this very slot. `threading` takes locks that it may hold.
            _thread.start_new_thread(self._watch, ())
            self.has_watcher = True
        return 0

    def _watch(self) -> None:
        # Polling, because a thread inside the driver at exit would abort the process.
        pause = _FIRST_PAUSE
        while self.lingering:
            time.sleep(pause)
            pause = min(pause + pause / 4, _LONGEST_PAUSE)
            call_unraisably(self._release_finished)
        self.has_watcher = False

    def _release_finished(self) -> None:
        for slot in list(self.lingering):
            if poll_commands(self.regions[slot]):
                self.lingering.remove(slot)
                self.end.release(slot)
