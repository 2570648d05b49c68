"""Sums up a pool's events in tables of bounded size, whose rows are as `COLUMNS` says.

Nothing here uses NumPy, whose arrays may come from the very pool that is traced.
"""

import itertools
from array import array
from typing import Any, TypeAlias

ALLOCATED, FREED, SLAB_ADDED, SLAB_RELEASED, COPIED, MOMENT = range(6)
MOST_SITES = 50_000
MOST_SAMPLES = 4096

Event: TypeAlias = tuple[int, int, int, int, Any, int, int]
"""Its kind, time, block or slab, size and details, and the pool's live and reserved bytes."""
Line: TypeAlias = tuple[str, int, str]

_OTHER_LINES = ("<other lines>", 0, "")
_WIDTH = 6  # of a life, and of a sample
_START, _END, _SIZE, _SITE, _SLAB, _OFFSET = range(_WIDTH)


class Lives:
    """Of blocks or of slabs: the first `history`, those at the peak, and those that last."""

    def __init__(self, history: int) -> None:
        self.live: dict[int, tuple[int | None, list[int]]] = {}
        """Each one's place in `_first`, if it has one, and its row."""
        self.ended_since_peak: list[list[int]] = []
        self._first, self._room = array("q"), history * _WIDTH

    def begin(self, key: int, life: list[int]) -> None:
        place = len(self._first)
        if place < self._room:
            self._first.fromlist(life)
        self.live[key] = place if place < self._room else None, life

    def grow(self, key: int, size: int) -> None:
        place, life = self.live[key]
        life[_SIZE] = max(life[_SIZE], size)
        if place is not None:
            self._first[place + _SIZE] = life[_SIZE]

    def end(self, key: int, now: int, peak_time: int) -> None:
        place, life = self.live.pop(key)
        life[_END] = now
        if place is not None:
            self._first[place + _END] = now
        elif life[_START] <= peak_time:
            self.ended_since_peak.append(life)

    def rows(self) -> "array[int]":
        later = [life for place, life in self.live.values() if place is None]
        return self._first + _joined(sorted(later + self.ended_since_peak))


class Curve:
    """Live and reserved bytes over time. When it is full, close samples merge, extremes intact."""

    def __init__(self) -> None:
        self.rows, self._shift = array("q"), 0

    def add(self, now: int, least: int, most: int, live: int, top: int, reserved: int) -> None:
        rows = self.rows
        if rows and rows[-6] >> self._shift == now >> self._shift:
            if least < rows[-5]:
                rows[-5] = least
            if most > rows[-4]:
                rows[-4] = most
            if top > rows[-2]:
                rows[-2] = top
            rows[-3], rows[-1] = live, reserved
            return
        rows.fromlist([now, least, most, live, top, reserved])
        if len(rows) >= MOST_SAMPLES * _WIDTH:
            self.rows, self._shift = array("q"), max(self._shift + 1, (now >> 12).bit_length())
            for start in range(0, len(rows), _WIDTH):
                self.add(*rows[start : start + _WIDTH])


class Tables:
    def __init__(self, history: int, live_bytes: int, reserved_bytes: int) -> None:
        self.history = history
        self.now = self.peak_time = 0
        self.sites: dict[Line, list[int]] = {}
        """Each one's number, and its count of regions and of bytes."""
        self.causes: dict[str, int] = {}
        self._regions, self._slabs, self._curve = Lives(history), Lives(history), Curve()
        self._slab_numbers = itertools.count()
        self._copies = array("q")
        self._copy_totals: dict[tuple[int, int], list[int]] = {}
        self._peak_bytes = self._untraced_bytes = live_bytes
        self._traced_bytes = 0
        self._curve.add(0, live_bytes, live_bytes, live_bytes, reserved_bytes, reserved_bytes)

    def add(self, event: Event) -> None:
        kind, now, key, size, detail, pools_bytes, reserved = event
        self.now = now = max(now, self.now + 1)  # Times must give the order.
        if kind == ALLOCATED:
            self._add_region(key, size, *detail)
        elif kind == FREED:
            pools_bytes -= size
            if key in self._regions.live:
                self._regions.end(key, now, self.peak_time)
                self._traced_bytes -= size
            else:
                self._untraced_bytes -= size
        elif kind == SLAB_ADDED:
            self.add_slab(key, size)
        elif kind == SLAB_RELEASED and key in self._slabs.live:
            self._slabs.end(key, now, self.peak_time)
        elif kind == COPIED:
            self._add_copy(size, *detail)
        if self._untraced_bytes:
            # Other threads may have taken or freed a block unheard, just as tracing began.
            most = pools_bytes - self._traced_bytes
            self._untraced_bytes = max(0, min(self._untraced_bytes, most))
        live = self._traced_bytes + self._untraced_bytes
        if live > self._peak_bytes:
            self._peak_bytes, self.peak_time = live, now
            self._regions.ended_since_peak.clear()
            self._slabs.ended_since_peak.clear()
        self._curve.add(now, live, live, live, reserved, reserved)

    def add_slab(self, key: int, size: int) -> int:
        """Return its number. One that starts out purged counts as far as it gets used."""
        if key not in self._slabs.live:
            self._slabs.begin(key, [self.now, -1, size, 0, next(self._slab_numbers), 0])
        life = self._slabs.live[key][1]
        if size > life[_SIZE]:
            self._slabs.grow(key, size)
        return life[_SLAB]

    def copy(self) -> "dict[str, array[int]]":
        return {
            "regions": self._regions.rows(),
            "slabs": self._slabs.rows(),
            "site_totals": _joined([totals[1:] for totals in self.sites.values()]),
            "copies": self._copies[:],
            "copy_totals": _joined(list(self._copy_totals.values())),
            "samples": self._curve.rows[:],
        }

    def _add_region(
        self, key: int, size: int, line: Line, slab: int, offset: int, end: int
    ) -> None:
        site = self.sites.get(line) or self._add_site(line)
        site[1] += 1
        site[2] += size
        self._traced_bytes += size
        # Other threads can take blocks from a new slab before the log hears of it.
        number = self.add_slab(slab, end)
        self._regions.begin(key, [self.now, -1, size, site[0], number, offset])

    def _add_copy(self, size: int, line: Line, cause: str) -> None:
        site = self.sites.get(line) or self._add_site(line)
        source = site[0], self.causes.setdefault(cause, len(self.causes))
        if len(self._copies) < 4 * self.history:
            self._copies.extend((self.now, size, *source))
        totals = self._copy_totals.setdefault(source, [0, 0, *source])
        totals[0] += 1
        totals[1] += size

    def _add_site(self, line: Line) -> list[int]:
        if len(self.sites) >= MOST_SITES - 1:
            line = _OTHER_LINES
        return self.sites.setdefault(line, [len(self.sites), 0, 0])


def _joined(rows: list[list[int]]) -> "array[int]":
    return array("q", itertools.chain.from_iterable(rows))
