# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
# cython: boundscheck=False, wraparound=False
"""The memory under a writer's frames.

A pool never recycles memory whose descriptor it gave out, as it can't know who has that. A channel
does know, so it keeps such regions here for its next frames, until the pool asks for them.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import cython
from cython.cimports.allocator_core.sharing.layout import MOST_BUFFERS

from allocator_core.errors import OutOfMemoryError, SharingError
from allocator_core.sharing import regions, seals
from allocator_core.sharing.payload import import_arrival
from allocator_core.system.interrupts import uninterrupted

if not cython.compiled:  # the .pxd imports these
    from allocator_core.backends.base import Backend
    from allocator_core.regions.region import MemoryRegion
    from allocator_core.sharing.parties import lock_end, unlock_end
    from allocator_core.sharing.regions import allow_writes, may_be_busy, poll_commands
    from allocator_core.system.waiting import Lock

    NO_GIL = False

_SMALLEST_BYTES = 64 << 10
_ALWAYS_FITS_BYTES = cython.declare(cython.Py_ssize_t, 256 << 10)


@cython.no_gc
@cython.cclass
class Buffer:
    """One descriptor's memory, which holds one frame at a time, at its start.

    `audience`, `filled`, `guard` and the diversion are for whoever has taken it. The rest that
    changes is under the end's lock.
    """

    if TYPE_CHECKING:
        id: int  # never used again on this channel
        is_reserved: bool  # lasts as long as the channel, unlike a spare
        is_retired: bool  # someone may read it at any time, so it is never reused
        is_inherited: bool  # a forked child has its frame, and may write to it
        is_lent: bool  # the writer has its frame, or something that is left of that
        is_published: bool  # readers may have its frame
        number: int  # of that frame
        is_offered: bool  # readers can still take that frame
        audience: int  # which set of readers it was last readied for
        filled: int  # only zeros come after these bytes
        guard: Any  # keeps what is left of a published frame from being mapped for writing
        next_returned: Any
        diversion: Any
        is_diverted: bool
        is_stale: bool  # has been idle since the last sweep

    def __init__(self, region: MemoryRegion) -> None:
        self.region = region
        self.capacity = region.size
        self.descriptor = region.fileno()
        # The backend may close first, and the descriptor's number would then go to another file.
        self.stored = regions.keep_alive(region)
        self.audience = -1

    def end_diversion(self) -> int:
        if self.is_diverted:
            with uninterrupted:
                self.diversion.end()
                self.is_diverted = False
        return 0

    def let_go(self) -> None:
        """Give up the memory of one that was freed, without waiting for this object's end."""
        self.end_diversion()
        regions.stop_keeping(self.stored)
        regions.try_to_free(self.region)


