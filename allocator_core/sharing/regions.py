# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""What sharing needs from the inside of a region."""

from __future__ import annotations

import cython

if not cython.compiled:  # the .pxd imports these
    from allocator_core.imports.book import Lease
    from allocator_core.regions.region import MemoryRegion


def may_be_busy(region: MemoryRegion) -> bool:
    block = region.block
    return block.exposed or block.ticket > region.pool.timeline.completed  # type: ignore[no-any-return]


def finish_writes(region: MemoryRegion) -> None:
    """Make the bytes ready for another process. Raises if some are mapped for writing."""
    block = region.require_live()
    timeline = region.pool.timeline
    is_plain = block.slab.zero_copy and not (block.claims or block.aliases or timeline.failures)
    if not is_plain or may_be_busy(region):
        with region.subregion(0, region.size).map("r"):
            pass


class _Arrival:
    """The lease of an import whose file holds `extent` bytes, and after them only padding."""

    def __init__(self, lease: Lease, extent: int) -> None:
        self.wait = lease.wait
        self.extent = extent


class _Snapshot:
    """The lease of a copy whose owner might take it for the original."""

    advice = (
        "multiprocessing had to copy it, so its sender would never see a write. Share it with "
        "ac.send, or whole as the argument of a process or a pool's task. "
        "Or map it 'r', or write to copy.copy() of it."
    )

    def wait(self) -> None:
        pass


def mark_as_arrival(region: MemoryRegion) -> None:
    """Let an import give out its descriptor, though the file is longer."""
    if region.lease is not None:
        region.lease = _Arrival(region.lease, region.size)


def mark_as_snapshot(region: MemoryRegion) -> None:
    region.read_only, region.lease = True, _Snapshot()


def keep_out_of_cache(region: MemoryRegion) -> None:
    """Have an import's descriptor closed once it is unused."""
    if isinstance(region.lease, Lease):
        cython.cast(Lease, region.lease).entry.reusable = False
