# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
# cython: auto_pickle=False
"""Lends blocks to pyopencl as buffers, and takes each back once no map is left on it.

The result of `map_to_host` holds the driver's buffer but not the Python one, so a dropped buffer
may still be in use. Only the driver knows, and a finaliser may not ask it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import cython

from allocator_core.interop.late_release import RootGuard
from allocator_core.pool import lifecycle
from allocator_core.system.background import call_when

if not cython.compiled:  # the .pxd imports these
    from allocator_core.pool.observer import show_in_tracemalloc
    from allocator_core.pool.pool import Pool
    from allocator_core.regions.region import MemoryRegion

_MOST_SEARCHED = 8
_MAP_COUNT = 0x1104  # CL_MEM_MAP_COUNT
_last_module = lifecycle.last_module


@cython.no_gc
@cython.cclass
class Loan:
    """A pinned block and the driver's view of it."""

    if TYPE_CHECKING:
        pin: Any
        view: Any
        handle: int
        root: Any
        guard: RootGuard | None

    def is_unmapped(self) -> bool:
        if self.view.get_info(_MAP_COUNT):
            return False
        # PoCL 3 counts a map on the root alone, but there only a map adds a reference to the view.
        return not self.root.get_info(_MAP_COUNT) or self.view.reference_count == 1

    def end(self) -> None:
        self.view = self.root = None
        self.pin = None

    def end_after_close(self, buffer_is_leaving: bool) -> int:
        """`buffer_is_leaving`: this runs inside the finaliser of the loan's buffer."""
        guard = self.guard
        if not self.is_unmapped():
            call_when(self.is_unmapped, self.end)
        elif guard is not None and buffer_is_leaving and self.view.reference_count == 2:
            with guard.ignoring_one_view():
                self.end()
        else:
            self.end()
        return 0


@cython.no_gc
@cython.freelist(8)
@cython.cclass
class Receipt:
    """Lives on a buffer, and returns its loan when that is dropped."""

    if TYPE_CHECKING:
        lender: Lender
        loan: Loan

    def __dealloc__(self) -> None:
        if self.loan is None:
            return
        if not self.lender.closed:
            self.lender.returned.append(self.loan)
            # `tracemalloc` is read with no call to the backend, and would show a leak.
            untracker, block = self.lender.pool.untracker, self.loan.pin.block
            if untracker is not None and block.holders == 1 and block in untracker.blocks:
                untracker._untrack(block)
        elif _last_module.intact and not self.lender.pool.orphaned:
            self.loan.end_after_close(True)


@cython.no_gc
@cython.cclass
class Lender:
    """One pool's loans. A returned one stays pinned until it is lent again or the pool asks."""

    def __init__(self, pool: Pool) -> None:
        from allocator_core.backends.opencl.exports import export

        self.from_int_ptr = export
        self.pool = pool
        self.returned: list[Loan] = []
        self.mapped: list[Loan] = []
        self.closed = False

    def lend(self, region: MemoryRegion) -> Any:
        loan = Loan.__new__(Loan)
        loan.view, loan.pin = region._expose()
        loan.handle = loan.view.int_ptr
        storage = loan.pin.block.slab.storage
        loan.root = storage._root
        # Any other buffer lies on the driver's memory, which the driver keeps for its users.
        if storage.zero_copy:
            loan.guard = RootGuard.of(storage)
        return self._buffer_for(loan)

    def lend_again(self, size: int) -> Any:
        """A buffer on a returned block of this size, where the pool would only hand it back."""
        pool, timeline = self.pool, self.pool.timeline
        if pool.needs_drain or pool.observer is not None or timeline.has_foreign_queues:
            return None
        count = len(self.returned)
        for index in range(count - 1, max(count - _MOST_SEARCHED, 0) - 1, -1):
            loan = self.returned[index]
            block = loan.pin.block
            if loan.pin.size != size or block.holders != 1 or block.epoch != pool.epoch:
                continue
            if block.host_newer is not None or block.slab.bracketed or loan.pin.keep is not None:
                continue
            del self.returned[index]
            if not loan.is_unmapped():
                self.mapped.append(loan)
                return None
            # A queue that joins later must follow the earlier owner's commands.
            block.ticket = block.slab.last_ticket = timeline.published = timeline.issued + 1
            block.written = 0
            show_in_tracemalloc(pool, block, block.size)
            return self._buffer_for(loan)
        return None

    def _buffer_for(self, loan: Loan) -> Any:
        buffer: Any = self.from_int_ptr(loan.view, loan.pin)
        receipt = Receipt.__new__(Receipt)
        receipt.lender, receipt.loan = self, loan
        buffer._allocator_core_receipt = receipt
        return buffer

    def take_back(self) -> int:
        while self.returned:
            loan = self.returned.pop()
            if not loan.is_unmapped():
                self.mapped.append(loan)
        return 0

    def flush(self) -> None:
        """Give the pool every block that is out of use."""
        while self.mapped:
            self.returned.append(self.mapped.pop())
        self.take_back()

    def close(self) -> None:
        self.closed = True
        self.flush()
        while self.mapped:
            cython.cast(Loan, self.mapped.pop()).end_after_close(False)
