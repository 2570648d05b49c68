# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""A backend's imports: which memory is wrapped, who uses it, and what is cached.

Memory is known by its range in a space: this process's addresses, one file, or one device buffer.
An import that lies within an earlier one shares its allocation. Those that otherwise overlap are
each other's aliases, and so share their tickets and their conflicts. A caller's mapping of a file
is listed under its addresses and under the file.

Callers hold the timeline's lock, except for `ImportLease`.
"""

from __future__ import annotations

import functools
import os
import resource
from typing import TYPE_CHECKING, Any

import cython
from cython.cimports.allocator_core.system.free_threading import NO_GIL

from allocator_core.contract import MemorySource
from allocator_core.imports.exports import Export
from allocator_core.pool.attachment import Attachment
from allocator_core.regions.pins import Lease
from allocator_core.system.background import call_when
from allocator_core.system.interrupts import uninterrupted
from allocator_core.system.intervals import Interval
from allocator_core.system.unraisable import call_unraisably
from allocator_core.system.waiting import wait_until

if not cython.compiled:  # the .pxd imports these
    from collections.abc import Callable

    from allocator_core.access.allocation import Allocation, allocation_on
    from allocator_core.access.interface import end_owners_turn
    from allocator_core.access.storage import Memory, Storage
    from allocator_core.regions.manager import WAIT, MemoryManager
    from allocator_core.regions.pins import prepare_private_pages
    from allocator_core.regions.region import MemoryRegion, make_region
    from allocator_core.system.intervals import Intervals

_MOST_CACHED = 64
_DRIVER_PATIENCE_SECONDS = 0.01


class Import(Interval):
    """A wrapped range. It is in use while it has `exports`, one for each lease."""

    if TYPE_CHECKING:
        allocation: Allocation
        space: Any  # None for addresses
        source: MemorySource
        read_only: bool
        reusable: bool  # may stay wrapped once nobody uses it
        is_stale: bool  # has been idle since before the last sweep
        is_own: bool  # the pool's allocation, whose descriptor was given out
        exports: dict[int, object]
        founder: object  # the first export, which alone is sure to cover the whole range
        place: Any  # as `address_space.survey` gave it
        witness: Any  # a weak reference to an object that keeps this place while it lives
        in_file: Import | None  # its listing under the file


@cython.no_gc
@cython.cclass
class ImportLease(Lease):
    """One call's use of an import. Its regions, and the arrays on them, refer to it."""

    if TYPE_CHECKING:
        cache: ImportCache
        entry: Import
        number: int
        ticket: int  # the allocation's, when the lease began

    def wait(self) -> None:
        """Wait until the device is done with the caller's memory."""
        cache, allocation = self.cache, self.entry.allocation
        with cache.lock:
            # The driver itself keeps a device buffer for as long as it needs it.
            if (
                cache.pool.closed
                or cache.pool.orphaned
                or self.entry.source == MemorySource.Gralloc
            ):
                return
            while cache.manager.make_way(allocation, 0, allocation.size, True, WAIT):
                pass
            if not cache.pool.closed:
                end_owners_turn(allocation)
        allocation.wait()

    def after_free(self) -> None:
        """With no GIL, its finaliser may be left to the thread that made it, which may be idle."""
        if NO_GIL and not self.cache.pool.closed:
            self.cache.end_leases_if_unused(self.entry)

    def keep_out_of_cache(self) -> None:
        self.entry.reusable = False

    def close_descriptor(self) -> None:
        if len(self.entry.exports) == 1:
            self.keep_out_of_cache()
            if self.entry.read_only:
                prepare_private_pages(self.entry.allocation)
            memory: Any = self.entry.allocation.memory()
            memory.close_descriptor()

    def __dealloc__(self) -> None:
        cache = self.cache
        if cache is None or not self.entry.exports or cache.pool.closed:
            return
        allocation = self.entry.allocation
        is_busy = allocation.exposed or (allocation.ticket > self.ticket and allocation.is_busy())
        # With the GIL, `end_lease` is one step to any other thread.
        if is_busy or (NO_GIL and not cache.lock.try_enter()):
            cache.ended.append((self.entry, self.number))
            cache.pool.ask_for_attention()
            return
        try:
            _exports = cache.end_lease(self.entry, self.number)
        finally:
            if NO_GIL:
                cache.lock.leave()


