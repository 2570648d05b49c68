# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
# cython: auto_pickle=False
"""Memory that the device uses in place, and that the host may touch only while a driver maps it."""

from __future__ import annotations

from typing import TYPE_CHECKING

import cython

from allocator_core.access.interface import Access
from allocator_core.system.intervals import Interval

if not cython.compiled:  # the .pxd imports these
    from allocator_core.access.allocation import Allocation, Claim
    from allocator_core.access.interface import Copies
    from allocator_core.access.storage import Storage
    from allocator_core.ordering.timeline import Timeline
    from allocator_core.system.intervals import Intervals

_MOST_SPARE_MAPS = cython.declare(cython.Py_ssize_t, 16)  # A driver may search them at each unmap.


@cython.no_gc
@cython.cclass
class DriverMap(Interval):
    """One call of `Storage.map` that has not been undone."""

    if TYPE_CHECKING:
        mode: str
        # The rest is for a spare map of `MappedAhead`.
        ticket: int  # of the command that made it ahead, if one did
        was_used: bool  # by the host
        is_undone: bool  # for the command that is being enqueued


class DriverMapped(Access):
    """A driver refuses to map bytes that are mapped for writing, while views may overlap anything.

    So the driver's maps for writing belong to the allocation, as its `state`, and each lasts until
    no claim touches it. A reading claim keeps its own maps of the rest, as its `state`.
    """

    def __init__(self, storage: Storage, timeline: Timeline, copies: Copies) -> None:
        Access.__init__(self, storage, timeline, copies)
        self.purgeable = self.exports_freely = True

    def begin_host(self, allocation: Allocation, claim: Claim) -> None:
        write_maps, claim.state = _write_maps_of(allocation), []
        # Bytes under a view that writes are mapped, perhaps in very many pieces.
        for first, last in allocation.claims.write_views.gaps(claim.start, claim.stop):
            for start, stop in write_maps.gaps(first, last):
                mapped = self._map(allocation, claim, start, stop)
                if claim.writes:
                    write_maps.add(mapped)
                else:
                    claim.state.append(mapped)

    def _map(self, allocation: Allocation, claim: Claim, start: int, stop: int) -> DriverMap:
        mapped, after = DriverMap.__new__(DriverMap), allocation.last_event()
        mapped.start, mapped.stop, mapped.mode = start, stop, claim.mode
        event = self.storage.map(allocation.offset + start, stop - start, claim.mode, after)
        if event is not None:
            claim.transfers.append(event)
        return mapped

    def end_host(self, allocation: Allocation, claim: Claim) -> None:
        while claim.state:
            self._end_map(allocation, claim, claim.state.pop())
        write_maps, claims = _write_maps_of(allocation), allocation.claims
        if not write_maps.count:
            return
        # Skipping what other views still cover keeps the end of one of many views cheap.
        for start, stop in claims.write_views.gaps(claim.start, claim.stop):
            for mapped in write_maps.overlapping(start, stop):
                if claims.first_in_the_way(mapped.start, mapped.stop, True, True) is None:
                    write_maps.remove(mapped)
                    self._end_map(allocation, claim, mapped)

    def _end_map(self, allocation: Allocation, claim: Claim, mapped: DriverMap) -> int:
        offset, size = allocation.offset + mapped.start, mapped.stop - mapped.start
        self.timeline.require(self.storage.unmap(offset, size, mapped.mode))
        return 0

    def is_kept_from_device(
        self, allocation: Allocation, start: int, stop: int, writes: bool
    ) -> bool:
        """A map outlasts the claim that made it while a view is left on another part of it."""
        return _write_maps_of(allocation).first_overlapping(start, stop) is not None


