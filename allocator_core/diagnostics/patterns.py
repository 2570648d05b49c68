"""Writes a byte over a range of a slab, on the host and the device, and finds where it changed.

The ranges are no owner's, so each step takes an allocation of its own, whose copies don't count.
Offsets count from the start of the block. No command may be using it.
"""

import contextlib
import ctypes
from collections.abc import Iterator

from allocator_core.access.allocation import Allocation, allocation_on
from allocator_core.access.interface import Copies, hand_to_owner
from allocator_core.access.kinds import access_for
from allocator_core.regions.manager import MemoryManager


def fill(manager: MemoryManager, block: Allocation, start: int, stop: int, value: int) -> None:
    if start < stop:
        part = _part_of(manager, block, start, stop)
        with _on_host(manager, part, "discard"):
            ctypes.memset(part.address, value, part.size)
        hand_to_owner(part, 0, part.size)
        part.access.hand_back(part)


def find_change(
    manager: MemoryManager, block: Allocation, start: int, stop: int, value: int
) -> tuple[int, int, str] | None:
    """The range from the first to the last byte that isn't `value`, and who wrote it."""
    if start == stop:
        return None
    part, pattern = _part_of(manager, block, start, stop), bytes([value])
    for writer in ["the host or a kernel"] if part.access.zero_copy else ["the host", "a kernel"]:
        with _on_host(manager, part, "r"):
            # Not with NumPy, whose temporaries could come from this very pool.
            data = ctypes.string_at(part.address, part.size)
        if data != pattern * part.size:
            return stop - len(data.lstrip(pattern)), start + len(data.rstrip(pattern)), writer
        part.access.note_device_writes(part, 0, part.size)  # The next look is at the device's copy.
    return None


def _part_of(manager: MemoryManager, block: Allocation, start: int, stop: int) -> Allocation:
    part = allocation_on(block.segment, block.offset + start, stop - start)
    part.access = access_for(block.segment.storage, manager.timeline, Copies(None, False))
    return part


@contextlib.contextmanager
def _on_host(manager: MemoryManager, part: Allocation, mode: str) -> Iterator[None]:
    claim = manager.claim_unchecked(part, mode)
    try:
        yield
    finally:
        claim.end()
