# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""The attachment that fills a trace's tables."""

from __future__ import annotations

from typing import Any

import cython
from cython.cimports.allocator_core.system.python_api import PyGC_Disable, PyGC_Enable
from cython.cimports.allocator_core.system.waiting import back_off, nanoseconds, now
from cython.cimports.cpython.exc import PyErr_Fetch, PyErr_Restore
from cython.cimports.cpython.object import PyObject
from cython.cimports.cpython.version import PY_VERSION_HEX

from allocator_core.diagnostics.call_site import calling_line
from allocator_core.diagnostics.recording import MOST_SITES
from allocator_core.pool.attachment import Attachment

if not cython.compiled:  # the .pxd has these
    from allocator_core.diagnostics.tables import Curve, Life, Lives, Table
    from allocator_core.pool.pool import Pool
    from allocator_core.pool.slabs import Slab
    from allocator_core.system.waiting import Lock

    ALLOCATED, UNTRACED, FREED, SLAB_ADDED, SLAB_RELEASED, COPIED, SWEPT = range(7)
    Block: Any = None
    int64_t: Any = None
    origin_of: Any = None
    place_of: Any = None

_OTHER_LINES = ("<other lines>", 0, "")


class Recorder(Attachment):
    """Times are nanoseconds since the start. No two events share one, so they give the order.

    `lock` guards all that changes. Its holder runs no Python code, so a finaliser may wait for it.
    A critical section wouldn't do, as dropping another thread's object can suspend one.
    """

    observes = True

    def __init__(self, pool: Pool, history: int) -> None:
        """Hold the pool's lock."""
        self.lock = Lock()
        self.history = history
        self.sites: dict[tuple[str, int, str], int] = {}
        self.causes: dict[str, int] = {}
        self.copy_rows: dict[tuple[int, int], int] = {}
        self.regions = Lives(history)
        self.slabs = Lives(history)
        self.site_totals = Table(2 * 8)
        self.copies = Table(4 * 8)
        self.copy_totals = Table(4 * 8)
        self.curve = Curve()
        self.failed = self.is_stopped = self.was_collecting = False
        self.origin = self.now = self.peak_time = self.slabs_seen = 0
        self._tick()
        self.origin, self.now = self.now, 0
        self.pool = pool
        for slab in self.pool.all_slabs():
            self._add_slab(slab)
        figures = self.pool.cache.read()
        self.peak_bytes = self.untraced_bytes = figures.live_bytes
        self.traced_bytes = 0
        self.curve.add(0, figures.live_bytes, figures.reserved_bytes)
        self.pool.attach(self)

    def stop(self) -> None:
        """Safe in a finaliser."""
        self._enter()
        if not self.is_stopped:
            self.is_stopped = True
            self._tick()
            self.regions.rows.clear()
            self.slabs.rows.clear()
        self._leave()
        self.pool.detach(self)

    def contents(self) -> dict[str, Any]:
        """Copies of everything, all from one moment."""
        self._enter()
        try:
            if self.failed:
                raise MemoryError("the trace is incomplete: no memory was left to record it in")
            if not self.is_stopped:
                self._tick()
            return {
                "duration": self.now,
                "peak_time": self.peak_time,
                "sites": list(self.sites),
                "causes": list(self.causes),
                "regions": self.regions.contents(),
                "slabs": self.slabs.contents(),
                "site_totals": self.site_totals.contents(),
                "copies": self.copies.contents(),
                "copy_totals": self.copy_totals.contents(),
                "samples": self.curve.contents(),
            }
        finally:
            self._leave()

    def allocated(self, block: Any) -> int:
        key = cython.cast(cython.size_t, block)
        try:
            line = calling_line()
        except BaseException:
            self._record(UNTRACED, key, 0, None)  # The pool goes on to say that it was freed.
            raise
        self._record(ALLOCATED, key, 0, line)
        return 0

    def freed(self, block: Any) -> None:
        self._record(FREED, cython.cast(cython.size_t, block), 0, None)

    def slab_added(self, slab: Slab) -> None:
        self._record(SLAB_ADDED, slab, 0, None)

    def slab_released(self, slab: Slab) -> None:
        self._record(SLAB_RELEASED, slab, 0, None)

    def copied(self, size: int, cause: str) -> None:
        self._record(COPIED, cause, size, calling_line())

    def sweep(self) -> bool:
        self._record(SWEPT, None, 0, None)
        return False

    def closing(self) -> None:
        # What close is about to free is what the program left behind.
        self.stop()

    def enter_child(self) -> None:
        self.lock.renew()

    def _enter(self) -> None:
        if not self.lock.try_enter():
            started = now()
            # `Lock.enter` can succeed while other threads are stopped for a fork. The child's first
            # finalisers would then wait for ever.
            while not self.lock.try_enter():
                with cython.nogil:
                    back_off(now() - started, 100e-6)
        # Later versions collect only between bytecodes.
        self.was_collecting = PY_VERSION_HEX < 0x030C0000 and PyGC_Disable()

    def _leave(self) -> None:
        if self.was_collecting:
            PyGC_Enable()
        self.lock.leave()

    def _tick(self) -> None:
        self.now = max(self.now + 1, nanoseconds() - self.origin)

    def _record(self, event: int, subject: Any, size: int, line: Any) -> None:
        # NumPy allocates and frees while an exception is on its way.
        kind = cython.declare(cython.pointer[PyObject])
        value = cython.declare(cython.pointer[PyObject])
        traceback = cython.declare(cython.pointer[PyObject])
        PyErr_Fetch(cython.address(kind), cython.address(value), cython.address(traceback))
        self._enter()
        try:
            if not self.is_stopped:
                self._add(event, subject, size, line)
        except MemoryError:
            self.failed = True
        finally:
            self._leave()
        PyErr_Restore(kind, value, traceback)

    def _add(self, event: int, subject: Any, size: int, line: Any) -> int:
        self._tick()
        figures = self.pool.cache.read()
        if event in (ALLOCATED, UNTRACED, FREED):
            block = cython.cast(cython.pointer[Block], cython.cast(cython.size_t, subject))
            size = place_of(block).size
        if event == ALLOCATED:
            self.traced_bytes += size
        elif event == UNTRACED:
            self.untraced_bytes += size
        elif event == FREED:
            figures.live_bytes -= size
            if self.regions.end(subject, self.now, self.peak_time):
                self.traced_bytes -= size
            else:
                self.untraced_bytes -= size
        elif event == SLAB_ADDED:
            self._add_slab(subject)
        elif event == SLAB_RELEASED:
            self.slabs.end(subject, self.now, self.peak_time)
        elif event == COPIED:
            self._add_copy(subject, size, line)
        # Other threads may have taken or freed a block unheard, just as tracing began.
        most = figures.live_bytes - self.traced_bytes
        self.untraced_bytes = max(0, min(self.untraced_bytes, most))
        live_bytes = self.traced_bytes + self.untraced_bytes
        if event == ALLOCATED:
            self._add_region(block, line, live_bytes)
        return self.curve.add(self.now, live_bytes, figures.reserved_bytes)

    def _add_region(self, block: Any, line: tuple[str, int, str], live_bytes: int) -> int:
        # `close` may take the block's slab, but not before it has stopped the recorder.
        place, origin = place_of(block), origin_of(block)
        # Other threads can take blocks from a new slab before the recorder hears of it.
        row = self._add_slab(cython.cast(object, origin.slab))
        if live_bytes > self.peak_bytes:
            self.peak_bytes = live_bytes
            self.peak_time = self.now
            self.regions.new_peak()
            self.slabs.new_peak()
        site = self._site(line)
        totals = cython.cast(cython.pointer[int64_t], self.site_totals.at(site))
        totals[0] += 1
        totals[1] += place.size
        life = self.regions.begin(cython.cast(cython.size_t, block), self.now)
        life.size = place.size
        life.site = site
        life.offset = origin.offset
        slab = cython.cast(cython.pointer[Life], self.slabs.at(row))
        life.slab = slab.slab
        # A CUDA library's array may go on into the next slab.
        end = min(origin.offset + place.size, cython.cast(object, origin.slab).size)
        slab.size = max(slab.size, end)
        return 0

    def _add_slab(self, slab: Slab) -> int:
        """Return its row."""
        if (row := self.slabs.rows.get(slab)) is not None:
            return row
        life = self.slabs.begin(slab, self.now)
        # One that starts out purged is mostly addresses, and counts as far as it gets used.
        life.size = slab.reserved_bytes
        life.slab = self.slabs_seen
        self.slabs_seen += 1
        return self.slabs.rows[slab]

    def _add_copy(self, cause: str, size: int, line: tuple[str, int, str]) -> int:
        site = self._site(line)
        reason = self.causes.setdefault(cause, len(self.causes))
        if self.copies.count < self.history:
            row = cython.cast(cython.pointer[int64_t], self.copies.append())
            row[0], row[1], row[2], row[3] = self.now, size, site, reason
        index = self.copy_rows.setdefault((site, reason), self.copy_totals.count)
        if index == self.copy_totals.count:
            row = cython.cast(cython.pointer[int64_t], self.copy_totals.append())
            row[0], row[1], row[2], row[3] = 0, 0, site, reason
        row = cython.cast(cython.pointer[int64_t], self.copy_totals.at(index))
        row[0] += 1
        row[1] += size
        return 0

    def _site(self, line: tuple[str, int, str]) -> int:
        index = self.sites.get(line)
        if index is None and len(self.sites) >= MOST_SITES - 1:
            line = _OTHER_LINES
            index = self.sites.get(line)
        if index is None:
            totals = cython.cast(cython.pointer[int64_t], self.site_totals.append())
            totals[0] = totals[1] = 0
            index = self.sites[line] = len(self.sites)
        return index
