"""`purge` gives up the pages that it is told to, no others, and leaves the handle whole."""

import numpy as np
from numpy.typing import NDArray

from allocator_core.contract import ICustomAllocator, can_purge
from allocator_core.errors import format_bytes
from allocator_core.system.address_space import writable_bytes
from allocator_core.system.host import PAGE
from allocator_core.testing import process
from allocator_core.testing.caller import Block, Caller, calling
from allocator_core.testing.patterns import pattern
from allocator_core.testing.sources import MIB, Host
from allocator_core.testing.subject import Subject
from allocator_core.testing.verdict import Inapplicable, Violation

_SIZES = 32 * MIB, 8 * MIB, 2 * MIB, 256 << 10
# Below this, the process's own comings and goings would decide.
_MEASURABLE = 8 * MIB


def purge(subject: Subject) -> None:
    with calling(subject) as caller:
        if type(caller.allocator).purge is ICustomAllocator.purge:
            raise Inapplicable("it has none")
        if not can_purge(caller.allocator):
            raise Inapplicable(
                "it is never called: it counts only for Malloc memory, and only if defined at or "
                "below the class that defines allocate"
            )
        # So that the block under test isn't at the start of an arena or a file.
        neighbour = caller.require(16 * PAGE)
        _fill(neighbour, 0)
        block = _untouched_block(caller)
        pages = block.size // PAGE
        for first, count in ((1, 1), (0, 2), (pages - 1, 1), (pages // 8 + 1, pages * 3 // 4)):
            _purge_part(caller, block, slice(first * PAGE, (first + count) * PAGE))
            if not np.array_equal(_bytes(neighbour), pattern(neighbour.size, 0)):
                raise Violation("purging a part of one handle changed another handle")


def _untouched_block(caller: Caller) -> Block:
    for size in _SIZES:
        before = process.footprint().resident
        if block := caller.take(size):
            taken = process.footprint().resident - before
            if size >= _MEASURABLE and taken > size * 3 // 4:
                raise Violation(
                    f"allocating {format_bytes(size)} made {format_bytes(taken)} resident. An "
                    "allocator with purge is asked for 512 MiB at a time, so it must leave pages "
                    "untouched, or do without purge"
                )
            return block
    raise Inapplicable(f"it can't give {format_bytes(_SIZES[-1])}")


def _purge_part(caller: Caller, block: Block, part: slice) -> None:
    size = part.stop - part.start
    call = f"purge(handle, {part.start}, {size})"
    written = _fill(block, part.start + 1)
    is_shared = process.shared_bytes() >= block.size
    before = process.needed_bytes()
    caller.allocator.purge(block.handle, part.start, size)
    released = before - process.needed_bytes()
    if writable_bytes(block.address or 0) < block.size:
        raise Violation(f"{call} unmapped or protected memory. The handle must stay valid")
    found = _bytes(block)
    for outside in (slice(0, part.start), slice(part.stop, None)):
        if not np.array_equal(found[outside], written[outside]):
            raise Violation(f"{call} changed bytes outside that range")
    if block.size >= _MEASURABLE and size > block.size // 2:
        if released < size // 2:
            raise Violation(f"{call} gave up only {format_bytes(max(released, 0))}")
        if is_shared and np.array_equal(found[part], written[part]):
            raise Violation(
                f"{call} left the pages in shared memory, which MADV_DONTNEED only unmaps. Use "
                "MADV_REMOVE, or a private mapping"
            )
    if not np.array_equal(_fill(block, part.stop), found):
        raise Violation(f"after {call}, the handle doesn't keep what is written to it")


def _bytes(block: Block) -> NDArray[np.uint8]:
    return Host().view(block.handle, block.size)


def _fill(block: Block, seed: int) -> NDArray[np.uint8]:
    _bytes(block)[:] = written = pattern(block.size, seed)
    return written
