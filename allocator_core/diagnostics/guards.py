# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""What `debug=True` does: guard bytes around each block, and poison in it once it is freed.

Every block is then a slab of its own, so all allocations and frees take the pool's slow path,
where the hooks are. A fault is only noted where it is found, and `report` raises it.
"""

from __future__ import annotations

import collections
from typing import TYPE_CHECKING

import cython

from allocator_core.diagnostics.call_site import Site
from allocator_core.errors import MemoryCorruptionError
from allocator_core.system.unraisable import call_unraisably

if not cython.compiled:  # the .pxd imports these
    from allocator_core.diagnostics.call_site import calling_line
    from allocator_core.diagnostics.patterns import fill, find_change
    from allocator_core.pool.blocks import Block
    from allocator_core.pool.pool import Pool

_GUARD = 0xFD
_POISON = 0xDD
_MOST_QUARANTINED_BYTES = 64 << 20
_MOST_QUARANTINED = 1024
_MOST_FAULTS = 10


class Watched:
    """A block, and the ranges of it that should keep a pattern."""

    if TYPE_CHECKING:
        block: Block
        line: tuple[str, int, str]
        epoch: int
        ranges: list[tuple[int, int, int]]  # start and stop from the block's first byte, and value


class Guards:
    """A freed block is `busy` until its commands end, and then stays in `quarantine` for a while.

    Callers hold the timeline's lock, except for `report`.
    """

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.live: dict[Block, Watched] = {}
        self.busy: collections.deque[Watched] = collections.deque()
        self.quarantine: collections.deque[Watched] = collections.deque()
        self.busy_bytes = self.quarantined_bytes = 0
        self.is_looking = False
        self.faults: list[str] = []

    def add(self, block: Block) -> None:
        watched = Watched()
        watched.block = block
        watched.line = calling_line()
        watched.epoch = self.pool.epoch
        # A kernel can't write less than a word, so the rest of the last one is its to spoil.
        end = block.size + -block.size % self.pool.word_size
        watched.ranges = [(-self.pool.guard_size, 0, _GUARD), (end, block.capacity, _GUARD)]
        try:
            # No busy block is reused, so a program that outruns its device would fill the machine.
            if self.busy_bytes > max(self.pool.most_idle_bytes, _MOST_QUARANTINED_BYTES):
                self._is_idle(self.busy[-1], True)
            for start, stop, value in watched.ranges:
                fill(self.pool, block, start, stop, value)
        except BaseException:
            self.pool.drop(block)
            raise
        self.live[block] = watched

    def before_map(self, block: Block) -> None:
        watched = self.live.get(block)
        if watched is not None and (block.slab.host.dma_buf is None or len(block.claims) == 1):
            self._check(watched)
        self.report()

    def before_export(self, block: Block) -> None:
        """The guard after the block is about to be cleared, and to be others' to write."""
        watched = self.live.get(block)
        if watched is not None:
            self._check(watched)
            del watched.ranges[1:]

    def keep(self, block: Block) -> bool:
        """Take on a freed block, unless it is one that has been through here."""
        watched = self.live.pop(block, None)
        if watched is None:
            return False
        self.busy.append(watched)
        self.busy_bytes += block.size
        return True

    def collect(self, wait: bool) -> None:
        """Move freed blocks along. With `wait`, give the pool all of them."""
        # A finaliser's `free` leads here in the middle of a step.
        if not self.is_looking:
            self.is_looking = True
            try:
                self._collect(wait)
            finally:
                self.is_looking = False

    def _collect(self, wait: bool) -> int:
        while self.busy and self._is_idle(self.busy[0], wait):
            watched = self.busy.popleft()
            self.busy_bytes -= watched.block.size
            self.quarantine.append(watched)
            self.quarantined_bytes += watched.block.size
            self._check(watched)
            self._poison(watched)
        while self.quarantine:
            full = (
                len(self.quarantine) > min(_MOST_QUARANTINED, self.pool.most_idle_slabs)
                or self.quarantined_bytes > self.pool.most_idle_bytes
                or (self.quarantined_bytes > _MOST_QUARANTINED_BYTES and len(self.quarantine) > 1)
            )
            if not ((wait or full) and self._is_idle(self.quarantine[0], wait)):
                break
            watched = self.quarantine.popleft()
            self.quarantined_bytes -= watched.block.size
            try:
                self._check(watched)
            finally:
                self.pool._take_back(watched.block)
        return 0

    def _is_idle(self, watched: Watched, wait: bool) -> bool:
        if wait:
            self.pool.timeline.settle(watched.block.ticket)
        return self.pool.timeline.reached(watched.block.ticket)

    def _poison(self, watched: Watched) -> int:
        block = watched.block
        # What was exported, or live at a fork, may still be in use by another process.
        if not block.shared and watched.epoch == self.pool.epoch:
            fill(self.pool, block, 0, block.size, _POISON)
            watched.ranges.append((0, block.size, _POISON))
        return 0

    def check_all(self) -> None:
        """Look at every block whose commands are over."""
        was_looking, self.is_looking = self.is_looking, True
        try:
            for watched in [*self.live.values(), *self.busy, *self.quarantine]:
                block = watched.block
                # Starting a second access to a dma-buf could discard what the first has written.
                if block.slab.host.dma_buf is None or not (block.claims or block.exposed):
                    self._check(watched)
        finally:
            self.is_looking = was_looking

    def _check(self, watched: Watched) -> int:
        block = watched.block
        if block.slab.inherited or block.slab.detached or not self._is_idle(watched, False):
            return 0
        for start, stop, value in watched.ranges:
            change = find_change(self.pool, block, start, stop, value)
            if change is None:
                continue
            first, last, writer = change
            if len(self.faults) < _MOST_FAULTS:
                place = (
                    "after it was freed"
                    if value == _POISON
                    else ("before its start" if start < 0 else "past its end")
                )
                self.faults.append(
                    f"{writer} wrote to bytes {first} to {last} of a region of {block.size} bytes, "
                    f"{place}. It was allocated at {Site(*watched.line)}."
                )
            # Each fault is reported once.
            fill(self.pool, block, start, stop, value)
        return 0

    def report(self) -> None:
        if self.faults:
            faults, self.faults = self.faults, []
            raise MemoryCorruptionError("\n".join(faults))

    def finish(self) -> None:
        """Wait for the device, look at everything, and raise what was found."""
        timeline = self.pool.timeline
        if self.pool.orphaned:
            return
        timeline.settle(timeline.join())
        with timeline.lock:
            if not self.pool.closed:
                self.pool._collect(False)
                self.check_all()
        self.report()

    def end(self) -> None:
        """The pool is closing, perhaps in a finaliser or at exit, with nobody to raise to."""
        call_unraisably(self.check_all)
        call_unraisably(self.report)
