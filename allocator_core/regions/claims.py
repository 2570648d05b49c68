# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
# cython: auto_pickle=False
"""Who has which bytes mapped, and the hand-over of those between the device and the host."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import cython
from cython.cimports.allocator_core.system.python_api import PyGC_Disable, PyGC_Enable
from cython.cimports.allocator_core.system.variables import references

from allocator_core.access.storage import Storage
from allocator_core.errors import MappingError
from allocator_core.system.garbage import collect_until
from allocator_core.system.interrupts import uninterrupted
from allocator_core.system.intervals import Interval
from allocator_core.system.unraisable import report_unraisable

if not cython.compiled:  # the .pxd imports these
    import weakref

    from numpy.typing import NDArray

    from allocator_core.ordering.timeline import Event
    from allocator_core.regions.allocation import Allocation
    from allocator_core.regions.coherence import (
        catch_up_with_owner,
        download,
        end_device_access,
        follow_events,
        follow_exposed_alias,
        last_event,
        mark_newer,
        publish,
    )
    from allocator_core.regions.fingerprints import mark_changes
    from allocator_core.regions.manager import MemoryManager
    from allocator_core.system.arrays import make_read_only
    from allocator_core.system.interrupts import raise_later
    from allocator_core.system.intervals import Intervals
    from allocator_core.system.ranges import RangeSet

    pthread_self = int

# Its `map` and `unmap` do nothing, and calling them would be a quarter of a map's time.
_PLAIN = cython.declare(object, Storage)
_DROP_THE_VIEW = (
    "A view of them is alive: drop what np.asarray, from_dlpack or memoryview returned, and all "
    "that was made from it without a copy. For an array to keep, use numpy()."
)


@cython.no_gc
@cython.cclass
class Claim(Interval):
    """The host's use of a range of an allocation, from `map` to `unmap`, or as a view.

    Only where one is a view may a claim overlap one that writes. Bytes under a claim that writes
    are the host's already, so a later one neither maps nor downloads them.
    """

    if TYPE_CHECKING:
        manager: MemoryManager
        allocation: Allocation
        mode: str
        writes: bool
        ticket: int
        transfers: list[Event]
        pieces: Any  # the ranges that it took from the device, or None for all of it
        fingerprints: Any  # of a view on staged memory
        earlier: Any  # its region's other read maps, while it is the newest
        thread: int  # that opened it
        is_view: bool
        is_open: bool
        is_ready: bool  # the host may touch the bytes
        is_in_bare_use: bool  # the caller has taken its array or address, with no `with`
        ended_with_one_holder: bool  # only a variable held its array when its `with` ended
        array: weakref.ref[NDArray[Any]] | None  # if it writes, or its views are counted

    def begin(self) -> int:
        """Start whatever must happen before the host looks."""
        manager, allocation = self.manager, self.allocation
        if allocation.exposed:
            catch_up_with_owner(manager, allocation)
        if allocation.aliases:
            follow_exposed_alias(manager, allocation)
        self.transfers = []
        if manager.require_zero_copy and not allocation.segment.zero_copy:
            raise MappingError(
                f"require_zero_copy=True forbids mapping memory of {manager.pool.upstream.name!r} "
                "here: the host and this device don't share it, so it would be copied."
            )
        if not allocation.segment.zero_copy and allocation.segment.storage.loans is not None:
            reads = self.mode != "discard"
            allocation.segment.storage.loans.before_use(allocation, self.start, self.stop, reads)
        if allocation.claims.count:
            self.pieces = self._not_yet_the_hosts()
            for first, last in self.pieces:
                self._take(first, last)
        else:
            self._take(self.start, self.stop)
        if allocation.segment.bracketed:
            end_device_access(manager, allocation)
        self.ticket = allocation.ticket
        return 0

    def _not_yet_the_hosts(self) -> list[tuple[int, int]]:
        left = RangeSet()
        left.assign(self.start, self.stop, True)
        arriving = {}
        for other in self.allocation.claims.overlapping(self.start, self.stop):
            if not other.is_ready:
                for event in other.transfers:
                    arriving[id(event)] = event
            if other.writes and (other.is_open or other.pieces is None):
                left.assign(other.start, other.stop, False)
            elif other.writes:
                for first, last in other.pieces:
                    left.assign(first, last, False)
        self.transfers += arriving.values()
        return left.within(self.start, self.stop)

    def _take(self, start: int, stop: int) -> int:
        manager, allocation = self.manager, self.allocation
        if not allocation.segment.zero_copy:
            if self.mode != "discard":
                self.transfers.extend(download(manager, allocation, start, stop))
        elif start < stop and type(allocation.segment.storage) is not _PLAIN:
            event = allocation.segment.storage.map(
                allocation.offset + start, stop - start, self.mode, last_event(manager, allocation)
            )
            if event is not None:
                self.transfers.append(event)
        return 0

    def _unmap(self) -> int:
        storage, offset = self.allocation.segment.storage, self.allocation.offset
        if type(storage) is _PLAIN:
            return 0
        if self.pieces is not None:
            for first, last in self.pieces:
                self.manager.timeline.require(
                    storage.unmap(offset + first, last - first, self.mode)
                )
        elif self.start < self.stop:
            size = self.stop - self.start
            self.manager.timeline.require(storage.unmap(offset + self.start, size, self.mode))
        return 0

    def _unmap_unless_relied_on(self) -> int:
        """Other claims may rely on this one's map. They get their own where the driver allows.

        Otherwise it stays, and keeps launches off, until the last of them ends.
        """
        claims, storage = self.allocation.claims, self.allocation.segment.storage
        has_maps = type(storage).unmap is not Storage.unmap
        if not (has_maps and self.writes and self.pieces != [] and self._overlaps_an_open_claim()):
            self._unmap()
        elif storage.can_remap:
            self._unmap()
            self._remap_for_others()
        else:
            self.is_view = True
            claims.add(self)
        for other in claims.overlapping(self.start, self.stop):
            if other.writes and not (other.is_open or other._overlaps_an_open_claim()):
                claims.remove(other)
                other._unmap()
        return 0

    def _remap_for_others(self) -> None:
        unmapped = RangeSet()
        for first, last in [(self.start, self.stop)] if self.pieces is None else self.pieces:
            unmapped.assign(first, last, True)
        for each in self.allocation.claims.overlapping(self.start, self.stop):
            other = cython.cast(Claim, each)
            if other.is_open and other.writes:
                for first, last in unmapped.within(other.start, other.stop):
                    other._take(first, last)
                    other.pieces.append((first, last))
                    unmapped.assign(first, last, False)
        for each in self.allocation.claims.overlapping(self.start, self.stop):
            other = cython.cast(Claim, each)
            if other.is_open and not other.writes and other.pieces is not None:
                missing = RangeSet()
                for first, last in unmapped.within(other.start, other.stop):
                    missing.assign(first, last, True)
                for first, last in other.pieces:
                    missing.assign(first, last, False)
                for first, last in missing.within(other.start, other.stop):
                    other._take(first, last)
                    other.pieces.append((first, last))

    def _overlaps_an_open_claim(self) -> bool:
        for other in self.allocation.claims.overlapping(self.start, self.stop):
            if other.is_open:
                return True
        return False

    def wait(self) -> int:
        """Called without the lock, so that other threads go on meanwhile."""
        if self.manager.pool.orphaned:
            self.manager.pool.prepare()
        timeline = self.manager.timeline
        # Transfers follow the commands, so waiting for them first saves a wake-up.
        arrived = True
        for event in self.transfers:
            arrived = timeline.wait_quietly(event) and arrived
        if not (self.transfers and timeline.reached(self.ticket)):
            timeline.settle(self.ticket)
        lock = timeline.lock
        lock.enter()
        try:
            if not self.is_open:
                raise MappingError("the region was unmapped or freed before its array was ready.")
            if not self.is_ready:
                if timeline.unreported is not None or timeline.failures:
                    timeline.report(0 if self.mode == "discard" else self.allocation.written)
                if not arrived:  # and another thread has taken the report
                    for event in self.transfers:
                        timeline.is_done(event)
                self.manager.pool.check_access(self.allocation.segment, False)
                if self.allocation.segment.bracketed:
                    with uninterrupted:
                        self.allocation.segment.host.begin_access(self.mode)
                        self.is_ready = True
                self.is_ready = True
        finally:
            lock.leave()
        return 0

    def end(self) -> None:
        """It waits for the device only to upload what another API is borrowing."""
        if self.is_open and (self.allocation.segment.bracketed or self.allocation.exposed):
            with uninterrupted:
                self._end()
        else:
            self._end()

    def _end(self) -> int:
        manager, allocation = self.manager, self.allocation
        lock = manager.timeline.lock
        lock.enter_regardless()
        try:
            if not self.is_open:
                return 0
            self.is_open = False
            allocation.claims.remove(self)
            allocation.segment.open_claims -= 1
            listing = manager.claims.pop(self)
            if listing is not None:
                manager.claims_by_address.remove(listing)
            with cython.critical_section(self):
                array = None if self.array is None else self.array()
            if array is not None:
                make_read_only(array)
            if manager.pool.orphaned:
                return 0
            # A finaliser or a signal handler may free the region meanwhile.
            allocation.retain()
            try:
                self._hand_to_device()
            finally:
                manager.drop(allocation)
        finally:
            lock.leave()
        return 0

    def _hand_to_device(self) -> int:
        manager, allocation = self.manager, self.allocation
        if self.is_ready and self.writes:
            if self.fingerprints:
                mark_changes(allocation, self.start, self.stop, self.fingerprints)
            else:
                mark_newer(allocation, self.start, self.stop, True)
            if self.stop - self.start == allocation.size:
                allocation.written = 0
        if allocation.segment.zero_copy and allocation.claims.count:
            self._unmap_unless_relied_on()
        elif allocation.segment.zero_copy:
            self._unmap()
        if not self.is_ready and self.transfers:
            # If one of them fails, so does this marker, and the next reader hears of it.
            follow_events(manager, allocation, self.transfers)
            if allocation.written and not manager.timeline.is_spoilt(allocation.written):
                allocation.written = allocation.ticket
        if self.is_ready and allocation.segment.bracketed:
            allocation.segment.host.end_access(self.mode)
        if allocation.exposed and not _stays_with_host(allocation):
            publish(manager, allocation, self.start, self.stop)
        if self.is_ready and self.writes and not allocation.segment.zero_copy:
            loans = allocation.segment.storage.loans
            if loans is not None:
                loans.after_use(allocation, self.start, self.stop, True)
        return 0

    def has_writable_views(self) -> bool:
        """Whether the one pin that is left may be more than this ended claim's read-only array.

        NumPy's views refer to that array's base. Any other kind refers to the array itself, and
        shows as a reference that isn't the variable of the `with`.
        """
        with cython.critical_section(self):
            array = None if self.array is None else self.array()
        if array is None or not self.writes:
            return array is None
        base = array.base
        # Each has one reference here, and the base has the array's.
        return not self.ended_with_one_holder or references(array) > 2 or references(base) > 2


def _stays_with_host(allocation: Allocation) -> bool:
    """What the device takes whole returns to it with the last map, and only for a held buffer."""
    if not (allocation.segment.bracketed and allocation.segment.storage.native):
        return False
    return not allocation.device_exports or is_kept_from_device(allocation, True)


def is_kept_from_device(allocation: Allocation, writes: bool) -> bool:
    """Whether the device takes this memory whole, and an open map of any part stands in the way."""
    storage = allocation.segment.storage
    if not (allocation.segment.bracketed and storage.native):
        return False
    readers_count = writes or not storage.reads_beside_host
    for other, shift in [(allocation, 0), *(allocation.aliases or ())]:
        if other.claims is not None:
            for claim in other.claims.overlapping(-shift, allocation.size - shift):
                if readers_count or claim.writes:
                    return True
    return False


def refuse_overlap(allocation: Allocation, start: int, stop: int, writes: bool, action: str) -> int:
    if allocation.aliases:
        for alias, shift in allocation.aliases:
            _refuse_claimed(alias, start - shift, stop - shift, writes, action)
    return _refuse_claimed(allocation, start, stop, writes, action)


def _refuse_claimed(
    allocation: Allocation, start: int, stop: int, writes: bool, action: str
) -> int:
    if allocation.claims is not None and allocation.claims.count:
        for claim in allocation.claims.overlapping(start, stop):
            # Only the device races with a view. A claim with no manager stands for other processes.
            if claim.is_view if action == "map" else action == "view" and claim.manager is not None:
                continue
            if writes or claim.writes:
                if _is_open_view(claim) and _have_ended(claim.manager, [claim]):
                    return _refuse_claimed(allocation, start, stop, writes, action)
                advice = _DROP_THE_VIEW if claim.is_view else "Unmap them first."
                raise MappingError(
                    f"cannot {action} bytes {start} to {stop}: bytes {claim.start} to {claim.stop} "
                    f"are mapped {claim.mode!r}. {advice}"
                )
    return 0


def find_others_views(
    allocation: Allocation, start: int, stop: int, writes: bool, found: list[Claim]
) -> int:
    """List those that are in a command's way and that other threads made."""
    for other, shift in [(allocation, 0), *(allocation.aliases or ())]:
        if other.claims is not None:
            for claim in other.claims.overlapping(start - shift, stop - shift):
                is_in_the_way = (writes or claim.writes) and _is_open_view(claim)
                if is_in_the_way and claim.thread != pthread_self():
                    found.append(claim)
    return 0