class ImportCache(Attachment):
    """Each imported allocation has one holder here, which keeps it between leases."""

    def __init__(self, manager: MemoryManager) -> None:
        self.manager, self.pool, self.lock = manager, manager.pool, manager.lock
        self.spaces: dict[Any, Intervals] = {}
        self.by_allocation: dict[Allocation, Import] = {}
        self.idle: dict[Import, None] = {}  # the cache, longest idle first
        self.ended: list[tuple[Import, int]] = []  # leases that may still have commands
        self.unused: list[Import] = []  # to release
        self.leases = self.idle_bytes = 0
        self.most_bytes = self.pool.settings.cache_limit
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self.most_entries = min(_MOST_CACHED, descriptors // 16)
        self.pool.attach(self)

    def overlapping(self, space: Any, start: int, stop: int) -> list[Import]:
        known = self.spaces.get(space)
        return [] if known is None else known.overlapping(start, stop)

    def find(
        self, space: Any, start: int, stop: int, source: MemorySource, read_only: bool
    ) -> Import | None:
        """An import that serves for this range."""
        for entry in self.overlapping(space, start, stop):
            if entry.source is not source or entry.read_only != read_only:
                continue
            if entry.start > start or entry.stop < stop:
                continue
            if entry.allocation.holders > 0 if entry.is_own else entry.exports:
                return entry
            # A file stays the same while we hold it, but what lay at an address may be gone.
            if entry.reusable and (
                space is not None or (entry.start == start and entry.stop == stop)
            ):
                return entry
        return None

    def make_way(self, space: Any, start: int, stop: int) -> list[Import]:
        """Release unused imports that overlap a range, and return those that remain."""
        for entry in self.overlapping(space, start, stop):
            is_import = self.by_allocation.get(entry.allocation) is entry
            if is_import and not entry.exports and entry.allocation.holders == 1:
                self._release(entry)
        return self.overlapping(space, start, stop)

    def add(self, space: Any, start: int, storage: Storage, reusable: bool, place: Any) -> Import:
        """A `place` lets a range of addresses meet the other names of its pages."""
        segment = self.manager.add_segment(storage, space is None)
        allocation = allocation_on(segment, 0, storage.memory.size)
        # A device buffer's owner uses it in commands, and any other owner through its bytes.
        allocation.exposed = storage.memory.source is MemorySource.Gralloc
        allocation.shared = not allocation.exposed
        allocation.aliases = []
        self._link_aliases(space, start, allocation)
        entry = self.by_allocation[allocation] = self._enter(space, start, allocation)
        entry.reusable, entry.place = reusable, place
        if place is not None and place[0] is not None:
            self._link_aliases(place[0], place[1], allocation)
            entry.in_file = self._enter(place[0], place[1], allocation)
        return entry

    def _link_aliases(self, space: Any, start: int, allocation: Allocation) -> int:
        for other in self.overlapping(space, start, start + allocation.size):
            shift = other.start - start
            if (other.allocation, shift) not in allocation.aliases:
                allocation.aliases.append((other.allocation, shift))
                other.allocation.aliases.append((allocation, -shift))
                allocation.ticket = max(allocation.ticket, other.allocation.ticket)
        return 0

    def note_shared(self, allocation: Allocation) -> None:
        """Remember one of the pool's allocations by its descriptor, which may come back to us."""
        memory = allocation.memory()
        status = os.fstat(memory.handle)
        allocation.aliases = []
        entry = self._enter((status.st_dev, status.st_ino), 0, allocation)
        entry.is_own = True
        memory.give_back = functools.partial(self._forget, entry, memory.give_back)

    def _enter(self, space: Any, start: int, allocation: Allocation) -> Import:
        entry = Import.__new__(Import)
        entry.allocation = allocation
        entry.space = space
        entry.start = start
        entry.stop = start + allocation.size
        entry.source = allocation.source
        entry.read_only = allocation.memory().read_only
        entry.exports = {}
        known = self.spaces.get(space)
        if known is None:
            known = self.spaces.setdefault(space, Intervals())
        known.add(entry)
        return entry

    def region(
        self, backend: Any, allocation: Allocation, start: int, size: int, read_only: bool,
        export: object,
    ) -> MemoryRegion:  # fmt: skip
        """Raises `ReferenceError` if a finaliser has just dropped one of the pool's allocations."""
        if not allocation.retain_if_held():
            raise ReferenceError
        region = make_region(self.manager, backend, allocation, start, size)
        region.imported, region.read_only = True, read_only
        if allocation in self.by_allocation:
            region.lease = self._lease(self.by_allocation[allocation], export)
        elif read_only:
            region.lease = Lease()  # for the private pages of its arrays
        return region

    def _lease(self, entry: Import, export: object) -> ImportLease:
        """Keep `export` until the lease is dropped and the commands from its time are over."""
        lease = ImportLease.__new__(ImportLease)
        self.leases += 1
        lease.number = self.leases
        if not entry.exports:
            self._evict(entry)
            entry.founder = export
        entry.exports[lease.number] = export
        lease.entry = entry
        lease.ticket = entry.allocation.ticket
        lease.cache = self
        return lease

    def end_lease(self, entry: Import, number: int) -> tuple[object, object]:
        """Dropping an export can run any code, so the caller gets those that it lets go of."""
        if number not in entry.exports:  # `end_leases_if_unused` came first.
            return None, None
        exports = entry.exports.pop(number, None), entry.founder
        if not entry.exports and entry.allocation in self.by_allocation:
            self._note_unused(entry)
        for export in exports:
            if export is not entry.founder:
                _release_now(export)
        return exports

    def _note_unused(self, entry: Import) -> int:
        if entry.reusable:
            entry.founder, entry.is_stale = None, False
            self.idle[entry] = None
            self.idle_bytes += entry.allocation.size
        else:
            self.unused.append(entry)
        if entry.reusable and not self._is_overfull():
            self.pool.plan_sweep()
        else:
            self.pool.ask_for_attention()
        return 0

    def _is_overfull(self) -> bool:
        return len(self.idle) > self.most_entries or self.idle_bytes > self.most_bytes

    def end_leases_if_unused(self, entry: Import) -> int:
        allocation = entry.allocation
        if not (allocation.is_busy() or allocation.holders > 1):
            for number in list(entry.exports):
                self.end_lease(entry, number)
        return 0

    def collect(self, wait: bool) -> bool:
        """Do what finalisers have left. With `wait`, wait for the device and empty the cache."""
        timeline = self.manager.timeline
        while self.ended:
            entry, number = self.ended.pop()
            if entry.allocation.exposed:
                end_owners_turn(entry.allocation)
                if len(entry.exports) == 1 and entry.allocation.shared:
                    entry.allocation.exposed = False
            entry.allocation.after_commands(functools.partial(self.end_lease, entry, number))
        if wait:
            timeline.settle_followers()
        while self.idle and (wait or self._is_overfull()):
            self._expire(next(iter(self.idle)))
        if self.unused:
            with uninterrupted:
                unused, self.unused = self.unused, []
                for entry in unused:
                    if entry.allocation.holders > 1 or entry.exports:
                        # A dropped region's mapping, which the next drain ends.
                        self.unused.append(entry)
                    else:
                        self._release(entry)
        return len(timeline.followers) + len(self.unused) > 0

    def _expire(self, entry: Import) -> int:
        self._evict(entry)
        entry.reusable = False
        self.unused.append(entry)
        return 0

    def sweep(self) -> bool:
        entry = cython.declare(Import)
        for entry in list(self.idle):
            if entry.is_stale and entry in self.idle:
                self._expire(entry)
            entry.is_stale = True
        return self.collect(False) or bool(self.idle)

    def release_unpinned(self) -> bool:
        """For a closed pool whose commands are over. Tell whether nothing is left."""
        del self.ended[:], self.unused[:]
        for entry in list(self.by_allocation.values()):
            if not entry.allocation.pins:
                self._release(entry)
        return not self.by_allocation

    def _evict(self, entry: Import) -> int:
        if entry in self.idle:
            del self.idle[entry]
            self.idle_bytes -= entry.allocation.size
        return 0

    def _release(self, entry: Import) -> int:
        segment = entry.allocation.segment
        storage = segment.storage
        if storage is not None:
            self._evict(entry)
            del self.by_allocation[entry.allocation]
            self._forget(entry, None)
            call_unraisably(segment.release)
            finish = functools.partial(_give_back, storage.memory, entry)
            if wait_until(segment.is_released, _DRIVER_PATIENCE_SECONDS):
                finish()
            else:
                call_when(segment.is_released, finish)
        return 0

    def _unlist(self, entry: Import) -> int:
        known = self.spaces[entry.space]
        known.remove(entry)
        if not known.count:
            del self.spaces[entry.space]
        return 0

    def _forget(self, entry: Import, give_back: Callable[[], object] | None) -> None:
        self._unlist(entry)
        if entry.in_file is not None:
            self._unlist(entry.in_file)
        for other, shift in entry.allocation.aliases:
            other.aliases.remove((entry.allocation, -shift))
        entry.allocation.aliases = None
        if give_back is not None:
            give_back()


def _release_now(export: object) -> None:
    """With no GIL, its finaliser may be left to an idle thread. Ctrl-C can't cut this short."""
    if NO_GIL and isinstance(export, Export):
        sources, export.sources, export.held = export.sources, [], None
        for source in sources:
            if isinstance(source, memoryview):
                source.release()


def _give_back(memory: Memory, entry: Import) -> None:
    memory.release()
    _release_now(entry.founder)
    entry.founder = None
    entry.exports.clear()
