# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""Lists what a pool does. It is compiled because a finaliser's `freed` may run no Python code."""

from __future__ import annotations

from collections import deque
from typing import Any

import cython
from cython.cimports.allocator_core.system.python_api import PyGC_Disable, PyGC_Enable
from cython.cimports.allocator_core.system.waiting import nanoseconds
from cython.cimports.cpython.exc import PyErr_Fetch, PyErr_Restore
from cython.cimports.cpython.object import PyObject
from cython.cimports.cpython.version import PY_VERSION_HEX

from allocator_core.diagnostics.call_site import UNKNOWN_LINE, calling_line
from allocator_core.diagnostics.tables import ALLOCATED, FREED, MOMENT, Event
from allocator_core.pool.attachment import Attachment

if not cython.compiled:  # the .pxd has these
    from allocator_core.pool.pool import Pool

    Pointer = Any
    origin_of: Any = None
    place_of: Any = None

MOST_WAITING = 128


class EventLog(Attachment):
    """Times are nanoseconds since the start."""

    observes = True

    def __init__(self, pool: Pool) -> None:
        self.pool, self.origin = pool, nanoseconds()
        self.events: deque[Event] = deque()
        self.failed = self.is_stopped = False

    def drain(self) -> None:
        """For a subclass: take the events out, oldest first."""

    def note(self, kind: int, key: int = 0, size: int = 0, detail: object = None) -> None:
        self._append(kind, key, size, detail, cython.NULL)

    def stop(self) -> None:
        """Safe in a finaliser."""
        self.note(MOMENT)
        with cython.critical_section(self):
            self.is_stopped = True
        self.pool.detach(self)

    def allocated(self, block: Pointer) -> int:
        line = UNKNOWN_LINE
        try:
            if len(self.events) >= MOST_WAITING:
                self.drain()
            line = calling_line()
        finally:  # After a Ctrl-C, the pool goes on to say that the block was freed.
            key = cython.cast(cython.size_t, block)
            self._append(ALLOCATED, key, place_of(block).size, line, block)
        return 0

    def freed(self, block: Pointer) -> None:
        key = cython.cast(cython.size_t, block)
        self._append(FREED, key, place_of(block).size, None, cython.NULL)

    def _append(self, kind: int, key: int, size: int, detail: object, new: Pointer) -> None:
        in_flight = cython.declare(cython.pointer[PyObject][3])
        PyErr_Fetch(in_flight, in_flight + 1, in_flight + 2)
        # Later versions collect only between bytecodes.
        was_collecting = PY_VERSION_HEX < 0x030C0000 and PyGC_Disable()
        try:
            figures = self.pool.cache.read()
            with cython.critical_section(self):
                # `close` may take a new block's slab, but not before it has stopped the log.
                if not self.is_stopped:
                    if new:
                        place = origin_of(new)
                        # A CUDA library's array may go on into the next slab.
                        end = min(place.offset + size, new.slab.size)
                        detail = detail, cython.cast(cython.size_t, place.slab), place.offset, end
                    now = nanoseconds() - self.origin
                    live, reserved = figures.live_bytes, figures.reserved_bytes
                    self.events.append((kind, now, key, size, detail, live, reserved))
        except MemoryError:
            self.failed = True
        if was_collecting:
            PyGC_Enable()
        PyErr_Restore(in_flight[0], in_flight[1], in_flight[2])
