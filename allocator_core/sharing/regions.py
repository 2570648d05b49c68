# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""What sharing needs from the inside of a region."""

from __future__ import annotations

import cython

if not cython.compiled:  # the .pxd imports these
    from allocator_core.memory.imports import Lease
    from allocator_core.memory.region import MemoryRegion, make_region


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


def whole_import(region: MemoryRegion) -> MemoryRegion:
    """A region on all of an imported file."""
    block = region.require_live()
    block.holders += 1
    whole = make_region(region.pool, region._backend, block, 0, block.size)
    whole.read_only, whole.lease = region.read_only, region.lease
    return whole


def keep_out_of_cache(region: MemoryRegion) -> None:
    """Have an import's descriptor closed once it is unused."""
    if region.lease is not None:
        cython.cast(Lease, region.lease).entry.reusable = False
