"""What `debug=True` does: guard bytes around each block, and poison in it once it is freed.

Every block is then a slab of its own, so all allocations and frees take the pool's slow path,
where the hooks are. A fault is only noted where it is found, and `check` raises it.
"""

import collections
import dataclasses

from allocator_core.access.allocation import Allocation, Segment, allocation_on
from allocator_core.diagnostics.call_site import Site, calling_line
from allocator_core.diagnostics.patterns import fill, find_change
from allocator_core.errors import MemoryCorruptionError
from allocator_core.pool.attachment import Attachment, HeldBlock, final_ticket, is_over
from allocator_core.pool.settings import most_cached_descriptors
from allocator_core.regions.manager import MemoryManager
from allocator_core.system.interrupts import uninterrupted
from allocator_core.system.unraisable import call_unraisably

_GUARD = 0xFD
_POISON = 0xDD
_MOST_QUARANTINED_BYTES = 64 << 20
_MOST_QUARANTINED = 1024
_MOST_FAULTS = 10


@dataclasses.dataclass
class Watched:
    """A block, and the ranges of it that should keep a pattern."""

    allocation: Allocation
    line: tuple[str, int, str]
    ranges: list[tuple[int, int, int]]
    """Each has its start and stop from the block's first byte, and its value."""
    held: HeldBlock | None = None
    is_inherited: bool = False

    @property
    def ticket(self) -> int:
        last = self.allocation.segment.last_use
        return last if self.held is None else max(last, self.held.ticket)


