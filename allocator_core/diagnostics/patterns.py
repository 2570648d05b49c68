# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
# cython: boundscheck=False, wraparound=False
"""Writes a byte over a range of a slab, on the host and the device, and finds where it changed.

This goes straight to the storage: the ranges are no owner's, so they count as no mapping and no
copy. Offsets count from the start of the block. No command may be using it.
"""

from __future__ import annotations

from typing import Any

import cython
from cython.cimports.libc.string import memcmp, memset

if not cython.compiled:  # the .pxd imports these
    from allocator_core.ordering.timeline import Event
    from allocator_core.pool.blocks import Block
    from allocator_core.pool.pool import Pool
    from allocator_core.regions.coherence import begin_device_access, end_device_access, set_ticket


def fill(pool: Pool, block: Block, start: int, stop: int, value: int) -> int:
    slab, offset, size = block.slab, block.offset + start, stop - start
    if not size:
        return 0
    if slab.zero_copy:
        pool.timeline.wait_quietly(slab.storage.map(offset, size, "discard", None))
    slab.host.begin_access("rw")
    memset(_bytes(block) + start, value, size)
    slab.host.end_access("rw")
    if slab.zero_copy:
        return _follow(pool, block, slab.storage.unmap(offset, size, "discard"))
    if slab.bracketed:
        begin_device_access(block, False)
    _follow(pool, block, slab.storage.upload(offset, size, None))
    if slab.bracketed:
        end_device_access(pool, block)
    return 0


def _follow(pool: Pool, block: Block, event: Event | None) -> int:
    """Make whatever uses the block next wait for `event`."""
    if event is not None:
        pool.timeline.require(event)
        set_ticket(block, pool.timeline.mark())
    return 0


def find_change(
    pool: Pool, block: Block, start: int, stop: int, value: int
) -> tuple[int, int, str] | None:
    """The range from the first to the last byte that isn't `value`, and who wrote it."""
    slab, offset, size = block.slab, block.offset + start, stop - start
    if not size:
        return None
    if slab.zero_copy:
        pool.timeline.wait_quietly(slab.storage.map(offset, size, "r", None))
    mode = "r" if slab.zero_copy else "rw"
    slab.host.begin_access(mode)
    try:
        if slab.zero_copy:
            return _changed(block, start, stop, value, "the host or a kernel")
        change = _changed(block, start, stop, value, "the host")
        if change is None:
            pool.timeline.wait_quietly(slab.storage.download(offset, size, None))
            change = _changed(block, start, stop, value, "a kernel")
        return change
    finally:
        slab.host.end_access(mode)
        if slab.zero_copy:
            pool.timeline.wait_quietly(slab.storage.unmap(offset, size, "r"))


def _changed(
    block: Block, start: int, stop: int, value: int, writer: str
) -> tuple[int, int, str] | None:
    data = _bytes(block)
    if data[start] == value and not memcmp(data + start, data + start + 1, stop - start - 1):
        return None
    while start < stop and data[start] == value:
        start += 1
    while start < stop and data[stop - 1] == value:
        stop -= 1
    return start, stop, writer


def _bytes(block: Block) -> Any:
    return cython.cast(cython.p_uchar, block.slab.address + block.offset)
