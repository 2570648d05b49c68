# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""Everything behind the hit path: when to grow, when to give back, and how to end."""

from __future__ import annotations

import gc
import operator
import resource
from typing import Any

import cython
from cython.cimports.cpython.ref import Py_INCREF

from allocator_core.contract import MemorySource
from allocator_core.errors import BackendUnavailableError, OutOfMemoryError, format_bytes
from allocator_core.memory import lifecycle, machine
from allocator_core.memory.blocks import BlockCache
from allocator_core.memory.growth import Growth
from allocator_core.memory.host import PAGE
from allocator_core.memory.unraisable import call_unraisably, report_unraisable
from allocator_core.memory.upstream import DESCRIPTOR_SOURCES

if not cython.compiled:  # the .pxd imports these
    from allocator_core.memory.blocks import Block, Slab
    from allocator_core.memory.heap import OffsetHeap
    from allocator_core.memory.timeline import Event, Timeline
    from allocator_core.memory.upstream import Upstream

_MOST_CACHED_BYTES = 1 << 30
_MOST_CACHED_DESCRIPTORS = 256


class Pool(BlockCache):
    """One backend's memory.

    It refers to no region and not to the backend, so dropping those frees promptly. Where it needs
    the backend, the caller passes it as `owner`.
    """

    def __init__(
        self,
        upstream: Upstream,
        timeline: Timeline,
        *,
        alignment: int,
        view_alignment: int,
        largest: int,
        limit: int | None,
        cache_limit: int | None,
        pooled: bool,
        require_zero_copy: bool,
        guarded: bool,
    ) -> None:
        by_descriptor = upstream.source in DESCRIPTOR_SOURCES
        BlockCache.__init__(self, timeline, PAGE if by_descriptor else alignment)
        self.upstream = upstream
        self.guards: Any = None
        if guarded:
            self.guard_size, pooled, upstream.has_margins = PAGE, False, by_descriptor
        self.source = upstream.source
        self.view_alignment = view_alignment
        self.largest = largest
        self.limit = limit
        self.exact = limit is not None or not pooled
        self.pooled = pooled
        self.divisible = pooled and not by_descriptor
        self.require_zero_copy = require_zero_copy
        if cache_limit is None:
            cache_limit = min(_MOST_CACHED_BYTES, machine.total_memory() // 8)
        self.most_idle_bytes = min(cache_limit, 1 << 60)
        self.most_idle_slabs = 1 << 60
        if by_descriptor:
            descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
            self.most_idle_slabs = min(_MOST_CACHED_DESCRIPTORS, descriptors // 8)
        self.reserved_bytes = self.peak_reserved_bytes = self.copied_bytes = 0
        self.merges = self.merges_counted_at = self.thrashing_below = 0
        self.growth = Growth()
        self.slabs: dict[Slab, None] = {}
        self.claims: dict[Any, None] = {}
        self.abandoned: list[tuple[Any, Block]] = []  # mappings whose region was dropped
        self.pending: list[tuple[list[Event], list[Block]]] = []  # busy on other queues
        self.leaving: list[Slab] = []  # detached, but perhaps still busy
        self.imports: Any = None
        self.front: dict[type, Any] = {}  # those who keep freed blocks until told to `flush`
        self.final_ticket = 0
        self.unseen_work = self.orphaned = False
        lifecycle.open_pools.add(self)

    def prepare(self) -> None:
        """Begin one of the backend's own calls."""
        if self.needs_drain:
            self._admit()
        if self.guards is not None:
            self.guards.report()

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

    def acquire(self, size: int, alignment: int, owner: Any) -> Block:
        """The miss path."""
        self._admit()
        block = self._reuse(size, alignment)
        if block is not None:
            return block
        self.refuse_impossible(size)
        with self.timeline.lock:
            self._admit()
            block = self._grow(size, alignment, owner)
            if self.guards is not None:
                self.guards.add(block)
            return block

    def _reuse(self, size: int, alignment: int) -> Block | None:
        block = self.take(size, alignment)
        if block is not None or not self.divisible or size > self.largest:
            return block
        thrashing = self.live_blocks < self.thrashing_below
        # Carving around many cached blocks would scatter what should lie together.
        if thrashing or self.newly_cached_bytes < self.reserved_bytes >> 5:
            block = self.carve(size, alignment, False)
        if block is None and thrashing and not self.borrow_below:
            self.borrow_below = self.thrashing_below
            block = self.take(size, alignment)
        if block is None:
            self._merge()
            block = self.carve(size, alignment, False)
        return block

    def _merge(self) -> None:
        """Merge the cache, and notice when a few sizes keep evicting each other.

        Those then carve for as long as they can, and borrow after that. It ends when blocks start
        to pile up, or small ones would settle in the large holes.
        """
        self.borrow_below = 0
        if self.live_blocks >= self.thrashing_below:
            self.thrashing_below = 0
        if self.newly_cached_bytes > 0:
            self.merges += 1
            if not self.merges & 31:
                if self.handed_out - self.merges_counted_at < 4 * 32:
                    self.thrashing_below = self.live_blocks + 1
                self.merges_counted_at = self.handed_out
        self.merge_cached(False)

    def _reclaim(self, size: int, alignment: int, wait: bool) -> Block | None:
        self._collect(wait)
        block = self._reuse(size, alignment)
        if block is None and self.divisible:
            self.merge_cached(True)
            block = self.carve(size, alignment, wait)
        return block

    def _grow(self, size: int, alignment: int, owner: Any) -> Block:
        self._flush_front()
        block = self._reclaim(size, alignment, False)
        if block is not None:
            return block
        padding = max(0, alignment - PAGE) if self.source == MemorySource.Malloc else 0
        if self.guard_size:
            padding = max(alignment, self.guard_size) + self.guard_size
        least = max(size, 1) + padding
        wanted = self._make_room(self.capacity_for(size) + padding, size)
        # Asked now, because Ctrl-C in Python code would lose a block that was already cut.
        dominant = self.growth.deserves_dedication(
            size, self.live_bytes, max(self.peak_bytes, self.live_bytes + size), self.merges
        )
        storage, refusal = self._request(least, wanted, alignment, owner)
        for collect_garbage in (False, True):
            if storage is not None:
                break
            if collect_garbage:
                gc.collect()
                self._flush_front()
            block = self._reclaim(size, alignment, True)
            if block is not None:
                return block
            self._evict(0, 0)
            self._collect(True)
            storage, refusal = self._request(least, least, alignment, owner)
        if storage is None:
            raise self._exhausted(size, refusal)
        block = self._add_slab(storage, size, alignment)
        if dominant:
            block.slab.dedicated_to = block.capacity
        return block

    def _flush_front(self) -> None:
        for keeper in list(self.front.values()):
            keeper.flush()

    def _make_room(self, needed: int, size: int) -> int:
        """Choose the next slab's size, giving back idle slabs that it would make redundant."""
        slab = cython.declare(Slab)
        if not self.divisible:
            return needed
        in_use = self.reserved_bytes - self.idle_bytes
        wanted = self.growth.slab_size(needed, in_use, self.handed_out - self.live_blocks)
        budget = self.growth.budget(needed, max(self.peak_bytes, self.live_bytes + size))
        self.dedicating = self.growth.dedicates and not self.exact
        excess = self.reserved_bytes + wanted - budget
        if excess <= 0 or not self.idle_slabs:
            return wanted
        missed = 0
        for slab in self._evict(max(0, self.idle_bytes - excess), self.most_idle_slabs):
            if slab.dedicated_to:
                self.growth.note_given_back(slab.dedicated_to)
            else:
                missed += slab.size
        self._collect(False)
        # The new slab takes over the work of those that went.
        return max(wanted, min(missed, budget - self.reserved_bytes) & -self.unit)

    def _request(self, least: int, wanted: int, alignment: int, owner: Any) -> tuple[Any, str]:
        """Get a slab's storage, asking for less after each refusal. Or else say what refused."""
        room = self.largest if self.limit is None else self.limit - self.reserved_bytes
        if least > room:
            return None, "" if self.limit is not None else "the alignment needs too much padding"
        wanted = min(wanted, room, max(least, self.largest))
        while True:
            memory = None
            try:
                memory = self.upstream.acquire(wanted, alignment)
                return owner.wrap(memory), ""
            except BaseException as error:
                if memory is not None:
                    memory.release()
                if not owner.is_exhaustion(error):
                    raise
                if wanted == least:
                    return None, str(error) or type(error).__name__
            self.exact = True
            wanted = max(least, wanted // 2 // least * least)

    def _add_slab(self, storage: Any, size: int, alignment: int) -> Block:
        slab = Slab(storage)
        slab.retired = not self.pooled
        self.slabs[slab] = None
        self.nominate(slab)
        self.reserved_bytes += slab.size
        self.peak_reserved_bytes = max(self.peak_reserved_bytes, self.reserved_bytes)
        self.idle_bytes += slab.size
        self.idle_slabs += 1
        if self.observer is not None:
            self.observer.slab_added(slab)
        span = None
        if self.divisible:
            span = slab.first = self.heap.add_range(slab, slab.size)
            self.heap.shrink(span, (-slab.address & (alignment - 1)) + self.capacity_for(size))
        block = self.cut(slab, span, size, alignment)
        if slab.retired:
            block.epoch = -1
        return block

    def refuse_impossible(self, size: int) -> None:
        if self.limit is not None and size > self.limit:
            raise self._exhausted(size, "")
        if size > self.largest:
            raise OutOfMemoryError(
                f"cannot allocate {format_bytes(size)} from {self.upstream.name!r}: one region can "
                f"have at most {format_bytes(self.largest)} on this machine and device."
            )

    def _exhausted(self, size: int, refusal: str) -> OutOfMemoryError:
        live = (
            f"cannot allocate {format_bytes(size)} from {self.upstream.name!r}: "
            f"{format_bytes(self.live_bytes)} is live in {self.live_blocks} "
            f"region{'' if self.live_blocks == 1 else 's'} "
            f"({format_bytes(self.reserved_bytes)} reserved)"
        )
        if refusal or self.limit is None:
            return OutOfMemoryError(f"{live} and no more was to be had ({refusal}). Free regions.")
        return OutOfMemoryError(
            f"{live} and the limit is {format_bytes(self.limit)}. Free regions or raise limit=."
        )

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
            self._flush_front()
            self._collect(True)
            self._evict(0, 0)
            self._collect(True)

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
        if self.timeline.lock._is_owned():  # type: ignore[attr-defined]
            # This has interrupted one of the backend's calls, which may go on to use the memory.
            lifecycle.release_in_background(self)
            return True
        if not self.timeline.lock.acquire(blocking=wait):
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
            self.timeline.lock.release()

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

    def check(self) -> None:
        """Assert that the books agree with each other."""
        slab = cython.declare(Slab)
        ranges = []
        reserved = idle_bytes = idle_slabs = 0
        for slab in self.slabs:
            reserved += slab.size
            if slab.first is not None:
                ranges.append((slab.first, slab.size))
            if not slab.live and not slab.detached:
                idle_bytes += slab.size
                idle_slabs += 1
                assert slab in self.candidates
        assert reserved == self.reserved_bytes
        assert self.limit is None or reserved <= self.limit
        free_bytes = self.heap.check(ranges)
        if not self.closed:
            assert (idle_bytes, idle_slabs) == (self.idle_bytes, self.idle_slabs)
            assert free_bytes + self.live_bytes <= reserved
