# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
# cython: auto_pickle=False
"""Host access: who has which bytes mapped, and the arrays that keep them alive."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import cython
from cython.cimports.allocator_core.system.python_api import PyGC_Disable, PyGC_Enable
from cython.cimports.cpython.buffer import PyBuffer_FillInfo
from cython.cimports.cpython.weakref import PyWeakref_NewRef

from allocator_core.errors import MappingError
from allocator_core.pool import lifecycle
from allocator_core.system.intervals import Interval

if not cython.compiled:  # the .pxd imports these
    import weakref

    from numpy.typing import NDArray

    from allocator_core.ordering.timeline import Event
    from allocator_core.pool.blocks import Block
    from allocator_core.pool.pool import Pool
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
    from allocator_core.system.arrays import array_on, make_read_only
    from allocator_core.system.intervals import Intervals

_last_module = lifecycle.last_module


@cython.no_gc
@cython.cclass
class Claim(Interval):
    """The host's use of a range of a block, from `map` to `unmap`."""

    if TYPE_CHECKING:
        pool: Pool
        block: Block
        mode: str
        writes: bool
        ticket: int
        transfers: list[Event]
        is_open: bool
        is_ready: bool  # the host may touch the bytes
        array: weakref.ref[NDArray[Any]] | None

    def begin(self) -> int:
        """Start whatever must happen before the host looks."""
        pool, block = self.pool, self.block
        if block.exposed:
            catch_up_with_owner(pool, block)
        if block.aliases:
            follow_exposed_alias(pool, block)
        self.transfers = []
        if block.slab.zero_copy:
            if self.start < self.stop:
                event = block.slab.storage.map(
                    block.offset + self.start,
                    self.stop - self.start,
                    self.mode,
                    last_event(pool, block),
                )
                if event is not None:
                    self.transfers.append(event)
        elif pool.require_zero_copy:
            raise MappingError(
                f"require_zero_copy=True forbids mapping memory of {pool.upstream.name!r} here: "
                "the host and this device don't share it, so it would be copied."
            )
        elif self.mode != "discard":
            self.transfers = download(pool, block, self.start, self.stop)
            # Another reader's download of the same bytes may still be on its way.
            if block.claims.count:
                for other in block.claims.overlapping(self.start, self.stop):
                    self.transfers += other.transfers
        if block.slab.bracketed:
            end_device_access(pool, block)
        self.ticket = block.ticket
        return 0

    def wait(self) -> int:
        """Called without the lock, so that other threads go on meanwhile."""
        if self.pool.orphaned:
            self.pool.prepare()
        timeline = self.pool.timeline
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
                    timeline.report(0 if self.mode == "discard" else self.block.written)
                if not arrived:  # and another thread has taken the report
                    for event in self.transfers:
                        timeline.is_done(event)
                if self.pool.guards is not None:
                    self.pool.guards.before_map(self.block)
                if self.block.slab.bracketed:
                    self.block.slab.host.begin_access(self.mode)
                self.is_ready = True
        finally:
            lock.leave()
        return 0

    def end(self) -> None:
        """Never waits for the device."""
        pool, block = self.pool, self.block
        lock = pool.timeline.lock
        lock.enter()
        try:
            if not self.is_open:
                return
            self.is_open = False
            block.claims.remove(self)
            block.slab.open_claims -= 1
            listing = pool.claims.pop(self)
            if listing is not None:
                pool.claims_by_address.remove(listing)
            array = None if self.array is None else self.array()
            if array is not None:
                make_read_only(array)
            if pool.orphaned:
                return
            # A finaliser or a signal handler may free the region meanwhile.
            block.holders += 1
            try:
                self._hand_to_device()
            finally:
                pool.drop(block)
        finally:
            lock.leave()

    def _hand_to_device(self) -> int:
        pool, block = self.pool, self.block
        if self.is_ready and self.writes:
            mark_newer(block, self.start, self.stop, True)
            if self.stop - self.start == block.size:
                block.written = 0
        if block.slab.zero_copy and self.start < self.stop:
            pool.timeline.require(
                block.slab.storage.unmap(
                    block.offset + self.start, self.stop - self.start, self.mode
                )
            )
        if not self.is_ready and self.transfers:
            # If one of them fails, so does this marker, and the next reader hears of it.
            follow_events(pool, block, self.transfers)
            if block.written and not pool.timeline.is_spoilt(block.written):
                block.written = block.ticket
        if self.is_ready and block.slab.bracketed:
            block.slab.host.end_access(self.mode)
        if block.exposed:
            publish(pool, block, self.start, self.stop)
        return 0


def refuse_overlap(block: Block, start: int, stop: int, writes: bool, action: str) -> int:
    if block.aliases:
        for alias, shift in block.aliases:
            _refuse_claimed(alias, start - shift, stop - shift, writes, action)
    return _refuse_claimed(block, start, stop, writes, action)


def _refuse_claimed(block: Block, start: int, stop: int, writes: bool, action: str) -> int:
    if block.claims is not None and block.claims.count:
        for claim in block.claims.overlapping(start, stop):
            if writes or claim.writes:
                raise MappingError(
                    f"cannot {action} bytes {start} to {stop}: bytes {claim.start} to {claim.stop} "
                    f"are mapped {claim.mode!r}. Unmap them first."
                )
    return 0


