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


@cython.no_gc
@cython.freelist(8)
@cython.cclass
class DriverMap(Interval):
    """One call of `Storage.map` that has not been undone."""

    if TYPE_CHECKING:
        mode: str


class DriverMapped(Access):
    """A driver refuses to map bytes that are mapped for writing, while views may overlap anything.

    So the driver's maps for writing belong to the allocation, as its `state`, and each lasts until
    no claim touches it. A reading claim keeps its own maps of the rest, as its `state`.
    """

    def __init__(self, storage: Storage, timeline: Timeline, copies: Copies) -> None:
        Access.__init__(self, storage, timeline, copies)
        self.purgeable = True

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
            self._unmap(allocation, claim.state.pop())
        write_maps, claims = _write_maps_of(allocation), allocation.claims
        if not write_maps.count:
            return
        # Skipping what other views still cover keeps the end of one of many views cheap.
        for start, stop in claims.write_views.gaps(claim.start, claim.stop):
            for mapped in write_maps.overlapping(start, stop):
                if claims.first_in_the_way(mapped.start, mapped.stop, True, True) is None:
                    write_maps.remove(mapped)
                    self._unmap(allocation, mapped)

    def _unmap(self, allocation: Allocation, mapped: DriverMap) -> int:
        offset, size = allocation.offset + mapped.start, mapped.stop - mapped.start
        self.timeline.require(self.storage.unmap(offset, size, mapped.mode))
        return 0

    def is_kept_from_device(
        self, allocation: Allocation, start: int, stop: int, writes: bool
    ) -> bool:
        """A map outlasts the claim that made it while a view is left on another part of it."""
        return _write_maps_of(allocation).first_overlapping(start, stop) is not None


def _write_maps_of(allocation: Allocation) -> Intervals:
    if allocation.state is None:
        allocation.state = Intervals.__new__(Intervals)
    return allocation.state  # type: ignore[no-any-return]
