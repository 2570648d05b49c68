"""Writes a byte over a range of a slab, on the host and the device, and finds where it changed.

This goes straight to the storage: the ranges are no owner's, so they count as no mapping and no
copy. Offsets count from the start of the allocation. No command may be using it.
"""

import ctypes

from allocator_core.ordering.timeline import Event
from allocator_core.regions.allocation import Allocation
from allocator_core.regions.coherence import begin_device_access, end_device_access, follow_events
from allocator_core.regions.manager import MemoryManager


def fill(manager: MemoryManager, allocation: Allocation, start: int, stop: int, value: int) -> None:
    segment, offset, size = allocation.segment, allocation.offset + start, stop - start
    if not size:
        return
    if segment.zero_copy:
        manager.timeline.wait_quietly(segment.storage.map(offset, size, "discard", None))
    segment.host.begin_access("rw")
    ctypes.memset(segment.address + offset, value, size)
    segment.host.end_access("rw")
    if segment.zero_copy:
        _follow(manager, allocation, segment.storage.unmap(offset, size, "discard"))
        return
    if segment.bracketed:
        begin_device_access(allocation, False)
    _follow(manager, allocation, segment.storage.upload(offset, size, None))
    if segment.bracketed:
        end_device_access(manager, allocation)


def _follow(manager: MemoryManager, allocation: Allocation, event: Event | None) -> None:
    """Make whatever uses the segment next wait for `event`."""
    if event is not None:
        follow_events(manager, allocation, [event])


def find_change(
    manager: MemoryManager, allocation: Allocation, start: int, stop: int, value: int
) -> tuple[int, int, str] | None:
    """The range from the first to the last byte that isn't `value`, and who wrote it."""
    segment, offset, size = allocation.segment, allocation.offset + start, stop - start
    if not size:
        return None
    pattern = bytes([value])

    def changed(writer: str) -> tuple[int, int, str] | None:
        # Not with NumPy, whose temporaries could come from this very pool.
        data = ctypes.string_at(segment.address + offset, size)
        if data == pattern * size:
            return None
        return stop - len(data.lstrip(pattern)), start + len(data.rstrip(pattern)), writer

    wait = manager.timeline.wait_quietly
    if segment.zero_copy:
        wait(segment.storage.map(offset, size, "r", None))
    mode = "r" if segment.zero_copy else "rw"
    segment.host.begin_access(mode)
    try:
        if segment.zero_copy:
            return changed("the host or a kernel")
        change = changed("the host")
        if change is None:
            wait(segment.storage.download(offset, size, None))
            change = changed("a kernel")
        return change
    finally:
        segment.host.end_access(mode)
        if segment.zero_copy:
            wait(segment.storage.unmap(offset, size, "r"))
