# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""The book of a backend's imports: which memory is wrapped, who uses it, and what is cached.

Memory is known by its range in a space: this process's addresses, one file, or one device buffer.
An import that lies within an earlier one shares its block. Blocks that otherwise overlap are each
other's aliases, and so share their tickets and their conflicts. A caller's mapping of a file is
listed under its addresses and under the file.

Callers hold the timeline's lock, except for `Lease` and what its finaliser calls.
"""

from __future__ import annotations

import functools
import os
import resource
import weakref
from typing import TYPE_CHECKING, Any

import cython

from allocator_core.contract import MemorySource
from allocator_core.system.intervals import Interval
from allocator_core.system.unraisable import call_unraisably

if not cython.compiled:  # the .pxd imports these
    from collections.abc import Callable

    from allocator_core.pool.blocks import Block, Slab
    from allocator_core.pool.pool import Pool
    from allocator_core.regions.coherence import catch_up_with_owner
    from allocator_core.regions.storage import Storage
    from allocator_core.system.address_space import AddressSpace
    from allocator_core.system.intervals import Intervals

_MOST_CACHED = 64


class Import(Interval):
    """A wrapped range. It is in use while it has `exports`, one for each lease."""

    if TYPE_CHECKING:
        block: Block
        space: Any  # None for addresses
        source: MemorySource
        read_only: bool
        reusable: bool  # may stay wrapped once nobody uses it
        is_own: bool  # the pool's block, whose descriptor was given out
        exports: dict[int, object]
        founder: object  # the first export, which alone is sure to cover the whole range
        place: Any  # as `AddressSpace.survey` gave it
        witness: Any  # a weak reference to an object that keeps this place while it lives
        in_file: Import | None  # its listing under the file


@cython.no_gc
@cython.freelist(8)
@cython.cclass
class Lease:
    """One call's use of an import. Its regions, and the arrays on them, refer to it."""

    if TYPE_CHECKING:
        book: Imports
        entry: Import
        number: int
        ticket: int  # the block's, when the lease began

    def wait(self) -> None:
        """Wait until the device is done with the caller's memory."""
        pool, block = self.book.pool, self.entry.block
        with pool.timeline.lock:
            # The driver itself keeps a device buffer for as long as it needs it.
            if pool.closed or pool.orphaned or self.entry.source == MemorySource.Gralloc:
                return
            if block.exposed:
                catch_up_with_owner(pool, block)
        pool.timeline.settle(block.ticket)

    def __dealloc__(self) -> None:
        if self.book is None or self.book.pool.closed:
            return
        pool, block = self.book.pool, self.entry.block
        if block.exposed or block.ticket > max(self.ticket, pool.timeline.completed):
            self.book.ended.append((self.entry, self.number))
            pool.needs_drain = True
        else:
            self.book.end_lease(self.entry, self.number)


