"""A finished recording, and the questions that it answers."""

import dataclasses
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from allocator_core.diagnostics.call_site import Site

Rows: TypeAlias = NDArray[Any]

_LIFE = ("start", "end", "size", "site", "slab", "offset")
COLUMNS = {
    "regions": _LIFE,
    "slabs": _LIFE,
    "site_totals": ("count", "size"),
    "copies": ("time", "size", "site", "cause"),
    "copy_totals": ("count", "size", "site", "cause"),
    "samples": ("time", "least_live", "most_live", "live", "most_reserved", "reserved"),
}
"""Every column is a 64-bit integer. Times are nanoseconds, and an `end` of -1 means "live"."""


def row_type(table: str) -> np.dtype[Any]:
    return np.dtype([(column, np.int64) for column in COLUMNS[table]])


class Usage(NamedTuple):
    """The regions of one call site."""

    site: Site
    regions: int
    bytes: int


class LiveRegion(NamedTuple):
    """A region that was not freed."""

    site: Site
    size: int
    time: float
    """When it was allocated, in seconds since tracing began."""


class Copy(NamedTuple):
    """One copy that counts in `copied_bytes`, at `time` seconds since tracing began."""

    site: Site
    size: int
    time: float
    cause: str


class CopyTotal(NamedTuple):
    """The copies of one call site and cause."""

    site: Site
    copies: int
    bytes: int
    cause: str


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Recording:
    """A trace's tables, and the questions that they answer."""

    backend: str
    """The backend's name."""
    allocator: str
    """The allocator's name."""
    history: int
    """The most regions, and the most copies, that were kept one by one."""
    duration_ns: int
    """How long tracing lasted, in nanoseconds."""
    peak_ns: int
    """When the peak came, in nanoseconds since tracing began."""
    sites: list[Site]
    causes: list[str]
    tables: dict[str, Rows]

    @property
    def peak_bytes(self) -> int:
        """The most that was live while tracing, with regions from before it began."""
        return int(self.tables["samples"]["most_live"].max())

    def live_regions(self) -> list[LiveRegion]:
        """The regions that were allocated while tracing and not freed, by size."""
        rows = self.rows_at("regions", self.duration_ns)
        rows = rows[np.argsort(-rows["size"], kind="stable")]
        return [
            LiveRegion(self.sites[site], size, start / 1e9)
            for start, size, site in rows[["start", "size", "site"]].tolist()
        ]

    def live_by_site(self) -> list[Usage]:
        """The same regions, summed by the line that allocated them."""
        return self._by_site(self.rows_at("regions", self.duration_ns))

    def peak_by_site(self) -> list[Usage]:
        """The regions that were live at the peak."""
        return self._by_site(self.rows_at("regions", self.peak_ns))

    def allocated_by_site(self) -> list[Usage]:
        """Every region that was allocated, freed or not."""
        totals = self.tables["site_totals"]
        return self._usage(totals["count"], totals["size"])

    def copies(self) -> list[Copy]:
        """The first `history` copies, in order."""
        return [
            Copy(self.sites[site], size, time / 1e9, self.causes[cause])
            for time, size, site, cause in self.tables["copies"].tolist()
        ]

    def copies_by_site(self) -> list[CopyTotal]:
        """Every copy, summed by line and cause."""
        totals = [
            CopyTotal(self.sites[site], count, size, self.causes[cause])
            for count, size, site, cause in self.tables["copy_totals"].tolist()
        ]
        return sorted(totals, key=lambda total: -total.bytes)

    def rows_at(self, table: str, time_ns: int) -> Rows:
        """The rows of `"regions"` or `"slabs"` that were live at the peak's time or at the end."""
        rows = self.tables[table]
        live: Rows = rows[
            (rows["start"] <= time_ns) & ((rows["end"] < 0) | (rows["end"] > time_ns))
        ]
        return live

    def _by_site(self, rows: Rows) -> list[Usage]:
        sizes = np.zeros(len(self.sites), np.int64)
        np.add.at(sizes, rows["site"], rows["size"])
        return self._usage(np.bincount(rows["site"], minlength=len(self.sites)), sizes)

    def _usage(self, counts: Rows, sizes: Rows) -> list[Usage]:
        usage = map(Usage, self.sites, counts.tolist(), sizes.tolist())
        return sorted((each for each in usage if each.regions), key=lambda each: -each.bytes)

    def __repr__(self) -> str:
        return f"<Trace of the {self.backend} backend on {self.allocator!r}>"