def end_if_dropped(manager: MemoryManager, views: list[Claim]) -> int:
    """With no GIL, their finalisers may be waiting for those threads. It may let go of the lock."""
    if views and not _have_ended(manager, views):
        collect = functools.partial(collect_until, functools.partial(_have_ended, manager, views))
        if manager.timeline.lock.depth > 1:  # The outer call can't be left halfway.
            collect()
        else:
            manager.timeline.lock.call_without(collect)
    return 0


def _is_open_view(claim: Claim) -> bool:
    return claim.is_view and claim.is_open and claim.manager is not None


def _have_ended(owner: Any, views: list[Claim]) -> bool:
    """It first ends those whose finalisers found the lock taken."""
    manager = cython.cast(MemoryManager, owner)
    with manager.timeline.lock:
        manager.collect(False)
        return not any([cython.cast(Claim, view).is_open for view in views])  # noqa: C419


def open_claim(
    manager: MemoryManager, allocation: Allocation, start: int, stop: int, mode: str, is_view: bool
) -> Claim:
    claim = Claim.__new__(Claim)
    claim.manager = manager
    claim.allocation = allocation
    claim.start = start
    claim.stop = stop
    claim.mode = mode
    claim.writes = mode != "r"
    claim.thread = pthread_self()
    if is_view:
        claim.is_view = True
    if allocation.claims is None:
        allocation.claims = Intervals()
    refuse_overlap(allocation, start, stop, claim.writes, "view" if is_view else "map")
    claim.begin()
    claim.is_open = True
    allocation.claims.add(claim)
    allocation.segment.open_claims += 1
    manager.claims[claim] = None
    if manager.claims_by_address is not None:
        _list_by_address(claim)
    return claim