class Guards(Attachment):
    """A freed block is `busy` until its commands end, and then stays in `quarantine` a while."""

    checks = True

    def __init__(self, manager: MemoryManager) -> None:
        self._manager, self._settings = manager, manager.pool.settings
        self._live: dict[Segment, Watched] = {}
        self._busy: collections.deque[Watched] = collections.deque()
        self._quarantine: collections.deque[Watched] = collections.deque()
        self._busy_bytes = self._quarantined_bytes = 0
        self._is_looking = False
        self._faults: list[str] = []

    def guard(self, new: HeldBlock) -> None:
        # No busy block is reused, so a program that outruns its device would fill the machine.
        if self._busy_bytes > max(self._settings.cache_limit, _MOST_QUARANTINED_BYTES):
            self._is_idle(self._busy[-1], True)
        # A kernel can't write less than a word, so the rest of the last one is its to spoil.
        end = new.size + -new.size % self._manager.word_size
        ranges = [(-self._settings.margin, 0, _GUARD), (end, new.capacity, _GUARD)]
        watched = Watched(allocation_on(new.wrapper, new.offset, new.size), calling_line(), ranges)
        with uninterrupted:
            for start, stop, value in ranges:
                fill(self._manager, watched.allocation, start, stop, value)
            new.ticket = watched.ticket
            self._live[new.wrapper] = watched

    def check_access(self, wrapper: Segment, is_export: bool) -> None:
        watched = self._live.get(wrapper)
        if watched is not None and is_export:
            self._inspect(watched)
            # The guard after the block is about to be cleared, and to be others' to write.
            del watched.ranges[1:]
        elif not is_export:
            if watched is not None and (
                wrapper.storage.memory.host.dma_buf is None or wrapper.open_claims == 1
            ):
                self._inspect(watched)
            self.check(False)

    def keep(self, held: HeldBlock) -> bool:
        with uninterrupted:
            watched = self._live.pop(held.wrapper, None)
            if watched is None:
                return False
            watched.held = held
            self._busy.append(watched)
            self._busy_bytes += held.size
        return True

    def collect(self, wait: bool) -> bool:
        # A finaliser's `free` leads here in the middle of a step.
        if not self._is_looking:
            try:
                self._is_looking = True
                while self._busy and self._is_idle(self._busy[0], wait):
                    self._quarantine_oldest()
                while self._quarantine and (wait or self._is_full()):
                    if not self._is_idle(self._quarantine[0], wait):
                        break
                    self._let_oldest_go()
            finally:
                self._is_looking = False
        return bool(self._busy)

    def _quarantine_oldest(self) -> None:
        with uninterrupted:
            watched = self._busy.popleft()
            size = watched.allocation.size
            self._busy_bytes -= size
            self._quarantine.append(watched)
            self._quarantined_bytes += size
            self._inspect(watched)
            # What was exported, or live at a fork, may still be in use by another process.
            if watched.held is not None and not watched.held.is_shared:
                fill(self._manager, watched.allocation, 0, size, _POISON)
                watched.ranges.append((0, size, _POISON))

    def _is_full(self) -> bool:
        count, size = len(self._quarantine), self._quarantined_bytes
        most = most_cached_descriptors() if self._settings.by_descriptor else _MOST_QUARANTINED
        too_large = size > _MOST_QUARANTINED_BYTES and count > 1
        return count > most or size > self._settings.cache_limit or too_large

    def _let_oldest_go(self) -> None:
        with uninterrupted:
            watched = self._quarantine.popleft()
            self._quarantined_bytes -= watched.allocation.size
            try:
                self._inspect(watched)
            finally:
                if watched.held is not None:
                    watched.held.ticket = watched.ticket
                    watched.held.let_go()

    def _is_idle(self, watched: Watched, wait: bool) -> bool:
        return is_over(self._manager.timeline, watched.ticket, wait)

    def _inspect_all(self) -> None:
        """Look at every block whose commands are over."""
        was_looking = self._is_looking
        try:
            self._is_looking = True
            for watched in [*self._live.values(), *self._busy, *self._quarantine]:
                segment = watched.allocation.segment
                is_in_use = watched.held is None and (segment.open_claims or segment.was_exposed)
                # Starting a second access to a dma-buf could discard what the first has written.
                if segment.storage.memory.host.dma_buf is None or not is_in_use:
                    self._inspect(watched)
        finally:
            self._is_looking = was_looking

    def _inspect(self, watched: Watched) -> None:
        allocation = watched.allocation
        is_gone = watched.is_inherited or allocation.segment.storage is None
        if is_gone or not self._is_idle(watched, False):
            return
        with uninterrupted:
            for start, stop, value in watched.ranges:
                change = find_change(self._manager, allocation, start, stop, value)
                if change is not None:
                    self._note_fault(watched, *change, _place(start, value))
                    # Each fault is reported once.
                    fill(self._manager, allocation, start, stop, value)

    def _note_fault(self, watched: Watched, first: int, last: int, writer: str, place: str) -> None:
        if len(self._faults) < _MOST_FAULTS:
            self._faults.append(
                f"{writer} wrote to bytes {first} to {last} of a region of "
                f"{watched.allocation.size} bytes, {place}. "
                f"It was allocated at {Site(*watched.line)}."
            )

    def check(self, everything: bool) -> None:
        if everything:
            timeline, pool = self._manager.timeline, self._manager.pool
            is_over(timeline, final_ticket(timeline), True)
            with pool.lock:
                pool.catch_up()
                if not pool.closed:
                    self._inspect_all()
        if self._faults:
            with self._manager.pool.lock:
                faults, self._faults = self._faults, []
            if faults:  # or else another thread raises them
                raise MemoryCorruptionError("\n".join(faults))

    def closing(self) -> None:
        """Perhaps in a finaliser or at exit, with nobody to raise to."""
        call_unraisably(self._inspect_all)
        self._live.clear()
        self._busy.clear()
        self._quarantine.clear()
        self.check(False)

    def enter_child(self) -> None:
        for watched in [*self._live.values(), *self._busy, *self._quarantine]:
            watched.is_inherited = True


def _place(start: int, value: int) -> str:
    if value == _POISON:
        return "after it was freed"
    return "before its start" if start < 0 else "past its end"
