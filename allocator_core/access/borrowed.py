"""The wrapper for device memory that another API on the same device, such as CUDA, may borrow."""

import collections
import functools
from collections.abc import Callable
from typing import Any, Protocol

from numpy.typing import NDArray

from allocator_core.access.allocation import Allocation, Claim
from allocator_core.access.interface import Access, follow_owner
from allocator_core.access.storage import ArrayTransfers, Memory
from allocator_core.access.wrapper import Wrapper
from allocator_core.ordering.timeline import Event
from allocator_core.system.interrupts import uninterrupted


class Borrower(Protocol):
    def map(self, memory: Memory) -> int:
        """Its address for the memory."""

    def unmap(self, address: int, size: int) -> None: ...

    def finish(self) -> None:
        """Wait for all its work so far."""

    def copy(self, target: int, source: int, size: int) -> None:
        """Copy on the device, and wait for that."""


class TakingTurns(Wrapper):
    """The two APIs share no events, so the host does the waiting.

    While an allocation is lent, each launch on it and each map of it first waits for the borrower's
    work, and is over before its call returns.
    """

    _borrower: Borrower  # from the first loan on, as are the next two
    _address: int
    _forget_ended_loans: Callable[[], object]

    def __init__(self, inner: Access) -> None:
        super().__init__(inner)
        self.moves_arrays = inner.moves_arrays
        self._loans = collections.defaultdict[Allocation, set[object]](set)
        self.originals: dict[Allocation, int] = {}
        """The address of the array elsewhere on the device for which an allocation stands."""

    def address_for(
        self, allocation: Allocation, borrower: Borrower, forget_ended_loans: Callable[[], object]
    ) -> int:
        """Return the borrower's address of the allocation. A slab is mapped there just once."""
        if not hasattr(self, "_address"):
            memory = self.storage.memory
            with uninterrupted:
                self._borrower, self._forget_ended_loans = borrower, forget_ended_loans
                self._address = borrower.map(memory)
                memory.give_back = functools.partial(
                    self._unmap, memory.exported_size, memory.give_back
                )
        return self._address + allocation.offset

    def _unmap(self, size: int, give_back: Callable[[], object]) -> None:
        try:
            self._borrower.unmap(self._address, size)
        finally:
            give_back()

    def begin_loan(self, allocation: Allocation, loan: object) -> None:
        self._loans[allocation].add(loan)

    def end_loan(self, allocation: Allocation, loan: object, start: int, stop: int) -> None:
        """The borrower's work on a lent range is over. Harmless twice, and if it never began."""
        if loan in self._loans[allocation]:
            self.note_device_writes(allocation, start, stop)
            self._loans[allocation].discard(loan)
        if not self._loans[allocation]:
            del self._loans[allocation]
            self.originals.pop(allocation, None)

    def hand_to_borrower(self, allocation: Allocation, start: int, stop: int) -> None:
        """Let the borrower use a range. A driver hands back only whole slabs."""
        follow_owner(allocation)
        self.inner.before_command(allocation, start, stop, False)
        allocation.wait_for_segment()
        self.storage.hand_back()
        if allocation.segment.was_exposed:  # Someone's own commands may come at any time.
            self.storage.acquire()

    def _take_turn(self, allocation: Allocation, start: int, stop: int, reads: bool) -> None:
        if allocation in self._loans:
            self._borrower.finish()
            self.note_device_writes(allocation, start, stop)
            self._forget_ended_loans()
            if reads and allocation in self.originals:
                self.hand_to_borrower(allocation, start, stop)
                self._copy(
                    self._address + allocation.offset, self.originals[allocation], start, stop
                )
        self.storage.acquire()

    def _end_turn(self, allocation: Allocation, start: int, stop: int, wrote: bool) -> None:
        if allocation in self._loans:
            self.hand_to_borrower(allocation, start, stop)
            if wrote and allocation in self.originals:
                self._copy(
                    self.originals[allocation], self._address + allocation.offset, start, stop
                )

    def _copy(self, target: int, source: int, start: int, stop: int) -> None:
        if start < stop:
            self.copies.count(stop - start, "on the device, for an array in other memory")
            self._borrower.copy(target + start, source + start, stop - start)

    def begin_host(self, allocation: Allocation, claim: Claim) -> None:
        self._take_turn(allocation, claim.start, claim.stop, claim.mode != "discard")
        self.inner.begin_host(allocation, claim)

    def end_host(self, allocation: Allocation, claim: Claim) -> None:
        self.inner.end_host(allocation, claim)
        if claim.is_ready and claim.writes:
            self._end_turn(allocation, claim.start, claim.stop, True)

    def before_command(self, allocation: Allocation, start: int, stop: int, writes: bool) -> None:
        self._take_turn(allocation, start, stop, True)
        self.inner.before_command(allocation, start, stop, writes)

    def after_command(self, allocation: Allocation, start: int, stop: int, writes: bool) -> None:
        self.inner.after_command(allocation, start, stop, writes)
        self._end_turn(allocation, start, stop, writes)

    def obstacle_to_export(self, allocation: Allocation, writes: bool) -> str | None:
        if allocation in self.originals:
            return (
                "this region is a copy of another library's array, which your own commands "
                "wouldn't keep in step. Use backend.kernel, or make the array in our pool."
            )
        return self.inner.obstacle_to_export(allocation, writes)

    def upload_array(
        self, allocation: Allocation, start: int, data: NDArray[Any], transfers: ArrayTransfers
    ) -> None:
        self._take_turn(allocation, start, start + data.size, False)
        self.inner.upload_array(allocation, start, data, transfers)
        self._end_turn(allocation, start, start + data.size, True)

    def download_array(
        self, allocation: Allocation, start: int, info: Any, transfers: ArrayTransfers
    ) -> tuple[NDArray[Any], Event] | None:
        self._take_turn(allocation, start, start + info.nbytes, True)
        download = self.inner.download_array(allocation, start, info, transfers)
        if download is not None:
            self._end_turn(allocation, start, start + info.nbytes, False)
        return download
