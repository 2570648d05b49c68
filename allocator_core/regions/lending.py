# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""All that the borrowers of a region's memory need from its inside: other processes, and CUDA.

A channel keeps a region on each buffer, called `whole` here, and lends a frame's region from it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import cython

from allocator_core.contract import MemorySource
from allocator_core.regions.pins import Lease

if not cython.compiled:  # the .pxd imports these
    from collections.abc import Callable

    import numpy as np
    from numpy.typing import NDArray

    from allocator_core.access.allocation import Allocation
    from allocator_core.access.interface import access_of, end_owners_turn, is_up_to_date
    from allocator_core.regions.manager import LOAN, MAP, Readers
    from allocator_core.regions.pins import Pin, call_at_end
    from allocator_core.regions.region import MemoryRegion, make_region


@cython.no_gc
@cython.cclass
class FrameLease(Lease):
    """A frame's region, subregions, arrays and exported buffers all refer to it.

    `free` needn't wait for kernels, as the memory stays held until they end.
    """

    if TYPE_CHECKING:
        whole: MemoryRegion


def lend(whole: MemoryRegion, lease: FrameLease, size: int, read_only: bool) -> MemoryRegion:
    """A region on the first `size` bytes of `whole`, which holds `lease`."""
    allocation = whole.require_live()
    allocation.retain()
    region = make_region(whole.manager, whole._backend, allocation, whole.start, size)
    region.read_only, region.lease = read_only, lease
    lease.whole, lease.extent, lease.is_recycled = whole, size, True
    return region


def lease_of(region: MemoryRegion) -> Any:
    """The lease under any that were added to it. Raises if the region has been freed."""
    with cython.critical_section(region):
        lease = region.lease
    region.require_live()
    while lease is not None and lease.inner is not None:
        lease = lease.inner
    return lease


@cython.no_gc
@cython.freelist(8)
@cython.cclass
class Frozen:
    """Until it ends or is dropped, it holds a region's memory and lease, and forbids writes."""

    if TYPE_CHECKING:
        pin: Pin | None
        readers: Readers
        notices: list[tuple[set[object], Any]] | None  # each one's holders, and its `at_end`
        has_writable_view: bool  # one was alive at the start, and can't be stopped

    @property
    def is_over(self) -> Callable[[], object] | None:
        """Asked before a write is refused, under the backend's lock. If true, the write goes on."""
        return self.readers.is_over

    @is_over.setter
    def is_over(self, ask: Callable[[], object] | None) -> None:
        with cython.critical_section(self.readers):
            self.readers.is_over = ask

    def _stand_in(self) -> int:
        """Be counted by each `on_release`, in place of holding its lease.

        With no GIL, that lease's finaliser would be left to the very thread that awaits the call.
        """
        lease = self.pin.lease  # type: ignore[union-attr]
        while lease is not None:
            if lease.holders is not None:
                self.notices = [*(self.notices or ()), (lease.holders, lease.at_end)]
                lease.holders.add(self.readers)
                self.pin.lease = lease.inner  # type: ignore[union-attr]
            lease = lease.inner
        return 0

    def end(self) -> None:
        """It takes no lock. It may drop the region's lease, and so run its owner's finalisers."""
        with cython.critical_section(self):
            pin, self.pin = self.pin, None
        if pin is not None:
            self.readers.has_ended = True
            pin.allocation.claims.frozen.remove(self.readers)
            pin.let_go()
            for holders, at_end in self.notices or ():
                holders.discard(self.readers)
                call_at_end(at_end)

    def __dealloc__(self) -> None:
        Frozen.end(self)


def freeze(region: MemoryRegion) -> Frozen:
    """Make the bytes ready for other processes to read. Raises if some are mapped for writing."""
    frozen, readers, manager = Frozen.__new__(Frozen), Readers.__new__(Readers), region.manager
    readers.start, readers.stop = region.start, region.start + region.size
    frozen.readers, stop = readers, readers.stop
    manager.lock.enter()
    try:
        while manager.make_way(region._require_usable("publish"), region.start, stop, False, MAP):
            pass
        allocation = region.require_live()
        allocation.all_claims().frozen.append(readers)
        try:
            frozen.pin = region._pin(region.size)
        except BaseException:
            allocation.claims.frozen.remove(readers)
            raise
        frozen._stand_in()
        for alias, shift in allocation.with_aliases():
            claims = alias.claims
            if claims is not None and claims.write_views.first_overlapping(
                region.start - shift, stop - shift
            ):
                frozen.has_writable_view = True
        is_ready = is_up_to_date(allocation)
    finally:
        manager.lock.leave()
    if not is_ready:
        finish_writes(region)
    return frozen


def own_descriptor(region: MemoryRegion) -> tuple[int, int] | None:
    """The descriptor at whose start the region lies, and how many of its bytes may not be zero.

    As after `fileno`, the memory is shared from now on. None if there is no such descriptor.
    """
    with region.manager.lock:
        allocation = region._require_usable("publish")
        if (
            region.start
            or allocation.source != MemorySource.DmaBuf
            or descriptor_number(region) < 0
        ):
            return None
        if not allocation.shared and access_of(allocation).obstacle_to_sharing(allocation):
            return None
        return region._share(), allocation.size


