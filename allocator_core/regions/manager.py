# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
# cython: auto_pickle=False
"""What the regions of one backend share."""

from __future__ import annotations

from typing import Any

import cython

from allocator_core.ordering.reuse import ReuseOrder
from allocator_core.pool.attachment import Attachment
from allocator_core.system.unraisable import call_unraisably, report_unraisable

if not cython.compiled:  # the .pxd imports these
    from allocator_core.ordering.timeline import Timeline
    from allocator_core.pool.pool import Pool
    from allocator_core.regions.allocation import Allocation, allocation_on
    from allocator_core.regions.host_launches import HostLaunches
    from allocator_core.system.intervals import Intervals

    increase: Any = None
    origin_of: Any = None
    place_of: Any = None


class MemoryManager(Attachment):
    """The pool, the timeline, and who has what mapped. It refers to no region and no backend."""

    def __init__(
        self,
        pool: Pool,
        timeline: Timeline,
        view_alignment: int,
        word_size: int,
        require_zero_copy: bool,
    ) -> None:
        self.pool, self.timeline = pool, timeline
        self.view_alignment, self.word_size = view_alignment, word_size
        self.require_zero_copy = require_zero_copy
        self.copy_total = 0
        self.imports: Any = None
        self.untracker: Any = None
        self.segments = Intervals()
        self.claims: dict[Any, Any] = {}  # the open mappings, each with its `Listing` or None
        self.claims_by_address: Any = None  # made when an import first needs it
        self.abandoned: list[tuple[Any, Allocation]] = []  # mappings whose region was dropped
        self.host_launches = HostLaunches(self.timeline.lock)
        pool.attach(self)
        pool.attach(ReuseOrder(timeline))

    @property
    def copied_bytes(self) -> int:
        return cython.cast(cython.longlong, self.copy_total)  # type: ignore[no-any-return]

    def allocation_of(self, block: Any) -> Allocation:
        """Take over a block from its owner."""
        place, origin = place_of(block), origin_of(block)
        segment = cython.cast(object, origin.wrapper)
        allocation = allocation_on(segment, origin.offset, place.size)
        allocation.block, allocation.capacity = block, place.capacity
        allocation.ticket = origin.ticket
        return allocation

    def drop(self, allocation: Allocation) -> None:
        """One holder lets go. Safe in a finaliser."""
        if increase(cython.address(allocation.holders), -1) > 1:
            return
        block, allocation.block = allocation.block, cython.NULL
        if block:
            self.pool.release(block, False, allocation.ticket, allocation.exposed)

    def collect(self, wait: bool) -> bool:
        while self.abandoned:
            claim, allocation = self.abandoned.pop()
            try:
                claim.end()
            except Exception as error:
                report_unraisable(error)
            except BaseException:
                self.abandoned.append((claim, allocation))
                raise
            self.drop(allocation)
        return False

    def closing(self) -> None:
        for claim in list(self.claims):
            call_unraisably(claim.end)
        self.collect(False)

    def enter_child(self) -> None:
        self.host_launches.forget_other_threads()