def open_claim(pool: Pool, block: Block, start: int, stop: int, mode: str) -> Claim:
    claim = Claim.__new__(Claim)
    claim.pool = pool
    claim.block = block
    claim.start = start
    claim.stop = stop
    claim.mode = mode
    claim.writes = mode != "r"
    if block.claims is None:
        block.claims = Intervals()
    refuse_overlap(block, start, stop, claim.writes, "map")
    claim.begin()
    claim.is_open = True
    block.claims.add(claim)
    block.slab.open_claims += 1
    pool.claims[claim] = None
    if pool.claims_by_address is not None:
        _list_by_address(claim)
    return claim


@cython.no_gc
@cython.cclass
class Listing(Interval):
    """The addresses of a claim."""

    if TYPE_CHECKING:
        claim: Claim


def _list_by_address(claim: Claim) -> int:
    first = claim.block.slab.address + claim.block.offset
    listing = Listing.__new__(Listing)
    listing.claim, listing.start, listing.stop = claim, first + claim.start, first + claim.stop
    claim.pool.claims_by_address.add(listing)
    if claim.is_open:
        claim.pool.claims[claim] = listing
    else:  # A finaliser has ended it meanwhile.
        claim.pool.claims_by_address.remove(listing)
    return 0


def _start_index(pool: Pool) -> int:
    # A finaliser would miss a mapping that isn't listed yet, or have its own listed twice.
    collecting = PyGC_Disable()
    try:
        pool.claims_by_address = Intervals()
        for claim in list(pool.claims):
            _list_by_address(claim)
    finally:
        if collecting:
            PyGC_Enable()
    return 0


def claim_around(pool: Pool, start: int, stop: int) -> Claim | None:
    """The open mapping, if any, that holds all these addresses."""
    if pool.claims_by_address is None:
        # Only a program that imports its own mapped arrays pays for the index.
        for slab in pool.by_address.overlapping(start, stop):
            if slab.open_claims:
                break
        else:
            return None
        _start_index(pool)
    for listing in pool.claims_by_address.overlapping(start, stop):
        if listing.start <= start and stop <= listing.stop:
            return listing.claim  # type: ignore[no-any-return]
    return None


@cython.no_gc
@cython.freelist(8)
@cython.cclass
class Pin:
    """Keeps a block's memory in place. It is an array's base, so it offers no way to let go."""

    if TYPE_CHECKING:
        pool: Pool
        block: Block
        start: int
        size: int
        writable: bool
        claim: Claim | None  # if set, the bytes are writable only while it is open
        keep: object
        lease: object  # as the region's

    @cython.annotation_typing(True)  # type: ignore[untyped-decorator]
    def __getbuffer__(self, view: cython.pointer[cython.Py_buffer], flags: cython.int):  # type: ignore
        if self.block is None:
            raise BufferError("this Pin holds no memory")
        address = self.block.slab.address + self.block.offset + self.start
        writable = self.writable and (self.claim is None or self.claim.is_open)
        PyBuffer_FillInfo(
            view, self, cython.cast(cython.p_void, address), self.size, not writable, flags
        )

    def __dealloc__(self) -> None:
        if self.block is not None:
            if self.pool.closed and self.block.exposed:
                self.pool.unseen_work = True
            self.pool.unpin(self.block)
            if self.pool.closed and not self.block.slab.pins and _last_module.intact:
                lifecycle.release_from_finaliser(self.pool)


def make_pin(pool: Pool, block: Block, start: int, size: int) -> Pin:
    pin = Pin.__new__(Pin)
    pool.pin(block)
    pin.pool = pool
    pin.block = block
    pin.start = start
    pin.size = size
    pin.writable = True
    return pin


def make_array(pin: Pin, info: Any) -> NDArray[Any]:
    array = array_on(pin, pin.block.slab.address + pin.block.offset + pin.start, pin.size, info)
    if not pin.writable:
        make_read_only(array)
    return array


@cython.no_gc
@cython.freelist(8)
@cython.cclass
class Mapping:
    """What `map` returns. Take the ndarray with `with`, which also unmaps, or from `array`."""

    if TYPE_CHECKING:
        claim: Claim
        pin: Any
        info: Any
        taken: NDArray[Any] | None

    def __init__(self) -> None:
        raise TypeError("a Mapping comes from region.map() or tensor.map()")

    @property
    def array(self) -> NDArray[Any]:
        """The mapped memory. It turns read-only at unmap, and keeps its memory alive."""
        # Another thread or a finaliser may end the mapping, or take the array, at any call.
        pin, array = self.pin, self.taken
        if pin is None or not self.claim.is_open:
            raise MappingError("this mapping has ended. Map the region again.")
        if array is not None:
            return array
        if not self.claim.is_ready:
            self.claim.wait()
        array = make_array(pin, self.info)
        reference = PyWeakref_NewRef(array, None)
        if self.taken is not None:
            return self.taken
        self.claim.array = reference
        self.taken = array
        if not self.claim.writes or not self.claim.is_open:
            pin.writable = False
            make_read_only(array)
        return array

    def __enter__(self) -> NDArray[Any]:
        try:
            return self.array
        except BaseException:
            self.__exit__(None, None, None)
            raise

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self.claim is not None:
            self.claim.end()
        self.taken = self.pin = None
