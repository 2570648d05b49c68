# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""Finds what a view has changed in staged memory, so that only that goes back to the device.

No array protocol says whether its consumer will write. Callers hold the timeline's lock.
"""

from __future__ import annotations

import os
from typing import Any

import cython
from cython.cimports.cpython.buffer import PyBUF_READ
from cython.cimports.cpython.memoryview import PyMemoryView_FromMemory
from xxhash import xxh3_128_digest

if not cython.compiled:  # the .pxd imports these
    from allocator_core.regions.allocation import Allocation
    from allocator_core.regions.coherence import mark_newer
    from allocator_core.system.ranges import RangeSet

_PIECE = cython.declare(cython.Py_ssize_t, 1 << 20)
_SEED = int.from_bytes(os.urandom(8))


def take_fingerprints(allocation: Allocation, start: int, stop: int) -> list[tuple[int, int, Any]]:
    """A digest of each piece of the range that is the same on the host and the device."""
    fingerprints: list[tuple[int, int, Any]] = []
    if allocation.initialised is None or allocation.shared or allocation.exposed:
        return fingerprints
    in_step = RangeSet()
    for first, last in allocation.initialised.within(start, stop):
        in_step.assign(first, last, True)
    for first, last in allocation.host_newer.within(start, stop):
        in_step.assign(first, last, False)
    for first, last in allocation.device_newer.within(start, stop):
        in_step.assign(first, last, False)
    for first, last in in_step.within(start, stop):
        while first < last:
            end = min(first + _PIECE, last)
            fingerprints.append((first, end, _digest(allocation, first, end)))
            first = end
    return fingerprints


def mark_changes(
    allocation: Allocation, start: int, stop: int, fingerprints: list[tuple[int, int, Any]]
) -> int:
    """Mark the range as newer on the host, but for the pieces that still have their digests."""
    if not allocation.exposed:  # Otherwise the device's copy may have changed meanwhile.
        for first, last, digest in fingerprints:
            if _digest(allocation, first, last) == digest:
                mark_newer(allocation, start, first, True)
                start = last
    return mark_newer(allocation, start, stop, True)


def _digest(allocation: Allocation, start: int, stop: int) -> bytes:
    address = cython.cast(cython.p_char, allocation.segment.address + allocation.offset + start)
    return xxh3_128_digest(PyMemoryView_FromMemory(address, stop - start, PyBUF_READ), _SEED)
