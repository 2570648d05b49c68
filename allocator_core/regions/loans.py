# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
# cython: auto_pickle=False
"""Lends device memory to another API on the same device, and keeps the two in order.

They share no events, so the host does the waiting. While an allocation is lent, each launch on it
and each map of it first waits for the borrower's work, and is over before its call returns. A loan
that has ended keeps its memory until the borrower's work up to then is over.
"""

from __future__ import annotations

import functools
import sys
from typing import TYPE_CHECKING, Any

import cython

from allocator_core.errors import MappingError
from allocator_core.pool.attachment import Attachment
from allocator_core.regions.allocation import Lease
from allocator_core.system import background, lifecycle
from allocator_core.system.cpython import never_drop
from allocator_core.system.interrupts import uninterrupted
from allocator_core.system.intervals import Interval
from allocator_core.system.unraisable import report_unraisable

if not cython.compiled:  # the .pxd imports these
    from allocator_core.access.storage import Borrower
    from allocator_core.regions.allocation import Allocation
    from allocator_core.regions.claims import end_if_dropped, find_others_views, refuse_overlap
    from allocator_core.regions.coherence import (
        catch_up_with_owner,
        count_copy,
        mark_newer,
        set_ticket,
        track,
        upload,
    )
    from allocator_core.regions.manager import MemoryManager
    from allocator_core.regions.pins import Pin, make_pin
    from allocator_core.regions.region import MemoryRegion, make_region
    from allocator_core.system.interrupts import raise_later
    from allocator_core.system.intervals import Intervals

    NO_GIL = False

# A program that runs far ahead of its device would otherwise pile up blocks.
_MOST_RETURNED = 8


@cython.no_gc
@cython.cclass
class Record(Interval):
    """The borrower's addresses for one loan. It outlasts the `Loan`, which only its users hold."""

    if TYPE_CHECKING:
        pin: Pin
        is_marked: bool  # the loan has ended, and `event` follows the borrower's work until then
        event: Any  # None once that is over
        source: Any  # an import's array, while our commands up to `ticket` may be using it
        ticket: int


@cython.no_gc
@cython.cclass
class Loan(Lease):
    """While this lives, the borrower may use the memory at `address`."""

    if TYPE_CHECKING:
        loans: Loans
        record: Record
        source: Any
        address: int

    def __dealloc__(self) -> None:
        record = self.record
        if record is None:
            return
        if self.source is not None:
            allocation = record.pin.allocation
            if allocation.exposed or allocation.ticket > self.loans.manager.timeline.completed:
                record.source = self.source
        self.loans._take_back(record)

    def end_idle(self) -> None:
        """For a holder who knows that the borrower's work on the memory is over."""
        record = self.record
        self.record = None  # type: ignore[assignment]
        record.is_marked = True
        self.loans._take_back(record)