class Imports:
    """Each imported block has one holder here, so the pool never takes it for one of its own."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.spaces: dict[Any, Intervals] = {}
        self.addresses = AddressSpace()
        # The staged blocks of which someone holds a device buffer.
        self.lent_buffers: weakref.WeakValueDictionary[Block, Any] = weakref.WeakValueDictionary()
        self.by_block: dict[Block, Import] = {}
        self.idle: dict[Import, None] = {}  # the cache, longest idle first
        self.ended: list[tuple[Import, int]] = []  # leases that may still have commands
        self.unused: list[Import] = []  # to release
        self.leases = self.idle_bytes = 0
        self.most_bytes = pool.most_idle_bytes
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self.most_entries = min(_MOST_CACHED, descriptors // 16)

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
            if entry.block.holders if entry.is_own else entry.exports:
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
            is_import = self.by_block.get(entry.block) is entry
            if is_import and not entry.exports and entry.block.holders == 1:
                self._release(entry)
        return self.overlapping(space, start, stop)

    def add(self, space: Any, start: int, storage: Storage, reusable: bool) -> Import:
        block = Block.__new__(Block)
        block.slab = Slab(storage)
        block.slab.is_lent = space is None
        block.size = block.capacity = storage.memory.size
        block.holders = 1
        # A device buffer's owner uses it in commands, and any other owner through its bytes.
        block.exposed = storage.memory.source == MemorySource.Gralloc
        block.shared = not block.exposed
        block.aliases = []
        self._link_aliases(space, start, block)
        entry = self.by_block[block] = self._enter(space, start, block)
        self.pool.by_address.add(block.slab)
        entry.reusable = reusable
        return entry

    def note_place(self, entry: Import, place: Any) -> int:
        """Let a range of addresses meet the other names of its pages."""
        entry.place = place
        if place is not None and place[0] is not None:
            self._link_aliases(place[0], place[1], entry.block)
            entry.in_file = self._enter(place[0], place[1], entry.block)
        return 0

    def _link_aliases(self, space: Any, start: int, block: Block) -> int:
        for other in self.overlapping(space, start, start + block.size):
            shift = other.start - start
            if (other.block, shift) not in block.aliases:
                block.aliases.append((other.block, shift))
                other.block.aliases.append((block, -shift))
                block.ticket = max(block.ticket, other.block.ticket)
        return 0

    def note_export(self, block: Block) -> None:
        """Remember one of the pool's blocks by its descriptor, which may come back to us."""
        memory = block.slab.storage.memory
        status = os.fstat(memory.handle)
        block.aliases = []
        entry = self._enter((status.st_dev, status.st_ino), 0, block)
        entry.is_own = True
        memory.give_back = functools.partial(self._forget, entry, memory.give_back)

    def lend(self, block: Block) -> object:
        """A token that keeps the block in `lent_buffers`."""
        return self.lent_buffers.setdefault(block, set())

    def _enter(self, space: Any, start: int, block: Block) -> Import:
        entry = Import.__new__(Import)
        entry.block = block
        entry.space = space
        entry.start = start
        entry.stop = start + block.size
        entry.source = block.slab.storage.memory.source
        entry.read_only = block.slab.storage.memory.read_only
        entry.exports = {}
        known = self.spaces.get(space)
        if known is None:
            known = self.spaces.setdefault(space, Intervals())
        known.add(entry)
        return entry

    def lease(self, entry: Import, export: object) -> Lease:
        """Keep `export` until the lease is dropped and the commands from its time are over."""
        lease = Lease.__new__(Lease)
        self.leases += 1
        lease.number = self.leases
        if not entry.exports:
            self._evict(entry)
            entry.founder = export
        entry.exports[lease.number] = export
        lease.entry = entry
        lease.ticket = entry.block.ticket
        lease.book = self
        return lease

    def end_lease(self, entry: Import, number: int) -> None:
        # Dropping an export can run any code, so these two go only once the book is in order.
        _export, _founder = entry.exports.pop(number, None), entry.founder
        if entry.exports or entry.block.slab.storage is None:
            return
        if entry.reusable:
            entry.founder = None
            self.idle[entry] = None
            self.idle_bytes += entry.block.size
            if len(self.idle) <= self.most_entries and self.idle_bytes <= self.most_bytes:
                return
        else:
            self.unused.append(entry)
        self.pool.needs_drain = True

    def collect(self, wait: bool) -> None:
        """Do what finalisers have left. With `wait`, wait for the device and empty the cache."""
        timeline = self.pool.timeline
        while self.ended:
            entry, number = self.ended.pop()
            if entry.block.exposed:
                catch_up_with_owner(self.pool, entry.block)
                if len(entry.exports) == 1 and entry.block.shared:
                    entry.block.exposed = False
            timeline.after(entry.block.ticket, functools.partial(self.end_lease, entry, number))
        if wait:
            timeline.settle_followers()
            self.addresses.close()
        while self.idle and (
            wait or len(self.idle) > self.most_entries or self.idle_bytes > self.most_bytes
        ):
            entry = next(iter(self.idle))
            self._evict(entry)
            entry.reusable = False
            self.unused.append(entry)
        unused, self.unused = self.unused, []
        for entry in unused:
            if entry.block.holders > 1 or entry.exports:
                # A dropped region's mapping, which the next drain ends.
                self.unused.append(entry)
            else:
                self._release(entry)

    def forget_parent(self) -> None:
        """After a fork, the descriptor would go on describing the parent's addresses."""
        self.addresses.close()

    def release_unpinned(self) -> bool:
        """For a closed pool whose commands are over. Tell whether nothing is left."""
        del self.ended[:], self.unused[:]
        self.addresses.close()
        for entry in list(self.by_block.values()):
            if not entry.block.pins:
                self._release(entry)
        return not self.by_block

    def _evict(self, entry: Import) -> int:
        if entry in self.idle:
            del self.idle[entry]
            self.idle_bytes -= entry.block.size
        return 0

    def _release(self, entry: Import) -> int:
        storage, entry.block.slab.storage = entry.block.slab.storage, None
        if storage is not None:
            self._evict(entry)
            del self.by_block[entry.block]
            self.pool.by_address.remove(entry.block.slab)
            self._forget(entry, None)
            call_unraisably(storage.release)
            storage.memory.release()
            entry.founder = None
            entry.exports.clear()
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
        for other, shift in entry.block.aliases:
            other.aliases.remove((entry.block, -shift))
        entry.block.aliases = None
        if give_back is not None:
            give_back()
