# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
# cython: auto_pickle=False
"""The records that every kind of memory keeps: segments, the allocations in them, and claims."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import cython

from allocator_core.system.cpython import never_drop
from allocator_core.system.intervals import Interval

if not cython.compiled:  # the .pxd imports these
    from allocator_core.contract import MemorySource
    from allocator_core.ordering.timeline import Event, Timeline
    from allocator_core.pool.memory import Memory
    from allocator_core.pool.pool import Pool
    from allocator_core.system.intervals import Intervals

    exchange_count: Any = None
    increase: Any = None
    origin_of: Any = None
    place_of: Any = None


@cython.no_gc
@cython.cclass
class Segment(Interval):
    """A slab of the pool or an import, as the backend has wrapped it. It is listed in `index`."""

    def __init__(self, access: Any, pool: Pool, index: Intervals, is_callers: bool) -> None:
        self.access, self.pool = access, pool
        self.timeline: Timeline = access.timeline
        self.storage: Any = access.storage  # None once released
        self.views = self.storage._views
        memory = self.storage.memory
        self.source: MemorySource = memory.source
        self.address: int = memory.host.address  # 0 for protected memory, which has none
        self.protected: bool = memory.protected
        self.read_only: bool = memory.read_only
        self.is_callers = is_callers  # a caller's own host memory, which the backend has not mapped
        self.open_claims = 0
        self.last_ticket = 0  # the last command that used any of it
        self.was_exposed = False
        self.spare_pages: list[Any] = []  # a copy-on-write mapping of it that no array is using
        self.released_storage: Any = None
        self.start, self.stop = self.address, self.address + memory.size if self.address else 0
        self.index = index
        self.index.add(self)

    @property
    def last_use(self) -> int:
        return cython.cast(cython.longlong, self.last_ticket)  # type: ignore[no-any-return]

    @property
    def purgeable(self) -> bool:
        return bool(self.access.purgeable)

    def release(self) -> None:
        with cython.critical_section(self):  # as the attribute's getter is
            storage, self.storage = self.storage, None
        if storage is not None:
            self.index.remove(self)
            self.released_storage = storage
            del self.spare_pages[:]
            try:
                storage.release()
            finally:
                self.access.release()

    def is_released(self) -> bool:
        storage = self.released_storage
        if storage is not None and not storage.is_released():
            return False
        self.released_storage = None
        return True

    def abandon(self) -> None:
        never_drop(self.storage)
        self.index.remove(self)


@cython.no_gc
@cython.cclass
class Claim(Interval):
    """The host's use of a range of an allocation: a map, or a view."""

    if TYPE_CHECKING:
        mode: str
        writes: bool
        is_view: bool
        is_open: bool
        is_ready: bool  # the host may touch the bytes
        transfers: list[Event]  # what must end before it is ready
        state: Any  # for the kind of memory to use


@cython.no_gc
@cython.freelist(8)
@cython.cclass
class Claims:
    """The open claims of one allocation, sorted so that a search meets only those that matter."""

    if TYPE_CHECKING:
        read_maps: Intervals
        write_maps: Intervals
        read_views: Intervals
        write_views: Intervals
        count: int
        arriving: list[Claim]  # those whose transfers may not have ended
        kernels: list[Any]  # those of the host's own running kernels, which are in no index
        frozen: list[Any]  # the ranges that other processes are reading

    def index_of(self, claim: Claim) -> Intervals:
        if claim.is_view:
            return self.write_views if claim.writes else self.read_views
        return self.write_maps if claim.writes else self.read_maps

    def first_in_the_way(self, start: int, stop: int, writes: bool, views_count: bool) -> Any:
        """A claim that overlaps a use of this range, where either of the two writes."""
        found = self.write_maps.first_overlapping(start, stop)
        if found is None and writes:
            found = self.read_maps.first_overlapping(start, stop)
        if found is None and views_count:
            found = self.write_views.first_overlapping(start, stop)
            if found is None and writes:
                found = self.read_views.first_overlapping(start, stop)
        return found


