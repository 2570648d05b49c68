# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""The attachment that fills a trace's tables."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import cython
from cython.cimports.allocator_core.system.clock import nanoseconds
from cython.cimports.allocator_core.system.python_api import PyGC_Disable, PyGC_Enable
from cython.cimports.cpython.exc import PyErr_Fetch, PyErr_Restore
from cython.cimports.cpython.object import PyObject

from allocator_core.diagnostics.call_site import calling_line
from allocator_core.diagnostics.recording import MOST_SITES
from allocator_core.pool.attachment import Attachment

if not cython.compiled:  # the .pxd has these
    from allocator_core.diagnostics.tables import Curve, Life, Lives, Table
    from allocator_core.pool.pool import Pool
    from allocator_core.pool.slabs import Slab

    ALLOCATED, FREED, SLAB_ADDED, SLAB_RELEASED, COPIED, SWEPT = range(6)
    Block: Any = None
    int64_t: Any = None
    origin_of: Any = None
    place_of: Any = None

_OTHER_LINES = ("<other lines>", 0, "")


class Recorder(Attachment):
    """Times are nanoseconds since the start. No two events share one, so they give the order."""

    observes = True

    if TYPE_CHECKING:
        pool: Any  # None once stopped

    def __init__(self, pool: Pool, history: int) -> None:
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
        self.failed = False
        self.origin = self.now = self.peak_time = self.slabs_seen = 0
        self._tick()
        self.origin, self.now = self.now, 0
        self.pool = pool
        for slab in self.pool.all_slabs():
            self._add_slab(slab)
        self.peak_bytes = self.live_bytes = pool.figures()["live_bytes"]
        self.curve.add(0, self.live_bytes, self.pool.reserved_bytes)
        self.pool.attach(self)

    def stop(self) -> None:
        if self.pool is not None:
            self._tick()
            self.pool.detach(self)
            self.pool = None
            self.regions.rows.clear()
            self.slabs.rows.clear()

    def contents(self) -> dict[str, Any]:
        """Copies of everything, all from one moment."""
        if self.failed:
            raise MemoryError("the trace is incomplete: there was no memory left to record it in")
        collecting = PyGC_Disable()
        try:
            if self.pool is not None:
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
            if collecting:
                PyGC_Enable()

    def allocated(self, block: Any) -> int:
        key = cython.cast(cython.size_t, block)
        try:
            line = calling_line()
        except BaseException:
            self.live_bytes += place_of(block).size  # The pool goes on to say that it was freed.
            raise
        self._record(ALLOCATED, key, place_of(block).size, line)
        return 0

    def freed(self, block: Any) -> None:
        self._record(FREED, cython.cast(cython.size_t, block), place_of(block).size, None)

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

    def _tick(self) -> None:
        self.now = max(self.now + 1, nanoseconds() - self.origin)

    def _record(self, event: int, subject: Any, size: int, line: Any) -> None:
        if self.pool is None:  # Another thread has stopped it, while `line` was being found.
            return
        # NumPy allocates and frees while an exception is on its way.
        kind = cython.declare(cython.pointer[PyObject])
        value = cython.declare(cython.pointer[PyObject])
        traceback = cython.declare(cython.pointer[PyObject])
        PyErr_Fetch(cython.address(kind), cython.address(value), cython.address(traceback))
        collecting = PyGC_Disable()
        self._tick()
        try:
            if event == ALLOCATED:
                self.live_bytes += size
                block = cython.cast(cython.pointer[Block], cython.cast(cython.size_t, subject))
                self._add_region(block, line)
            elif event == FREED:
                self.live_bytes -= size
                self.regions.end(subject, self.now, self.peak_time)
            elif event == SLAB_ADDED:
                self._add_slab(subject)
            elif event == SLAB_RELEASED:
                self.slabs.end(subject, self.now, self.peak_time)
            elif event == COPIED:
                self._add_copy(subject, size, line)
            self.curve.add(self.now, self.live_bytes, self.pool.reserved_bytes)
        except MemoryError:
            self.failed = True
        if collecting:
            PyGC_Enable()
        PyErr_Restore(kind, value, traceback)

    def _add_region(self, block: Any, line: tuple[str, int, str]) -> int:
        place, origin = place_of(block), origin_of(block)
        if self.live_bytes > self.peak_bytes:
            self.peak_bytes = self.live_bytes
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
        row = self.slabs.rows[cython.cast(object, origin.slab)]
        slab = cython.cast(cython.pointer[Life], self.slabs.at(row))
        life.slab = slab.slab
        slab.size = max(slab.size, origin.offset + place.size)
        return 0

    def _add_slab(self, slab: Slab) -> int:
        life = self.slabs.begin(slab, self.now)
        # One that starts out purged is mostly addresses, and counts as far as it gets used.
        life.size = slab.reserved_bytes
        life.slab = self.slabs_seen
        self.slabs_seen += 1
        return 0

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
