"""What is freed comes back, and a failure leaves nothing behind."""

import gc
import time

from allocator_core.errors import format_bytes
from allocator_core.system.host import PAGE
from allocator_core.testing import process
from allocator_core.testing.caller import Caller, calling
from allocator_core.testing.rules.bounds import HUGE
from allocator_core.testing.sources import MIB
from allocator_core.testing.subject import Subject
from allocator_core.testing.verdict import Violation

# Allocators change their ways at thresholds of size, so each range gets its turn.
_SIZES_AND_ROUNDS = (2048, 384), (32 << 10, 64), (MIB // 2, 32), (12 * MIB, 4), (136 * MIB, 4)
_MOST_TOUCHED = 4 * MIB
_MOST_ROUNDS = 4096
_SECONDS_FOR_A_SIZE = 0.1
_FAILURES = 8


def reuse(subject: Subject) -> None:
    """An arena that never takes a block back leaks nothing that the process shows. It runs out."""
    with calling(subject) as caller:
        for size in (256, 64 << 10, MIB, 12 * MIB, 136 * MIB):
            if not caller.take(size):
                return
            caller.free_all()
            rounds = _pass_through(caller, size)
            if not caller.take(size):
                raise Violation(
                    f"it ran out with nothing in use, after {rounds + 1} blocks of "
                    f"{format_bytes(size)} were allocated and freed: free doesn't give them back"
                )
            caller.free_all()


def _pass_through(caller: Caller, size: int) -> int:
    """Allocate and free, unchecked and untouched, which takes an arena through gigabytes."""
    deadline = time.thread_time() + _SECONDS_FOR_A_SIZE
    for rounds in range(_MOST_ROUNDS):
        try:
            handle = caller.allocator.allocate(caller.kind.request(size), 64)
        except Exception:
            break  # The checked request that follows says why.
        caller.allocator.free(handle)
        del handle
        if time.thread_time() > deadline:
            return rounds + 1
    return rounds


def memory_leaks(subject: Subject) -> None:
    with calling(subject) as caller:
        for size, rounds in _SIZES_AND_ROUNDS:
            if not caller.take(size):
                return
            caller.free_all()
            touched = min(size, _MOST_TOUCHED)
            # A cache or a quarantine of the allocator's own fills up, and a leak goes on.
            for _ in range(6):
                kept = _growth(caller, size, touched, rounds)
                if kept < touched * rounds // 2:
                    break
            else:
                raise Violation(
                    f"{format_bytes(kept)} more stayed in use each time that {rounds} blocks of "
                    f"{format_bytes(size)} were allocated and freed, one at a time"
                )


def _growth(caller: Caller, size: int, touched: int, rounds: int) -> int:
    before = process.footprint()
    for _ in range(rounds):
        caller.kind.touch(caller.require(size, 64).handle, 0, touched)
        caller.free_all()
    gc.collect()
    # An arena's pages come in as it is walked, and a reservation takes only addresses.
    return min(after - start for start, after in zip(before, process.footprint(), strict=True))


def descriptor_leaks(subject: Subject) -> None:
    with calling(subject) as caller:
        for size, rounds in ((100, 32), (MIB // 2, 32), (12 * MIB, 4)):
            if kept := _descriptors_kept(caller, rounds, size):
                raise Violation(
                    f"{kept} descriptors stayed open after {rounds} blocks of "
                    f"{format_bytes(size)} were allocated and freed"
                )
        # Each makes a different step of an allocation fail.
        failures = [
            (48 * MIB, [process.addresses_left(16 * MIB)]),
            (48 * MIB, [process.files_of_at_most(32 * MIB)]),
            *((PAGE, [process.descriptors_left(count)]) for count in (1, 2)),
        ]
        for size, limits in failures:
            _refuse_leak_on_failure(caller, _FAILURES, size, limits)
        if (guard := caller.kind.guard(HUGE)) is not None:
            _refuse_leak_on_failure(caller, 1, HUGE, guard)


def _refuse_leak_on_failure(
    caller: Caller, rounds: int, size: int, limits: list[process.Limit]
) -> None:
    if kept := _descriptors_kept(caller, rounds, size, *limits):
        raise Violation(
            f"{kept} descriptors stayed open after requests for {format_bytes(size)} were made to "
            "fail: close what allocate has opened before it raises"
        )


def _descriptors_kept(caller: Caller, rounds: int, size: int, *limits: process.Limit) -> int:
    """How many more are open after a pass, in the pass that adds fewest. A cache fills up."""
    counts = [process.open_descriptors()]
    for _ in range(3):
        for _ in range(rounds):
            caller.take(size, *limits, any_error=True)
            caller.free_all()
        counts.append(process.open_descriptors())
        if counts[-1] <= counts[-2]:
            return 0
        limits = tuple(limit.after_opening(counts[-1] - counts[-2]) for limit in limits)
    return counts[-1] - counts[-2]