@cython.no_gc
@cython.cclass
class Allocation(Interval):
    """The bytes behind a region and its subregions: a block of the pool, or a whole import.

    As an interval it is its addresses. Every other range counts from its first byte.
    """

    if TYPE_CHECKING:
        block: Any  # NULL for an import, and once the pool has it back
        segment: Segment
        access: Any  # see `access_of`
        state: Any  # for the kind of memory to use
        offset: int  # in the segment
        address: int
        capacity: int
        size: int  # as the owner asked
        protected: bool
        holders: int  # regions, pins, and calls in progress
        pins: int  # the holders that outlast `close`: arrays and exported buffers
        device_exports: int  # the pins that belong to buffers of the device
        ticket: int  # the last command that used it, for this owner or an earlier one
        own_ticket: int  # the last that used it directly, and not through an alias
        written: int  # the last command that wrote it
        exposed: bool  # the owner may use it in commands of its own
        shared: bool  # someone else may read or write its host memory at any time
        has_gaps: bool  # it spans bytes of the caller's that weren't imported
        claims: Claims  # None until there has been one
        aliases: Any  # others on some of the same bytes, each with where it starts in this one

    def retain(self) -> None:
        increase(cython.address(self.holders), 1)

    def retain_if_held(self) -> bool:
        """`retain` for a caller that is no holder, while a finaliser may be dropping the last."""
        holders = self.holders
        while holders:
            if exchange_count(cython.address(self.holders), cython.address(holders), holders + 1):
                return True
        return False

    def drop(self) -> None:
        """One holder lets go. Safe in a finaliser."""
        if increase(cython.address(self.holders), -1) > 1:
            return
        block, self.block = self.block, cython.NULL
        if not block:
            return
        timeline = self.segment.timeline
        if self.exposed and not timeline.may_have_other_queues:
            # The owner's commands are on the one queue, ahead of any that the next owner gives.
            self.segment.pool.release(block, False, timeline.issued + 1, False)
        else:
            self.segment.pool.release(block, False, self.ticket, self.exposed)

    def pin(self) -> None:
        self.retain()
        increase(cython.address(self.pins), 1)
        if self.block:
            self.segment.pool.retain(self.block)

    def unpin(self, is_device_export: bool) -> None:
        """Safe in a finaliser."""
        pool = self.segment.pool
        pins = increase(cython.address(self.pins), -1) - 1
        if is_device_export:
            increase(cython.address(self.device_exports), -1)
        if pool.closed and self.exposed:
            pool.expect_work()
        if self.block:
            pool.release(self.block, True, 0, False)
        elif pool.closed and not pins:
            pool.unpinned_after_close()
        self.drop()

    def note_device_export(self) -> None:
        self.exposed = self.segment.was_exposed = True
        increase(cython.address(self.device_exports), 1)

    @property
    def is_pinned(self) -> bool:
        return bool(self.pins > 0)

    @property
    def has_device_exports(self) -> bool:
        return bool(self.device_exports > 0)

    @property
    def source(self) -> MemorySource:
        return self.segment.source

    def mark_as_shared(self) -> int:
        """Keep its block out of the cache, and clear what an earlier owner left after its end."""
        pool, host = self.segment.pool, self.memory().host
        pool.check_access(self.segment, True)
        if self.capacity > self.size:
            host.begin_access("rw")
            host.array(self.offset + self.size, self.capacity - self.size).fill(0)
            host.end_access("rw")
        self.shared = True
        pool.mark_as_shared(self.block)
        return 0

    def memory(self) -> Memory:
        """That of its whole segment."""
        return self.segment.storage.memory  # type: ignore[no-any-return]

    def view(self, start: int, size: int) -> Any:
        """`Storage.view`, with no Python call where that has it."""
        key = self.offset + start, size
        view = self.segment.views.get(key)
        return self.segment.storage.view(*key) if view is None else view

    def all_claims(self) -> Claims:
        if self.claims is None:
            claims = Claims.__new__(Claims)
            claims.read_maps = Intervals.__new__(Intervals)
            claims.write_maps = Intervals.__new__(Intervals)
            claims.read_views = Intervals.__new__(Intervals)
            claims.write_views = Intervals.__new__(Intervals)
            claims.arriving, claims.kernels, claims.frozen = [], [], []
            if self.claims is None:  # A finaliser may have come first.
                self.claims = claims
        return self.claims

    def with_aliases(self) -> list[tuple[Allocation, int]]:
        return [(self, 0), *(self.aliases or ())]

    def set_ticket(self, ticket: int) -> int:
        self.ticket = self.own_ticket = ticket
        if self.segment.last_ticket < ticket:
            self.segment.last_ticket = ticket
        if self.aliases:
            for alias, _ in self.aliases:
                if alias.ticket < ticket:
                    alias.ticket = ticket
        return 0

    def follow(self, events: list[Event]) -> int:
        """Take a ticket for the queue so far and for these events, which are off the timeline."""
        self.segment.timeline.prerequisites += events
        return self.set_ticket(self.segment.timeline.mark())

    def follow_exposed_alias(self) -> bool:
        """Follow the owner's own commands on an alias. Tell whether there may be any."""
        if self.aliases:
            for alias, _ in self.aliases:
                if alias.exposed:
                    self.set_ticket(self.segment.timeline.join())
                    return True
        return False

    def last_event(self) -> Event | None:
        """The event of its last command, unless that is over."""
        timeline = self.segment.timeline
        return None if timeline.reached(self.ticket) else timeline.event_for(self.ticket)

    def is_busy(self) -> bool:
        """Whether a command may still use it. This asks no driver, so a finaliser may."""
        return self.exposed or self.ticket > self.segment.timeline.completed

    def final_ticket(self, follows_owner: bool) -> int:
        """A ticket for its commands so far, and if asked, for its owner's own too."""
        if follows_owner and self.exposed:
            return self.segment.timeline.join()
        return self.ticket

    def wait(self) -> int:
        return self.segment.timeline.settle(self.ticket)

    def wait_for_aliases(self) -> int:
        """`wait`, if the last command came through an alias, or one may still be written."""
        must_wait = self.ticket > self.own_ticket
        for alias, _ in self.aliases or ():
            is_written = alias.written and alias.own_ticket > self.segment.timeline.completed
            must_wait = must_wait or is_written
        return self.wait() if must_wait else 0

    def wait_for_segment(self) -> int:
        return self.segment.timeline.settle(max(self.ticket, self.segment.last_ticket))

    def after_commands(self, action: Any) -> None:
        """Call `action` under the lock, once its commands so far are seen to be over."""
        self.segment.timeline.after(self.ticket, action)

    def report_failure(self, reads: bool) -> int:
        """Raise a failure that nobody has heard of, or one that spoilt the bytes to be read."""
        return self.segment.timeline.report(self.written if reads else 0)


def allocation_on(segment: Segment, offset: int, size: int) -> Allocation:
    """It has one holder."""
    allocation = Allocation.__new__(Allocation)
    allocation.segment, allocation.access = segment, segment.access
    allocation.offset, allocation.holders, allocation.protected = offset, 1, segment.protected
    allocation.size = allocation.capacity = size
    allocation.address = allocation.start = segment.address + offset
    allocation.stop = allocation.start + size
    return allocation


def allocation_of(block: Any) -> Allocation:
    """Take over a block from its owner."""
    place, origin = place_of(block), origin_of(block)
    allocation = allocation_on(cython.cast(Segment, origin.wrapper), origin.offset, place.size)
    allocation.block, allocation.capacity, allocation.ticket = block, place.capacity, origin.ticket
    return allocation
