"""Lends device memory to CUDA's libraries, and takes it back once their work on it is over."""

import contextlib
import functools
from typing import Any

from allocator_core.access.allocation import Allocation
from allocator_core.backends.cuda.gpu import Gpu
from allocator_core.pool.attachment import Attachment, is_over
from allocator_core.regions import lending
from allocator_core.regions.dlpack import DeviceArray
from allocator_core.regions.manager import MemoryManager
from allocator_core.regions.pins import Lease
from allocator_core.regions.region import MemoryRegion
from allocator_core.system import background, lifecycle
from allocator_core.system.cpython import never_drop
from allocator_core.system.intervals import Interval, Intervals

# A program that runs far ahead of its device would otherwise pile up blocks.
_MOST_RETURNED = 8


class LentRange(Interval):
    """CUDA's addresses for one loan. It outlasts the `Loan`, which only its users hold."""

    pin: object
    allocation: Allocation
    offset: int  # in the allocation
    is_marked = False  # the loan has ended, and `event` follows CUDA's work until then
    event: Any = None  # None once that is over
    source: DeviceArray | None = None  # an import's, while our commands may be using it
    ticket: int | None = None  # the last of those commands


class Loan(Lease):
    """While this lives, CUDA may use the memory at `address`."""

    __slots__ = ("address", "lent")
    address: int
    lent: LentRange


class Loans(Attachment):
    """One backend's. An ended loan keeps its memory until CUDA's work up to then is over."""

    def __init__(self, manager: MemoryManager, gpu: Gpu) -> None:
        self._manager, self._pool, self._gpu = manager, manager.pool, gpu
        self._forks = lifecycle.fork_count()
        self._by_address = Intervals()
        self._returned: list[LentRange] = []
        self._pool.attach(self)

    def lend(self, region: MemoryRegion, size: int) -> Loan:
        """Wait for the commands on the region, and lend its first `size` bytes."""
        # First without the lock, so that other threads go on meanwhile.
        lending.wait_for_segment(region)
        with self._manager.lock:
            if len(self._returned) > _MOST_RETURNED:
                self._is_over(self._returned[0], True)
                self.collect(False)
            pin, allocation, start = lending.hold(region, size, True)
            loan = self._open(pin, allocation, start, size)
            if allocation in allocation.access.originals:
                loan.address = allocation.access.originals[allocation] + start
            allocation.access.hand_to_borrower(allocation, start, start + size)
            allocation.report_failure(True)
        return loan

    def _open(self, pin: object, allocation: Allocation, start: int, size: int) -> Loan:
        loan, forget_ended = Loan(), functools.partial(self.collect, False)
        loan.address = allocation.access.address_for(allocation, self._gpu, forget_ended) + start
        loan.lent = lent = LentRange(loan.address, loan.address + size)
        lent.pin, lent.allocation, lent.offset = pin, allocation, start
        # First, so that the loan's end undoes the rest wherever Ctrl-C comes.
        loan.at_end = functools.partial(self._take_back, lent)
        self._by_address.add(lent)
        allocation.access.begin_loan(allocation, lent)
        return loan

    def find(self, address: int, size: int) -> tuple[Allocation, int] | None:
        """The allocation and the start in it of bytes that one loan holds. Hold the lock."""
        for lent in self._by_address.overlapping(address, address + size):
            if lent.start <= address and address + size <= lent.stop:
                return lent.allocation, lent.offset + address - lent.start
        return None

    def import_in_place(
        self, backend: Any, allocation: Allocation, start: int, size: int, source: DeviceArray
    ) -> MemoryRegion:
        """A region on the bytes of CUDA's array `source`. Hold the lock."""
        region = lending.region_on(backend, allocation, start, size)
        self._make_import(region, source)
        return region

    def mirror(self, region: MemoryRegion, address: int, source: DeviceArray) -> None:
        """Make a new region stand for other memory, by a copy around each use."""
        with self._manager.lock:
            allocation = self._make_import(region, source)
            allocation.access.originals[allocation] = address

    def _make_import(self, region: MemoryRegion, source: DeviceArray) -> Allocation:
        loan = self._open(*lending.hold(region, region.size, False), region.size)
        loan.lent.source = source
        lending.mark_as_import(region, loan, source.read_only)
        return loan.lent.allocation

    def _take_back(self, lent: LentRange) -> None:
        """Safe in a finaliser."""
        if self._forks != lifecycle.fork_count():
            never_drop(lent)
            return
        if not lent.allocation.is_busy():
            lent.source = None
        try:
            self._mark(lent)
        finally:
            self._returned.append(lent)
            if self._pool.closed:
                background.call_when(self._collect_after_close, int)
            else:
                self._pool.ask_for_attention()

    def _mark(self, lent: LentRange) -> None:
        if not lent.is_marked:
            lent.event, lent.is_marked = self._gpu.mark(), True

    def _collect_after_close(self) -> bool:
        if not self._manager.lock.try_enter():
            return False
        try:
            return not self.collect(False)
        finally:
            self._manager.lock.leave()

    def collect(self, wait: bool) -> bool:
        while self._returned:
            lent = self._returned[0]
            if not self._is_over(lent, wait):
                return True
            # Each step may come twice: after Ctrl-C, or if a finaliser has collected meanwhile.
            stop = lent.offset + lent.stop - lent.start
            lent.allocation.access.end_loan(lent.allocation, lent, lent.offset, stop)
            for members in (self._by_address, self._returned):
                with contextlib.suppress(ValueError):
                    members.remove(lent)
            lent.pin = lent.source = None
        return False

    def _is_over(self, lent: LentRange, wait: bool) -> bool:
        self._mark(lent)
        if (event := lent.event) is not None:
            if not self._gpu.has_passed(event, wait):
                return False
            if lent.event is event:
                lent.event = None
                self._gpu.recycle(event)
        if lent.source is None:
            return True
        if lent.ticket is None:
            lent.ticket = lent.allocation.final_ticket(True)
        return is_over(self._manager.timeline, lent.ticket, wait)

    def closing(self) -> None:
        """Perhaps in a finaliser, which mustn't wait."""
        if self.collect(False):
            background.call_when(self._collect_after_close, int)