class MappedAhead(DriverMapped):
    """For a storage whose maps cost only a wait for the driver's threads.

    A map outlasts its claim as a spare. The storage's `unmap_in_order` undoes it just before the
    next command on its bytes, and `map_in_order` makes it again just after. So a loop that writes,
    launches and reads waits only once.
    """

    def __init__(self, storage: Storage, timeline: Timeline, copies: Copies) -> None:
        DriverMapped.__init__(self, storage, timeline, copies)
        self.spare_maps = Intervals()  # By the storage's offsets. No other map overlaps one.

    def _map(self, allocation: Allocation, claim: Claim, start: int, stop: int) -> DriverMap:
        first, last = allocation.offset + start, allocation.offset + stop
        while (spare := self.spare_maps.first_overlapping(first, last)) is not None:
            fits = spare.start == first and spare.stop == last and not spare.is_undone
            if fits and (spare.mode != "r") == claim.writes and not self.timeline.failures:
                self.spare_maps.remove(spare)
                spare.start, spare.stop = start, stop
                return spare  # type: ignore[no-any-return]
            self._drop(spare)
        return DriverMapped._map(self, allocation, claim, start, stop)

    def _end_map(self, allocation: Allocation, claim: Claim, mapped: DriverMap) -> int:
        first, last = allocation.offset + mapped.start, allocation.offset + mapped.stop
        is_alone = self.spare_maps.first_overlapping(first, last) is None
        if not (is_alone and claim.is_ready and _may_have_spares(allocation)):
            return DriverMapped._end_map(self, allocation, claim, mapped)
        if self.spare_maps.count >= _MOST_SPARE_MAPS:
            for spare in self.spare_maps.members():
                if spare.ticket <= self.timeline.completed:
                    self._drop(spare)
        mapped.start, mapped.stop, mapped.was_used = first, last, True
        self.spare_maps.add(mapped)
        self.exports_freely = False
        return 0

    def _drop(self, spare: DriverMap) -> int:
        self.spare_maps.remove(spare)
        self.exports_freely = not self.spare_maps.count
        if not spare.is_undone:
            size = spare.stop - spare.start
            self.timeline.require(self.storage.unmap(spare.start, size, spare.mode))
        return 0

    def before_command(self, allocation: Allocation, start: int, stop: int, writes: bool) -> None:
        first, last = allocation.offset + start, allocation.offset + stop
        for spare in self.spare_maps.overlapping(first, last) if self.spare_maps.count else ():
            # One that reaches further may cover bytes that this allocation's ticket doesn't.
            if spare.start < first or spare.stop > last:
                self._drop(spare)
            elif not spare.is_undone:
                ticket, spare.is_undone = self._next_ticket(allocation), True
                event = self.storage.unmap_in_order(spare.start, spare.stop - spare.start)
                self.timeline.record(ticket, event)

    def after_command(self, allocation: Allocation, start: int, stop: int, writes: bool) -> None:
        first, last = allocation.offset + start, allocation.offset + stop
        # The host will probably read what the command wrote, and refill what it only read.
        is_output = writes or allocation.written == allocation.ticket
        for spare in self.spare_maps.overlapping(first, last) if self.spare_maps.count else ():
            if spare.is_undone and spare.was_used and _may_have_spares(allocation):
                spare.mode = "r" if is_output or spare.mode == "r" else "rw"
                spare.ticket = self._next_ticket(allocation)
                event = self.storage.map_in_order(spare.start, spare.stop - spare.start, spare.mode)
                spare.was_used = spare.is_undone = False
                self.timeline.record(spare.ticket, event)
            elif spare.is_undone:
                self._drop(spare)

    def _next_ticket(self, allocation: Allocation) -> int:
        if self.timeline.prerequisites:
            self.timeline.mark()
        ticket = self.timeline.issue()
        allocation.set_ticket(ticket)
        return ticket


def _may_have_spares(allocation: Allocation) -> bool:
    """Whether all use of its bytes passes through its own `Access`, and no claim is open."""
    if not allocation.block or allocation.exposed or allocation.shared or allocation.aliases:
        return False
    return allocation.claims is None or not allocation.claims.count


def _write_maps_of(allocation: Allocation) -> Intervals:
    if allocation.state is None:
        allocation.state = Intervals.__new__(Intervals)
    return allocation.state  # type: ignore[no-any-return]
