# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""Checks the invariants of blocks.pxd, for tests. It is compiled only to read the structs."""

from typing import Any

import cython
from cython.cimports.allocator_core.system.mutex import hold, let_go

if not cython.compiled:  # the .pxd has these
    from allocator_core.pool.cache import Cache
    from allocator_core.pool.size_classes import FreeList, floor_class
    from allocator_core.pool.slabs import Slab, Slabs

    CACHED = FREE = HELD = LIVE = PURGED = CLASS_COUNT = 0


def audit(slabs: Slabs) -> None:
    """Raise `AssertionError` unless the records agree with each other. Hold the pool's lock."""
    members = list(slabs.members)
    hold(cython.address(slabs.cache.mutex))
    fault = _fault_in(slabs.cache, members)
    let_go(cython.address(slabs.cache.mutex))
    if fault:
        raise AssertionError(fault)


def _fault_in(cache: Cache, members: list[Slab]) -> str:
    found, listed = cache.figures, 0
    for slab in members:
        record = cython.address(slab.record)
        found.reserved_bytes -= record.size - record.purged_bytes
        block, live, purged = record.first, 0, 0
        while block:
            fault = _fault_of(cache, block)
            if fault:
                return fault
            live += block.state in (LIVE, HELD)
            listed += block.state in (CACHED, FREE, PURGED)
            purged += block.capacity if block.state == PURGED else 0
            if block.state == LIVE:
                found.live_blocks -= 1
                found.live_bytes -= block.size
                found.used_bytes -= block.capacity
            block = block.after
        if record.leaving or cache.closed:
            continue
        if live != record.live or (purged != record.purged_bytes and not slab.inherited):
            return "a slab's counts must agree with its blocks"
        if not live:
            found.idle_bytes -= record.size
            found.idle_slabs -= 1
            if not record.is_candidate:
                return "an idle slab must be a candidate"
    for size_class in range(CLASS_COUNT):
        block = cache.bins.heads[size_class]
        while block:
            if block.state != CACHED or block.size_class != size_class:
                return "a bin must hold cached blocks of its class"
            block, listed = block.following, listed - 1
    listed -= _count(cache.small.free, FREE) + _count(cache.small.purged, PURGED)
    listed -= _count(cache.large.free, FREE) + _count(cache.large.purged, PURGED)
    if listed:
        return "every unused block must be in the right list, once"
    if found.reserved_bytes or cache.figures.reserved_bytes > cache.bounds.limit:
        return "reserved_bytes must be the slabs' sum, and within the limit"
    is_off = found.live_blocks or found.live_bytes or found.used_bytes
    if (is_off or found.idle_bytes or found.idle_slabs) and not cache.closed:
        return "the figures must agree with the blocks"
    return ""


def _fault_of(cache: Cache, block: Any) -> str:
    slab, after = block.slab, block.after
    end = after.address if after else slab.address + slab.size
    if block.capacity <= 0 or block.address + block.capacity != end:
        return "blocks must tile their slab"
    if after and after.before != block:
        return "neighbours must agree"
    if after and after.state == block.state and block.state in (FREE, PURGED):
        return "free neighbours must merge"
    if block.state == PURGED and (block.address | block.capacity) & (cache.large.page - 1):
        return "a purged block must be whole pages"
    if block.state == LIVE and (block.size > block.capacity or block.address & (cache.unit - 1)):
        return "a live block must be aligned, and hold its size"
    if (cache.table.find(block.address) == block) != (block.listed != 0):
        return "a block must know whether it is in the table"
    return ""


def _count(blocks: FreeList, state: int) -> int:
    """How many are listed as they should be."""
    count = 0
    for size_class in range(CLASS_COUNT):
        block = blocks.heads[size_class]
        while block and blocks.filled.first_from(size_class) == size_class:
            if block.state == state and floor_class(block.capacity >> blocks.shift) == size_class:
                count += 1
            block = block.following
    return count