@cython.no_gc
@cython.cclass
class Buffers:
    """One writer's. Its `end` tells readers which of them exist."""

    def __init__(self, backend: Backend, end: Any, slots: int, seals_writing: bool) -> None:
        self.backend: Any = backend
        self.end, self.seals_writing = end, seals_writing
        self.by_id: dict[int, Buffer] = {}  # A single call on it needs no lock.
        self.idle: list[Buffer] = []  # longest idle first
        self.freed: list[Buffer] = []
        self.most_idle = 2 * slots + 24
        self.unused_places: list[int] = []  # in the end's listing
        self.serial = self.usual_size = 0
        self.announcing = Lock()
        """Held to send the descriptor of a buffer that is not in hand, which a sweep may close."""

    def unlock(self, is_sweep: bool) -> int:
        """`unlock_end`, and then drop the buffers that were freed, which may run Python code.

        At a sweep, the thread that made them may be idle for good.
        """
        if not self.freed:
            unlock_end(self.end)
            return 0
        try:
            freed, self.freed = self.freed, []
        finally:
            unlock_end(self.end)
        if NO_GIL and is_sweep and not self.announcing.is_mine() and self.announcing.try_enter():
            try:
                for buffer in freed:
                    buffer.let_go()
            finally:
                self.announcing.leave()
        return 0

    def open_backend(self) -> Any:
        lock_end(self.end)
        backend = self.backend
        unlock_end(self.end)
        if backend is None:
            raise SharingError("this channel is closed.")
        return backend

    def reserve(self, size: int, count: int) -> None:
        """For a new channel that has a shape, whose exhaustion must come at `create`."""
        self.usual_size = size
        for _ in range(count):
            buffer = self._add(self.backend, size)
            buffer.is_reserved = True
            self.idle.append(buffer)

    def take(self, size: int) -> Buffer:
        lock_end(self.end)
        try:
            buffer = self._find(size)
        finally:
            unlock_end(self.end)
        if buffer is None:
            buffer = self._grow(size)
        try:
            if buffer.guard is not None:
                allow_writes(buffer.region, buffer.guard)
                buffer.guard = None
            buffer.end_diversion()
            if may_be_busy(buffer.region):
                poll_commands(buffer.region)
        except BaseException:
            lock_end(self.end)
            try:
                self._free(buffer)
            finally:
                self.unlock(False)
            raise
        buffer.filled = max(buffer.filled, size)
        return buffer

    def _find(self, size: int) -> Buffer | None:
        """The smallest that fits and is warmest in the cache. Small frames keep no large one."""
        best, found = None, 0
        for index in range(len(self.idle)):
            buffer = self.idle[index]
            fits = buffer.capacity >= size and (
                buffer.capacity >> 1 <= size or buffer.capacity <= _ALWAYS_FITS_BYTES
            )
            if fits and (best is None or buffer.capacity <= best.capacity):
                best, found = buffer, index
        if best is not None:
            self.idle.pop(found)
        return best

    def _grow(self, size: int) -> Buffer:
        backend = self.open_backend()
        regions.require_usable(backend)
        try:
            is_usual = size and size == self.usual_size
            return self._add(backend, size if is_usual else _with_headroom(size))
        except OutOfMemoryError:
            if not regions.could_allocate(backend, size):
                raise
            return self._make_room(size) or self._add(backend, max(size, 1))

    def _make_room(self, size: int) -> Buffer | None:
        """Take any idle buffer that is large enough, or else free them all."""
        lock_end(self.end)
        try:
            for buffer in self.idle:
                if buffer.capacity >= size:
                    self.idle.remove(buffer)
                    return buffer
            for buffer in self.idle[:]:
                self._evict(buffer)
            return None
        finally:
            self.unlock(False)

    def _add(self, backend: Backend, capacity: int) -> Buffer:
        region = _shareable_region(backend, capacity)
        try:
            _seal(region.fileno(), self.seals_writing, backend.allocator_name)
            buffer = Buffer(region)
        except BaseException:
            region.free()
            raise
        lock_end(self.end)
        try:
            if len(self.by_id) < MOST_BUFFERS:
                self.serial += 1
                place = self.unused_places.pop() if self.unused_places else len(self.by_id)
                buffer.id = self.serial * MOST_BUFFERS + place
                if self.backend is not None:  # Once closed, the listing is for the last frames.
                    self.by_id[buffer.id] = buffer
                    self.end.list_buffer(buffer.id)
                return buffer
        finally:
            unlock_end(self.end)
        raise OutOfMemoryError(f"a channel has at most {MOST_BUFFERS} frames at a time.")

    def put(self, buffer: Buffer) -> int:
        """Take back a buffer that is neither lent nor published. Hold the lock until `unlock`."""
        if buffer.is_retired or self.backend is None:
            return self._free(buffer)
        buffer.is_stale = False
        self.idle.append(buffer)
        if len(self.idle) > self.most_idle:
            self._evict(self._idle_spares()[0])
        return 0

    def _idle_spares(self) -> list[Buffer]:
        return [buffer for buffer in self.idle[:] if not buffer.is_reserved]

    def expire(self, everything: bool) -> bool:
        """Free idle spares: all, or those idle since the last call. Tell whether spares remain."""
        buffer, has_spares = cython.declare(Buffer), False
        lock_end(self.end)
        try:
            for buffer in self._idle_spares():
                if everything or buffer.is_stale:
                    self._evict(buffer)
                buffer.is_stale = True
            for buffer in self.by_id.values():
                has_spares = has_spares or not buffer.is_reserved
        finally:
            self.unlock(True)
        return has_spares

    def _evict(self, buffer: Buffer) -> None:
        if buffer in self.idle:  # A finaliser may have come first.
            self.idle.remove(buffer)
            self._free(buffer)

    def _free(self, buffer: Buffer) -> int:
        if self.by_id.pop(buffer.id, None) is not None:
            self.freed.append(buffer)
            self.unused_places.append(buffer.id % MOST_BUFFERS)
            self.end.unlist_buffer(buffer.id)
        return 0

    def retire_held(self) -> None:
        buffer = cython.declare(Buffer)
        lock_end(self.end)
        try:
            for buffer in self.by_id.values():
                if buffer.is_lent:
                    buffer.is_retired = buffer.is_inherited = True
        finally:
            unlock_end(self.end)

    def close(self) -> None:
        lock_end(self.end)
        _backend, self.backend = self.backend, None
        try:
            _dropped = list(self.by_id.values())
            self.by_id.clear()
            del self.idle[:]
        finally:
            unlock_end(self.end)


def _with_headroom(size: int) -> int:
    """Four sizes a doubling, so that frames whose size wanders find a buffer."""
    step = 1 << max(size.bit_length() - 3, 0)
    return max(size + -size % step, _SMALLEST_BYTES)


def _shareable_region(backend: Backend, size: int) -> MemoryRegion:
    """The allocator's memory if it has descriptors, or else a memfd of our own."""
    if not regions.gives_descriptors(backend):
        regions.release_dropped(backend)
        with seals.new_memfd(size) as descriptor:
            return import_arrival(backend, descriptor, size)
    region = backend.allocate(size)
    # Readers can see all of it, so an earlier owner's bytes must go.
    with region.map("discard") as contents:
        contents.fill(0)
    return region


def _seal(descriptor: int, seals_writing: bool, allocator: str) -> None:
    if not seals.forbid_shrinking(descriptor):
        raise SharingError(
            f"{allocator!r} gives descriptors that could be shrunk while in use. "
            "A channel needs dma-bufs, or memfds that take seals."
        )
    if seals_writing and not seals.forbid_writing(descriptor):
        raise SharingError(
            f"the kernel can't keep readers from writing to {allocator!r} memory. "
            "Use the 'memfd' allocator, or pass trust_readers=True."
        )
