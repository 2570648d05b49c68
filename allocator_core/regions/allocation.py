# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
# cython: auto_pickle=False
"""What regions lie on: segments of wrapped memory, and the allocations in them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import cython

from allocator_core.system.cpython import never_drop
from allocator_core.system.intervals import Interval

if not cython.compiled:  # the .pxd imports these
    from allocator_core.access.storage import Storage
    from allocator_core.system.host import HostMemory
    from allocator_core.system.intervals import Intervals

    exchange_count: Any = None
    increase: Any = None


@cython.no_gc
@cython.cclass
class Segment(Interval):
    """A slab of the pool or an import, as the backend has wrapped it. It is listed in `index`."""

    def __init__(self, storage: Storage, index: Intervals) -> None:
        self.storage: Any = storage  # None once released
        self.host: HostMemory = storage.memory.host
        self.source, self.views = storage.memory.source, storage._views
        self.address, self.size = self.host.address, storage.memory.size
        # Protected memory has no address.
        Interval.__init__(self, self.address, self.address + self.size if self.address else 0)
        self.zero_copy = storage.zero_copy
        self.protected = storage.memory.protected
        # Something must happen before and after the device uses it.
        self.bracketed = storage.native or self.host.bracketed
        self.open_claims = 0
        self.last_ticket = 0  # the last command that used any of it
        self.was_exposed = False
        self.is_callers = False  # a caller's own host memory, which the backend has not mapped
        self.released_storage: Any = None
        self.index = index
        self.index.add(self)

    @property
    def last_use(self) -> int:
        return cython.cast(cython.longlong, self.last_ticket)  # type: ignore[no-any-return]

    @property
    def purgeable(self) -> bool:
        return self.zero_copy and not self.bracketed

    def release(self) -> None:
        with cython.critical_section(self):  # as the attribute's getter is
            storage, self.storage = self.storage, None
        if storage is not None:
            self.index.remove(self)
            self.released_storage = storage
            storage.release()

    def is_released(self) -> bool:
        storage = self.released_storage
        if storage is not None and not storage.is_released():
            return False
        self.released_storage = None
        return True

    def abandon(self) -> None:
        never_drop(self.storage)
        self.index.remove(self)


@cython.no_gc
@cython.freelist(16)
@cython.cclass
class Allocation:
    """The bytes behind a region and its subregions: a block of the pool, or a whole import."""

    if TYPE_CHECKING:
        block: Any  # NULL for an import, and once the pool has it back
        segment: Segment
        offset: int
        capacity: int
        size: int  # as the owner asked
        holders: int  # regions, pins, and calls in progress
        pins: int  # the holders that outlast `close`: arrays and exported buffers
        device_exports: int  # the pins that belong to buffers of the device
        ticket: int  # the last command that used it, for this owner or an earlier one
        own_ticket: int  # the last that used it directly, and not through an alias
        written: int  # the last command that wrote it
        exposed: bool  # the owner may use it in commands of its own
        shared: bool  # someone else may read or write its host memory at any time
        claims: Any  # the open mappings, once there has been one
        aliases: Any  # others on some of the same bytes, each with where it starts in this
        host_newer: Any  # RangeSets, once a copy has to be kept in step
        device_newer: Any
        initialised: (
            Any  # what either side has written. Elsewhere they differ, and neither is newer
        )
        returning: Any  # what a shared one is writing back, until the ticket `returned_at`
        returned_at: int

    def retain(self) -> None:
        """Add a holder, for `MemoryManager.drop` to take away."""
        increase(cython.address(self.holders), 1)

    def retain_if_held(self) -> bool:
        """`retain` for a caller that is no holder, while a finaliser may be dropping the last."""
        holders = self.holders
        while holders:
            if exchange_count(cython.address(self.holders), cython.address(holders), holders + 1):
                return True
        return False


def allocation_on(segment: Segment, offset: int, size: int) -> Allocation:
    """It has one holder."""
    allocation = Allocation.__new__(Allocation)
    allocation.segment, allocation.offset, allocation.holders = segment, offset, 1
    allocation.size = allocation.capacity = size
    return allocation


@cython.no_gc
@cython.cclass
class Lease:
    """Stands for memory that a region only borrows. Its subregions and arrays all refer to it."""

    if TYPE_CHECKING:
        extent: int  # if not 0, the allocation's descriptor holds so many bytes, then padding
        advice: str | None  # for whoever tries to write to it, if it is read-only
        counts_views: bool  # its owner asks `Claim.has_writable_views`

    def wait(self) -> None:
        """`free` calls this before it lets go."""

    def after_free(self) -> None:
        """`free` calls this once it has let go, with the lock."""

    def before_export(self) -> None:
        """`fileno` calls this before it gives out the descriptor."""

    def keep_out_of_cache(self) -> None:
        """Have an import's descriptor closed once it is unused."""

    def close_descriptor(self) -> None:
        """Have a new import go on with its mapping alone."""