class Loans(Attachment):
    """One backend's loans to one borrower."""

    def __init__(self, manager: MemoryManager, borrower: Borrower) -> None:
        self.manager, self.borrower = manager, borrower
        self.generation, self.is_finalizing = lifecycle.fork_count(), sys.is_finalizing
        self.counts: dict[Allocation, int] = {}  # of its records
        self.originals: dict[Allocation, int] = {}  # the address of the array that each mirrors
        self.slab_addresses: dict[object, int] = {}
        self.by_address = Intervals()
        self.returned: list[Record] = []
        manager.pool.attach(self)

    def lend(self, region: MemoryRegion, size: int) -> Loan:
        """Wait for the commands on the region, and lend its first `size` bytes."""
        timeline = self.manager.timeline
        self.manager.pool.prepare()
        # First without the lock, so that other threads go on meanwhile.
        timeline.settle(region.require_live().segment.last_ticket)
        timeline.lock.enter()
        try:
            if NO_GIL:
                views: list[Any] = []
                stop = region.start + size
                find_others_views(region.require_live(), region.start, stop, True, views)
                end_if_dropped(self.manager, views)
                self.manager.pool.prepare()
            if len(self.returned) > _MOST_RETURNED:
                self._is_over(self.returned[0], True)
                self.collect(False)
            allocation = region.require_live()
            refuse_overlap(allocation, region.start, region.start + size, True, "export")
            loan = self._open(allocation, region.start, size)
            loan.record.pin.lease = region.lease
            if allocation in self.originals:
                loan.address = self.originals[allocation] + region.start
            self._hand_over(allocation, region.start, region.start + size)
            timeline.report(allocation.written)
        finally:
            timeline.lock.leave()
        return loan

    def _open(self, allocation: Allocation, start: int, size: int) -> Loan:
        record, loan = Record.__new__(Record), Loan.__new__(Loan)
        record.pin = make_pin(self.manager, allocation, start, size)
        loan.address = record.start = self._address_of(allocation) + start
        record.stop = record.start + size
        self.by_address.add(record)
        self.counts[allocation] = self.counts.get(allocation, 0) + 1
        loan.loans, loan.record = self, record
        return loan

    def _address_of(self, allocation: Allocation) -> int:
        """Where the borrower has it. A slab is mapped there at its first loan."""
        segment = allocation.segment
        if segment not in self.slab_addresses:
            memory = segment.storage.memory
            with uninterrupted:
                self.slab_addresses[segment] = self.borrower.map(memory)
                memory.give_back = functools.partial(
                    self._unmap, segment, memory.exported_size, memory.give_back
                )
                segment.storage.loans = self
        return self.slab_addresses[segment] + allocation.offset

    def _unmap(self, segment: object, size: int, give_back: Any) -> None:
        try:
            self.borrower.unmap(self.slab_addresses.pop(segment), size)
        finally:
            give_back()

    def region_at(self, backend: Any, address: int, size: int, source: Any) -> MemoryRegion | None:
        """A region on the bytes of the borrower's array `source`, if a loan holds them all."""
        with self.manager.timeline.lock:
            self.manager.pool.prepare()
            for record in self.by_address.overlapping(address, address + size):
                if record.start <= address and address + size <= record.stop:
                    allocation, start = record.pin.allocation, record.pin.start
                    start += address - record.start
                    allocation.retain()
                    region = make_region(self.manager, backend, allocation, start, size)
                    return self._as_import(region, source)
        return None

    def mirror(self, region: MemoryRegion, address: int, source: Any) -> None:
        """Make a new region stand for other memory, by a copy around each use."""
        with self.manager.timeline.lock:
            allocation = region.require_live()
            self._as_import(region, source)
            self.originals[allocation] = address

    def _as_import(self, region: MemoryRegion, source: Any) -> MemoryRegion:
        loan = self._open(region.require_live(), region.start, region.size)
        loan.source = source
        region.lease, region.imported, region.read_only = loan, True, source.read_only
        return region

    def before_use(self, allocation: Allocation, start: int, stop: int, reads: bool) -> None:
        """Ahead of a command or a map on a slab that has had a loan. Hold the lock."""
        if allocation in self.counts:
            self.borrower.finish()
            _trust_device(allocation, start, stop)
            if self.returned:
                self.collect(False)
            if reads and allocation in self.originals:
                self._hand_over(allocation, start, stop)
                original = self.originals[allocation]
                self._copy(self._address_of(allocation) + start, original + start, stop - start)
        allocation.segment.storage.acquire()

    def after_use(self, allocation: Allocation, start: int, stop: int, wrote: bool) -> None:
        """Its counterpart. The borrower may go on as soon as the caller does."""
        if allocation in self.counts:
            self._hand_over(allocation, start, stop)
            if wrote and allocation in self.originals:
                original = self.originals[allocation]
                self._copy(original + start, self._address_of(allocation) + start, stop - start)

    def before_export(self, allocation: Allocation, start: int, stop: int) -> None:
        """Ahead of the owner's own commands."""
        if allocation in self.originals:
            raise MappingError(
                "this region is a copy of another library's array, which your own commands "
                "wouldn't keep in step. Use backend.kernel, or make the array in our pool."
            )
        self.before_use(allocation, start, stop, True)

    def _hand_over(self, allocation: Allocation, start: int, stop: int) -> int:
        """Let the borrower use a range. A driver hands back only whole slabs."""
        manager, storage = self.manager, allocation.segment.storage
        if allocation.exposed:
            catch_up_with_owner(manager, allocation)
        upload(manager, allocation, start, stop)
        if manager.timeline.prerequisites:
            set_ticket(allocation, manager.timeline.mark())
        manager.timeline.settle(max(allocation.ticket, allocation.segment.last_ticket))
        storage.hand_back()
        if allocation.segment.was_exposed:  # Someone's own commands may come at any time.
            storage.acquire()
        return 0

    def _copy(self, target: int, source: int, size: int) -> int:
        if size:
            count_copy(self.manager, size, "on the device, for an array in other memory")
            self.borrower.copy(target, source, size)
        return 0

    def _take_back(self, record: Record) -> int:
        """Safe in a finaliser."""
        if self.is_finalizing() or self.generation != lifecycle.fork_count():
            if not self.is_finalizing():
                never_drop(record)
            return 0
        try:
            if not record.is_marked:
                record.event = self.borrower.mark()
                record.is_marked = True
        except KeyboardInterrupt as interrupt:
            raise_later(interrupt)
        except Exception as error:
            report_unraisable(error)
        self.returned.append(record)
        if self.manager.pool.closed:
            background.call_when(self._collect_after_close, _nothing)
        else:
            self.manager.pool.ask_for_attention()
        return 0

    def _collect_after_close(self) -> bool:
        lock = self.manager.timeline.lock
        if not lock.try_enter():
            return False
        try:
            return not self.collect(False)
        finally:
            lock.leave()

    def collect(self, wait: bool) -> bool:
        while self.returned:
            record = self.returned[0]
            if not self._is_over(record, wait):
                return True
            if self.returned and self.returned[0] is record:
                del self.returned[0]
                self._forget(record)
        return False

    def _is_over(self, record: Record, wait: bool) -> bool:
        timeline = self.manager.timeline
        if not record.is_marked:
            record.event, record.is_marked = self.borrower.mark(), True
        event = record.event
        if event is not None:
            if not self.borrower.has_passed(event, wait):
                return False
            if record.event is event:
                record.event = None
                self.borrower.recycle(event)
        if record.source is not None:
            record.ticket = record.ticket or timeline.join()
            if wait:
                timeline.settle(record.ticket)
            return timeline.reached(record.ticket)
        return True

    def _forget(self, record: Record) -> int:
        allocation = record.pin.allocation
        _trust_device(allocation, record.pin.start, record.pin.start + record.pin.size)
        self.by_address.remove(record)
        self.counts[allocation] -= 1
        if not self.counts[allocation]:
            del self.counts[allocation]
            self.originals.pop(allocation, None)
        record.pin = record.source = None  # type: ignore[assignment]
        return 0

    def closing(self) -> None:
        """Perhaps in a finaliser, which mustn't wait."""
        if self.collect(False):
            background.call_when(self._collect_after_close, _nothing)


def _trust_device(allocation: Allocation, start: int, stop: int) -> int:
    """The borrower may have written any of the range that the device has been given."""
    track(allocation)
    not_given = allocation.host_newer.within(start, stop)
    mark_newer(allocation, start, stop, False)
    for first, last in not_given:
        mark_newer(allocation, first, last, True)
    return 0


def _nothing() -> None:
    pass
