# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""How a pool ends: by `close`, or by finding itself in a forked child."""

from __future__ import annotations

from typing import Any

import cython
from cython.cimports.cpython.ref import Py_INCREF

from allocator_core.pool import lifecycle
from allocator_core.pool.upkeep import Upkeep
from allocator_core.system.unraisable import call_unraisably

if not cython.compiled:  # the .pxd imports these
    from allocator_core.ordering.timeline import Timeline
    from allocator_core.pool.blocks import Slab
    from allocator_core.pool.heap import OffsetHeap


class Closable(Upkeep):
    """What `lifecycle` asks of a pool."""

    def __init__(self, timeline: Timeline, unit: int, divisible: bool) -> None:
        Upkeep.__init__(self, timeline, unit, divisible)
        self.claims: dict[Any, Any] = {}  # the open mappings, each with its `Listing` or None
        self.claims_by_address: Any = None  # made when an import first needs it
        self.final_ticket = 0
        self.unseen_work = False  # there may be commands that `final_ticket` doesn't cover
        lifecycle.open_pools.add(self)

    def close(self) -> None:
        """End every mapping and free every region. `release_unpinned` then gives memory back."""
        with self.timeline.lock:
            if self.closed or self.orphaned:
                return
            for claim in list(self.claims):
                call_unraisably(claim.end)
            while self.front:
                self.front.popitem()[1].close()
            if self.guards is not None:
                self.guards.end()
                self.guards = None
            if self.observer is not None:
                self.drain()
            observer = self.observer
            if observer is not None:
                observer.closing()
            self.closed = self.needs_drain = self.unseen_work = True
            self.epoch += 1
            self.merge_cached(True)
            for slab in list(self.slabs):
                self.nominate(slab)
            del self.abandoned[:], self.returned[:], self.pending[:]

    def release_unpinned(self, wait: bool) -> bool:
        """Give back the slabs of a closed pool that nothing pins. False means "call again"."""
        if self.orphaned:
            return True
        lock = self.timeline.lock
        if lock.is_mine():
            # This has interrupted one of the backend's calls, which may go on to use the memory.
            lifecycle.release_in_background(self)
            return True
        if wait:
            lock.enter()
        elif not lock.try_enter():
            return False
        try:
            for slab in list(self.candidates):
                if slab not in self.slabs:  # an import's
                    self.withdraw(slab)
            self.detach(list(self.candidates), self.leaving)
            if self.unseen_work:
                self.unseen_work = False
                try:
                    self.final_ticket = self.timeline.join()
                except BaseException:
                    self.unseen_work = True
                    raise
            if wait:
                self.timeline.settle(self.final_ticket)
            elif not self.timeline.reached(self.final_ticket):
                return False
            while self.leaving:
                self._release(self.leaving.pop())
            if self.imports is not None and self.imports.release_unpinned():
                self.imports = None
            if not self.slabs and self.imports is None:
                lifecycle.open_pools.discard(self)
                self.timeline.end()
            return True
        finally:
            lock.leave()

    def stop_recycling_live_blocks(self) -> None:
        self.epoch += 1

    def disown_in_child(self) -> None:
        """After a fork, leave every handle to the parent and start on memory of our own."""
        slab = cython.declare(Slab)
        self.timeline.renew_lock()
        self.needs_drain = True
        if not self.timeline.survives_fork:
            self.orphaned = True
            Py_INCREF(self)
            return
        if self.imports is not None:
            self.imports.forget_parent()
        for slab in self.slabs:
            # Not even a handle's own finaliser may run here.
            Py_INCREF(slab.storage)
            slab.inherited = True
        self.merge_cached(True)
        self.detach(list(self.slabs), self.leaving)
        self.heap = OffsetHeap(self.unit)
        for slab in self.slabs:
            slab.retired = True
            slab.first = None