def open_claims(newest: Claim | None) -> list[Claim]:
    """Those of the region whose newest claim this is."""
    if newest is None:
        return []
    claims = [earlier for earlier in newest.earlier or () if earlier.is_open]
    if newest.is_open:
        claims.append(newest)
    return claims


def abandon(claim: Claim) -> None:
    """For the finaliser of an open claim's region. Unless it is a view, the next call ends it.

    After a view there may be no next call: another process, or the owner's own queue, goes on.
    """
    manager = claim.manager
    lock = manager.timeline.lock
    claim.allocation.retain()
    if claim.is_view and not lock.is_mine() and lock.try_enter():
        try:
            claim.end()
        except KeyboardInterrupt as interrupt:
            raise_later(interrupt)
        except Exception as error:
            report_unraisable(error)
        finally:
            lock.leave()
    if claim.is_open:
        manager.abandoned.append((claim, claim.allocation))
        manager.pool.ask_for_attention()
    else:
        manager.drop(claim.allocation)


@cython.no_gc
@cython.cclass
class Listing(Interval):
    """The addresses of a claim."""

    if TYPE_CHECKING:
        claim: Claim


def _list_by_address(claim: Claim) -> int:
    first = claim.allocation.segment.address + claim.allocation.offset
    listing = Listing.__new__(Listing)
    listing.claim, listing.start, listing.stop = claim, first + claim.start, first + claim.stop
    claim.manager.claims_by_address.add(listing)
    if claim.is_open:
        claim.manager.claims[claim] = listing
    else:  # A finaliser has ended it meanwhile.
        claim.manager.claims_by_address.remove(listing)
    return 0


def _start_index(manager: MemoryManager) -> int:
    # A finaliser would miss a mapping that isn't listed yet, or have its own listed twice.
    collecting = PyGC_Disable()
    try:
        manager.claims_by_address = Intervals()
        for claim in list(manager.claims):
            _list_by_address(claim)
    finally:
        if collecting:
            PyGC_Enable()
    return 0


def claim_around(manager: MemoryManager, start: int, stop: int) -> Claim | None:
    """The open mapping, if any, that holds all these addresses."""
    if manager.claims_by_address is None:
        # Only a program that imports its own mapped arrays pays for the index.
        for segment in manager.segments.overlapping(start, stop):
            if segment.open_claims:
                break
        else:
            return None
        _start_index(manager)
    for listing in manager.claims_by_address.overlapping(start, stop):
        if listing.start <= start and stop <= listing.stop:
            return listing.claim  # type: ignore[no-any-return]
    return None
