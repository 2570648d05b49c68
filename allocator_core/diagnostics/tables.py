# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""The recorder's bounded tables. Their rows are laid out as `trace.COLUMNS` says."""

from __future__ import annotations

from typing import Any

import cython
from cython.cimports.cpython.bytearray import PyByteArray_AS_STRING, PyByteArray_Resize

if not cython.compiled:  # the .pxd has these
    Life: Any = None
    Sample: Any = None
    Pointer = Any

_MOST_SAMPLES = cython.declare(cython.Py_ssize_t, 4096)


class Table:
    """Rows of 64-bit integers. A pointer to one lasts until the next `append`."""

    def __init__(self, row_size: int) -> None:
        self.data = bytearray()
        self.row_size = row_size
        self.count = 0

    def at(self, index: int) -> Pointer:
        return PyByteArray_AS_STRING(self.data) + index * self.row_size

    def append(self) -> Pointer:
        if (self.count + 1) * self.row_size > len(self.data):
            PyByteArray_Resize(self.data, (self.count + 64 + self.count // 8) * self.row_size)
        self.count += 1
        return self.at(self.count - 1)

    def contents(self) -> bytearray:
        return self.data[: self.count * self.row_size]


class Lives(Table):
    """The lives of blocks or slabs: the first `history`, those at the peak, and those that last.

    Any other row is overwritten once its life is over, and until then it has a start of -1.
    """

    def __init__(self, history: int) -> None:
        Table.__init__(self, cython.sizeof(Life))
        self.history = history
        self.rows: dict[object, int] = {}
        self.spare: list[int] = []
        self.ended_since_peak: list[int] = []

    def begin(self, owner: object, now: int) -> Pointer:
        if self.spare:
            index = self.spare.pop()
        else:
            index = self.count
            self.append()
        self.rows[owner] = index
        life = cython.cast(cython.pointer[Life], self.at(index))
        life.start = now
        life.end = -1
        life.site = life.slab = life.offset = 0
        return life

    def end(self, owner: object, now: int, peak_time: int) -> bool:
        """Tell whether it had begun."""
        index = self.rows.pop(owner, None)
        if index is not None:
            life = cython.cast(cython.pointer[Life], self.at(index))
            life.end = now
            if cython.cast(cython.Py_ssize_t, index) < self.history:
                pass
            elif life.start <= peak_time:
                self.ended_since_peak.append(index)
            else:
                life.start = -1
                self.spare.append(index)
        return index is not None

    def new_peak(self) -> int:
        while self.ended_since_peak:
            index = self.ended_since_peak.pop()
            cython.cast(cython.pointer[Life], self.at(index)).start = -1
            self.spare.append(index)
        return 0


class Curve(Table):
    """Live and reserved bytes over time. When it is full, close samples merge, extremes intact."""

    def __init__(self) -> None:
        Table.__init__(self, cython.sizeof(Sample))
        self.shift = 0

    def add(self, now: int, live: int, reserved: int) -> int:
        sample = Sample(now, live, live, live, reserved, reserved)
        self._put(sample)
        if self.count == _MOST_SAMPLES:
            self._coarsen()
        return 0

    def _put(self, sample: Any) -> int:
        if self.count:
            last = cython.cast(cython.pointer[Sample], self.at(self.count - 1))
            if last.time >> self.shift == sample.time >> self.shift:
                last.least_live = min(last.least_live, sample.least_live)
                last.most_live = max(last.most_live, sample.most_live)
                last.most_reserved = max(last.most_reserved, sample.most_reserved)
                last.live = sample.live
                last.reserved = sample.reserved
                return 0
        cython.cast(cython.pointer[Sample], self.append())[0] = sample
        return 0

    def _coarsen(self) -> int:
        while self.count > _MOST_SAMPLES * 3 // 4:
            self.shift += 1
            count, self.count = self.count, 0
            for index in range(count):
                self._put(cython.cast(cython.pointer[Sample], self.at(index))[0])
        return 0