def has_parts(whole: MemoryRegion) -> bool:
    """Whether any region that was lent from `whole` is left, or a subregion of one."""
    allocation = whole.allocation
    # In this order, a pin that goes meanwhile can only raise the difference.
    holders = allocation.holders
    holders -= allocation.pins
    # `whole` is a holder, and so is its import if it is one.
    return holders > 1 + (whole.lease is not None)  # type: ignore[no-any-return]


def count_pins(region: MemoryRegion) -> int:
    """The arrays and exported buffers on the region's memory, those of `keep_alive` included."""
    return region.require_live().pins


def may_be_busy(region: MemoryRegion) -> bool:
    """Whether a command may still use memory that its user has let go of. A finaliser may ask."""
    allocation = region.allocation
    return allocation is not None and not region.manager.is_closed() and allocation.is_busy()


def poll_commands(region: MemoryRegion) -> bool:
    """Tell whether the commands are over on memory that its user has let go of. It never waits."""
    lock, allocation = region.manager.lock, region.allocation
    if not lock.try_enter():
        return False
    try:
        if not region.manager.is_closed():
            end_owners_turn(allocation)
            allocation.exposed = allocation.device_exports > 0
        return allocation.last_event() is None
    finally:
        lock.leave()


def finish_writes(region: MemoryRegion) -> None:
    """Make the bytes ready for another process. Raises if some are mapped for writing."""
    with region.manager.lock:
        allocation = region.require_live()
        is_claimed = allocation.claims is not None and allocation.claims.count
        if is_up_to_date(allocation) and not is_claimed:
            return
    with region.subregion(0, region.size).map("r"):
        pass


def mark_as_arrival(region: MemoryRegion, will_recur: bool) -> None:
    """Let an import give out its descriptor, though the file is longer. Cache it if it recurs."""
    with region.manager.lock:
        if region.lease is not None:
            region.lease.extent = region.size
            if not will_recur:
                region.lease.keep_out_of_cache()


def mark_as_snapshot(region: MemoryRegion, advice: str) -> None:
    """Make a new region read-only. `advice` is for whoever tries to write to it."""
    region._add_lease(Lease())
    region.read_only, region.lease.advice = True, advice


def is_recycled(region: MemoryRegion) -> bool:
    """Whether the memory's owner writes it again once the region has let go, as a channel does."""
    with cython.critical_section(region):
        lease = region.lease
    return lease is not None and lease.is_recycled


def is_coherent(region: MemoryRegion) -> bool:
    """Whether the host may use the bytes with no map, once their commands are over."""
    return access_of(region.require_live()).is_coherent


def descriptor_number(region: MemoryRegion) -> int:
    """The number of the descriptor that an import keeps, or -1."""
    return region.require_live().memory().handle  # type: ignore[no-any-return]


def close_descriptor(region: MemoryRegion) -> None:
    """Have a new import go on with its mapping alone, where it can."""
    with region.manager.lock:
        if (lease := lease_of(region)) is not None:
            lease.close_descriptor()


def keep_alive(region: MemoryRegion) -> NDArray[np.uint8]:
    """An array of the bytes, with no map. It keeps them and their descriptor past `close`."""
    return region._array(None)


def stop_keeping(stored: Any) -> None:
    """End a `keep_alive` that nothing will use again.

    With no GIL, dropping it isn't enough: its finaliser waits for the thread that made it to run.
    """
    pin = stored.base
    pin.let_go()


def try_to_free(whole: MemoryRegion) -> bool:
    """Likewise for a channel's region, unless it has a frame. False if it would have to wait."""
    lock = whole.manager.lock
    if not lock.try_enter():
        return False
    try:
        if may_be_busy(whole) and not poll_commands(whole):
            return False
        if whole.allocation is not None and not (has_parts(whole) or whole.allocation.pins > 0):
            whole.free()
        return True
    finally:
        lock.leave()


def count_copy(region: MemoryRegion, size: int, cause: str) -> None:
    """Announce a copy to the region's backend. `cause` completes "copying 4 KiB ..."."""
    region.manager.copies.count(size, cause)


def wait_for_segment(region: MemoryRegion) -> None:
    """Wait for the commands on any of the region's slab."""
    region.manager.prepare()
    region.require_live().wait_for_segment()


def hold(region: MemoryRegion, size: int, is_written: bool) -> tuple[object, Allocation, int]:
    """For another API: a pin on the first `size` bytes, their allocation and their start in it.

    If that API may write them now, nothing may have claimed them. Hold the lock.
    """
    start, stop = region.start, region.start + size
    while is_written and region.manager.make_way(
        region._require_usable("export"), start, stop, True, LOAN
    ):
        pass
    pin = region._pin(size)
    return pin, pin.allocation, start


def region_on(backend: Any, allocation: Allocation, start: int, size: int) -> MemoryRegion:
    """A region on bytes that a pin from `hold` keeps."""
    allocation.retain()
    return make_region(backend._manager, backend, allocation, start, size)


def mark_as_import(region: MemoryRegion, lease: Lease, read_only: bool) -> None:
    region.lease, region.imported, region.read_only = lease, True, read_only
