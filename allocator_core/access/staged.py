# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
# cython: auto_pickle=False
"""Memory of which the host and the device each have a copy."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import cython

from allocator_core.access.interface import Access
from allocator_core.errors import MappingError

if not cython.compiled:  # the .pxd imports these
    from numpy.typing import NDArray

    from allocator_core.access.allocation import Allocation, Claim
    from allocator_core.access.interface import Copies, access_of
    from allocator_core.access.storage import ArrayTransfers, Storage
    from allocator_core.ordering.timeline import Event, Timeline
    from allocator_core.system.intervals import RangeSet


@cython.no_gc
@cython.cclass
class Sides:
    """Which side has the newer bytes of an allocation. It is the allocation's `state`."""

    if TYPE_CHECKING:
        host_newer: RangeSet
        device_newer: RangeSet
        returning: RangeSet | None  # what is being written back, until the ticket `returned_at`
        returned_at: int

    def mark_newer(self, start: int, stop: int, on_host: bool) -> int:
        self.host_newer.assign(start, stop, on_host)
        self.device_newer.assign(start, stop, not on_host)
        return 0


class Staged(Access):
    """A byte is newer on the host, newer on the device, or neither, and moves only when needed.

    Those who share an allocation's host memory never map it. So it goes up before each command, and
    comes back after each that may write.
    """

    def __init__(self, storage: Storage, timeline: Timeline, copies: Copies) -> None:
        Access.__init__(self, storage, timeline, copies)
        self.exports_freely = True
        self.zero_copy, self.moves_arrays = False, not copies.are_forbidden

    def begin_host(self, allocation: Allocation, claim: Claim) -> None:
        if self.copies.are_forbidden:
            raise MappingError(
                f"require_zero_copy=True forbids mapping this {self.storage.memory.source.name} "
                "memory: the host and this device don't share it, so it would be copied."
            )
        if claim.mode != "discard":
            claim.transfers += self._download(allocation, claim.start, claim.stop)

    def end_host(self, allocation: Allocation, claim: Claim) -> None:
        if claim.is_ready and claim.writes:
            _sides_of(allocation).mark_newer(claim.start, claim.stop, True)

    def before_command(self, allocation: Allocation, start: int, stop: int, writes: bool) -> None:
        if allocation.state is None and not (writes or allocation.shared):
            return
        sides = _sides_of(allocation)
        if allocation.shared:
            self._distrust_device(allocation, start, stop)
        try:
            for first, last in sides.host_newer.within(start, stop):
                self.copies.count(last - first, "to the device")
                # The map that made these bytes newer has already waited for their last command.
                after = allocation.last_event() if allocation.shared else None
                event = self.storage.upload(allocation.offset + first, last - first, after)
                self.timeline.require(event)
                sides.host_newer.assign(first, last, False)
                # The next ticket covers the upload, even if its command is never enqueued.
                allocation.set_ticket(self.timeline.issued + 1)
        except BaseException:
            self._outlast_transfers(allocation)
            raise
        if writes and not allocation.shared:
            sides.mark_newer(start, stop, False)

    def after_command(self, allocation: Allocation, start: int, stop: int, writes: bool) -> None:
        if writes and allocation.shared:
            # Only now: had the command raised, a later map would undo its sharers' writes.
            _sides_of(allocation).mark_newer(start, stop, False)
            self._write_back(allocation, start, stop)

    def note_device_writes(self, allocation: Allocation, start: int, stop: int) -> None:
        sides = _sides_of(allocation)
        sides.device_newer.assign(start, stop, True)
        for first, last in sides.host_newer.within(start, stop):
            sides.device_newer.assign(first, last, False)

    def obstacle_to_export(self, allocation: Allocation, writes: bool) -> str | None:
        if allocation.shared:
            return (
                "this memory is shared and staged, so your own commands and its other users "
                "would overwrite each other. Use backend.kernel, or copy it into a new region."
            )
        return None

    def obstacle_to_sharing(self, allocation: Allocation) -> str | None:
        if allocation.device_exports > 0:
            return (
                "this region is staged, so your own commands and the descriptor's users would "
                "overwrite each other. Drop the device's buffers on it first."
            )
        return None

    def share(self, allocation: Allocation) -> None:
        self._write_back(allocation, 0, allocation.size)
        for claim in allocation.all_claims().arriving:
            allocation.follow(claim.transfers)
        allocation.exposed = False

    def upload_array(
        self, allocation: Allocation, start: int, data: NDArray[Any], transfers: ArrayTransfers
    ) -> None:
        self.copies.count(data.size, "to the device")
        _sides_of(allocation).mark_newer(start, start + data.size, False)
        transfers.upload(self.storage, allocation.offset + start, data)
        if self.timeline.prerequisites:  # The driver has the bytes, and the device may not.
            allocation.set_ticket(self.timeline.issued + 1)

    def download_array(
        self, allocation: Allocation, start: int, info: Any, transfers: ArrayTransfers
    ) -> tuple[NDArray[Any], Event] | None:
        stop = start + info.nbytes
        if _sides_of(allocation).device_newer.within(start, stop) != [(start, stop)]:
            return None
        array = transfers.new_array(info)
        self.copies.count(info.nbytes, "from the device")
        try:
            offset, data = allocation.offset + start, array.reshape(-1).view("u1")
            event = transfers.download(self.storage, offset, data, allocation.last_event())
        except BaseException:
            self._outlast_transfers(allocation)
            raise
        allocation.follow([event])
        return array, event

    def _download(self, allocation: Allocation, start: int, stop: int) -> list[Event]:
        """Start bringing a range up to date on the host."""
        sides, events, is_bracketed = _sides_of(allocation), [], False
        try:
            for first, last in _stale_on_host(allocation, start, stop):
                self.copies.count(last - first, "from the device")
                # A transfer writes the host's memory as a command would, so it needs the same turn.
                is_bracketed = access_of(allocation).acquire(allocation, True)
                after = allocation.last_event()
                event = self.storage.download(allocation.offset + first, last - first, after)
                sides.device_newer.assign(first, last, False)
                if event is not None:
                    events.append(event)
        except BaseException:
            self._outlast_transfers(allocation)
            raise
        if events and is_bracketed:
            allocation.follow(events)
        return events

    def _write_back(self, allocation: Allocation, start: int, stop: int) -> int:
        sides, events = _sides_of(allocation), self._download(allocation, start, stop)
        if events:
            allocation.follow(events)
            if sides.returning is None:
                sides.returning = RangeSet()
            sides.returning.assign(start, stop, True)
            sides.returned_at = allocation.ticket
        return 0

    def _distrust_device(self, allocation: Allocation, start: int, stop: int) -> int:
        """Mark a shared range for upload, but for bytes that are still on their way to the host.

        A driver may read the host's bytes as soon as an upload is enqueued, and NVIDIA's does.
        """
        allocation.wait_for_aliases()
        sides = _sides_of(allocation)
        if sides.returning is not None and self.timeline.reached(sides.returned_at):
            sides.returning = None
        sides.mark_newer(start, stop, True)
        if sides.returning is not None:
            for first, last in sides.returning.within(start, stop):
                sides.host_newer.assign(first, last, False)
        return 0

    def _outlast_transfers(self, allocation: Allocation) -> int:
        """After an exception, such as Ctrl-C, a transfer may be on its way whose event was lost."""
        transfers = self.timeline.pending_transfers()
        return allocation.follow(transfers) if transfers else 0


def _stale_on_host(allocation: Allocation, start: int, stop: int) -> list[tuple[int, int]]:
    """Bytes under a claim that writes are the host's already, and a download would undo writes."""
    claims, stale = allocation.all_claims(), []
    for first, last in _sides_of(allocation).device_newer.within(start, stop):
        for unviewed in claims.write_views.gaps(first, last):
            stale += claims.write_maps.gaps(unviewed[0], unviewed[1])
    return stale


def _sides_of(allocation: Allocation) -> Sides:
    if allocation.state is None:
        sides = Sides.__new__(Sides)
        sides.host_newer, sides.device_newer = RangeSet(), RangeSet()
        if allocation.state is None:  # A finaliser may have come first.
            allocation.state = sides
    return allocation.state  # type: ignore[no-any-return]
