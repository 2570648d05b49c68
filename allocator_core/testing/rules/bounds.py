"""What an allocator does at the end of its memory."""

from allocator_core.errors import format_bytes
from allocator_core.system import machine
from allocator_core.system.host import PAGE
from allocator_core.testing import process
from allocator_core.testing.caller import Block, Caller, calling
from allocator_core.testing.sources import MIB
from allocator_core.testing.subject import Subject
from allocator_core.testing.verdict import Inapplicable, Violation

# Cut to 32 bits, it is a request that any allocator can meet.
HUGE = (1 << 32) + (64 << 10)
_MOST_RESIDENT = 512 * MIB
_MOST_PROVEN = 1024 * MIB
_MOST_BLOCKS = 512


def huge_size(subject: Subject) -> None:
    with calling(subject) as caller:
        limits = caller.kind.guard(HUGE)
        if limits is None:
            raise Inapplicable("the machine has too little memory available to ask for 4 GiB")
        try:
            if caller.take(HUGE, *limits, any_error=True):
                caller.take(PAGE)  # It mustn't lie inside the first.
        except Violation as violation:
            raise Violation(
                f"{violation}. If the size is cut to 32 bits, as by a ctypes call with no "
                "argtypes, declare it c_size_t"
            ) from None


def exhaustion(subject: Subject) -> None:
    with calling(subject) as caller:
        sizes, limits = caller.kind.shortage()
        ceiling = process.footprint().resident + _MOST_RESIDENT
        # Freeing may touch it all, to wipe it.
        most_held = machine.available_memory() // 2
        for size in sizes:
            block = caller.take(size, *limits)
            if block is None:
                break
            _touch_ends(caller, block)
            if process.footprint().resident > ceiling or _held(caller) + size > most_held:
                break
        caller.free_all()
        caller.require(PAGE)


def capacity(subject: Subject) -> None:
    with calling(subject) as caller:
        claimed, reusable = caller.allocator.capacity, caller.allocator.reusable
        if not isinstance(reusable, bool):
            raise Violation(f"reusable must be True or False, and is {reusable!r}")
        if claimed is None:
            raise Inapplicable("it declares none")
        if isinstance(claimed, bool) or not hasattr(claimed, "__index__") or claimed < 1:
            raise Violation(f"capacity must be None or a number of bytes, and is {claimed!r}")
        # Some may go to rounding and to the allocator's own records.
        goal = min(claimed, _MOST_PROVEN, machine.available_memory() // 4) * 3 // 4
        size = 1 << goal.bit_length() >> 1
        while _held(caller) < goal and len(caller.live) < _MOST_BLOCKS:
            if block := caller.take(size):
                _touch_ends(caller, block)
            elif size > PAGE:
                size //= 2
            else:
                raise Violation(
                    f"capacity is {format_bytes(claimed)}, and it ran out with "
                    f"{format_bytes(_held(caller))} in use"
                )


def _held(caller: Caller) -> int:
    return sum(block.size for block in caller.live)


def _touch_ends(caller: Caller, block: Block) -> None:
    """A mapping can reach past the end of its file, which only an access shows."""
    for offset in (0, block.size - 1):
        caller.kind.touch(block.handle, offset, 1)
