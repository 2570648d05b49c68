# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""The pool's way back: from a dropped block to the bins, and from an idle slab to the plugin."""

from __future__ import annotations

import operator
from typing import Any

import cython

from allocator_core.errors import BackendUnavailableError
from allocator_core.pool.blocks import BlockCache
from allocator_core.system.unraisable import call_unraisably, report_unraisable

if not cython.compiled:  # the .pxd imports these
    from allocator_core.ordering.timeline import Event, Timeline
    from allocator_core.pool.blocks import Block, Slab
    from allocator_core.system.intervals import Intervals


class Upkeep(BlockCache):
    """Does for the books what they can't do themselves: it calls the driver and the plugin."""

    def __init__(self, timeline: Timeline, unit: int, divisible: bool) -> None:
        BlockCache.__init__(self, timeline, unit)
        self.divisible = divisible  # slabs are shared out by the heap
        self.reserved_bytes = 0
        self.slabs: dict[Slab, None] = {}
        self.by_address = Intervals()  # those slabs, and the ones of imports
        self.abandoned: list[tuple[Any, Block]] = []  # mappings whose region was dropped
        self.pending: list[tuple[list[Event], list[Block]]] = []  # busy on other queues
        self.leaving: list[Slab] = []  # detached, but perhaps still busy
        self.guards: Any = None
        self.imports: Any = None
        self.front: dict[type, Any] = {}  # those who keep freed blocks until told to `flush`
        self.orphaned = False  # in a forked child, where the driver doesn't work

    def prepare(self) -> int:
        """Begin one of the backend's own calls."""
        if self.needs_drain:
            self._admit()
        if self.guards is not None:
            self.guards.report()
        return 0

    def _admit(self) -> int:
        if self.needs_drain:
            if self.orphaned:
                raise BackendUnavailableError(
                    "this backend was opened before a fork, and its driver doesn't survive one. "
                    "Start the process with multiprocessing's 'spawn' method and open one there."
                )
            if self.closed:
                raise BackendUnavailableError("this backend is closed. Open another.")
            self.drain()
        return 0

    def drain(self) -> int:
        """Do what finalisers have left to do. Never waits for the device."""
        with self.timeline.lock:
            if self.closed or self.orphaned:
                return 0
            self.needs_drain = False
            self._take_back_dropped()
            if self.guards is not None:
                self.guards.collect(False)
            if self.idle_bytes > self.most_idle_bytes or self.idle_slabs > self.most_idle_slabs:
                # Going below the bound spreads the cost of choosing over many frees.
                self._evict(self.most_idle_bytes, self.most_idle_slabs * 3 // 4)
            elif self.divisible and self.idle_slabs:
                self._evict(self.most_idle_bytes, self.most_idle_slabs)
            self._release_finished(False)
            if self.imports is not None:
                self.imports.collect(False)
        return 0

    def _take_back_dropped(self) -> int:
        busy_elsewhere = []
        try:
            while self.abandoned:
                claim, block = self.abandoned.pop()
                try:
                    claim.end()
                except Exception as error:
                    report_unraisable(error)
                finally:
                    self.drop(block)
            while self.returned:
                block = self.returned.pop()
                if block.exposed and self.timeline.has_foreign_queues:
                    busy_elsewhere.append(block)
                else:
                    self._take_back(block)
            if busy_elsewhere:
                self.pending.append((self.timeline.mark_foreign_queues(), busy_elsewhere))
        except BaseException:
            self.returned += busy_elsewhere
            self.needs_drain = True
            raise
        return 0

    def _take_back(self, block: Block) -> int:
        slab = block.slab
        if block.epoch == self.epoch:
            self.recycle(block)
        elif self.guards is None or not self.guards.keep(block):
            # Another process may still use these bytes, so they are lost until the slab goes.
            slab.retired = True
            self.leave_slab(slab)
            self.detach([slab], self.leaving)
        return 0

    def _flush_front(self) -> None:
        for keeper in list(self.front.values()):
            keeper.flush()

    def _collect(self, wait: bool) -> int:
        """Take back what other queues are done with, and release what the device is done with."""
        if self.needs_drain:
            self.drain()
        while self.pending:
            markers = self.pending[0][0]
            if wait:
                for marker in markers:
                    self.timeline.wait_quietly(marker)
            elif not all(map(self.timeline.has_ended, markers)):
                break
            if self.pending and self.pending[0][0] is markers:
                for block in self.pending.pop(0)[1]:
                    self._take_back(block)
        if self.timeline.events:
            self.timeline.poll()
        if self.guards is not None:
            self.guards.collect(wait)
        self._release_finished(wait)
        if self.imports is not None:
            self.imports.collect(wait)
        return 0

    def _evict(self, most_bytes: int, most_slabs: int) -> list[Slab]:
        """Detach idle slabs until the rest is within bounds, and retired ones in any case.

        A large slab of the heap can do the work of small ones, so those go first. Descriptors,
        which serve one size each, go by age.
        """
        idle = []
        for slab in list(self.candidates):
            if self.closed:  # by a finaliser, and `release_unpinned` needs every candidate
                break
            if slab.live:
                self.withdraw(slab)
            elif not slab.detached:
                worth = slab.size if self.divisible else slab.idle_since
                idle.append((-1 if slab.retired else worth, slab))
        idle.sort(key=operator.itemgetter(0))
        chosen = []
        left_bytes, left_slabs = self.idle_bytes, self.idle_slabs
        for _, slab in idle:
            if not slab.retired and left_bytes <= most_bytes and left_slabs <= most_slabs:
                break
            chosen.append(slab)
            left_bytes -= slab.size
            left_slabs -= 1
        self.detach(chosen, self.leaving)
        return chosen

    def _release_finished(self, wait: bool) -> None:
        slab = cython.declare(Slab)
        while self.leaving:
            slab = self.leaving[0]
            if wait:
                self.timeline.settle(slab.last_ticket)
            elif not self.timeline.reached(slab.last_ticket):
                return
            if self.leaving and self.leaving[0] is slab:
                self._release(self.leaving.pop(0))

    def _release(self, slab: Slab) -> int:
        storage, slab.storage = slab.storage, None
        del self.slabs[slab]
        self.by_address.remove(slab)
        self.reserved_bytes -= slab.size
        if self.observer is not None:
            self.observer.slab_released(slab)
        if not slab.inherited:
            call_unraisably(storage.release)
            storage.memory.release()
        return 0

    def catch_up(self) -> None:
        """Bring the books up to date without waiting."""
        with self.timeline.lock:
            if not self.closed and not self.orphaned:
                self._flush_front()
                self._collect(False)

    def trim(self) -> None:
        with self.timeline.lock:
            self.prepare()
            for _ in range(2):  # Waiting frees the arrays that only a command still held.
                self._flush_front()
                self._collect(True)
            self._evict(0, 0)
            self._collect(True)
