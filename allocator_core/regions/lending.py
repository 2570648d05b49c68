# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""All that sharing needs from the inside of a region.

A channel keeps a region on each buffer, called `whole` here, and lends a frame's region from it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import cython

from allocator_core.regions import coherence
from allocator_core.regions.allocation import Lease

if not cython.compiled:  # the .pxd imports these
    import numpy as np
    from numpy.typing import NDArray

    from allocator_core.regions.claims import Claim
    from allocator_core.regions.coherence import catch_up_with_owner, end_device_access
    from allocator_core.regions.pins import unpin
    from allocator_core.regions.region import MemoryRegion, make_region
    from allocator_core.system.intervals import Intervals
    from allocator_core.system.waiting import Lock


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
    lease.whole, lease.extent = whole, size
    return region


def lease_of(region: MemoryRegion) -> Any:
    """Raises if the region has been freed."""
    with cython.critical_section(region):
        lease = region.lease
    region.require_live()
    return lease


def lock_of(region: MemoryRegion) -> Lock:
    """The backend's lock, which keeps other threads from mapping or freeing the region."""
    return region.manager.timeline.lock


def end_maps(region: MemoryRegion) -> None:
    """`region.unmap()`, which costs nothing once a `with` has done it."""
    if region._open_claim() is not None:
        region.unmap()


def revoke(region: MemoryRegion) -> None:
    """`free` for an unmapped region from `lend`. Hold the backend's lock, and the lease."""
    with cython.critical_section(region):
        allocation, region.allocation = region.allocation, None
        region.claim = region.lease = region._backend = None
    region.manager.drop(allocation)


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


def set_has_readers(whole: MemoryRegion, has_readers: bool) -> None:
    """While other processes read the memory, no map or launch may write it. Hold the lock."""
    allocation = whole.allocation
    if allocation.claims is None:
        allocation.claims = Intervals()
    for guard in allocation.claims.overlapping(0, allocation.size):
        if guard.manager is None:
            allocation.claims.remove(guard)
    if has_readers:
        guard = Claim.__new__(Claim)
        guard.stop, guard.transfers = allocation.size, []
        guard.mode = "r, by the channel's readers"
        allocation.claims.add(guard)


def may_be_busy(region: MemoryRegion) -> bool:
    """Whether a command may still use memory that its user has let go of. A finaliser may ask."""
    allocation = region.allocation
    if allocation is None or region.manager.pool.closed:
        return False
    return allocation.exposed or allocation.ticket > region.manager.timeline.completed  # type: ignore[no-any-return]


def poll_commands(region: MemoryRegion) -> bool:
    """Tell whether the commands are over on memory that its user has let go of. It never waits."""
    manager, allocation = region.manager, region.allocation
    lock = manager.timeline.lock
    if not lock.try_enter():
        return False
    try:
        if allocation.exposed and not manager.pool.closed:
            catch_up_with_owner(manager, allocation)
            allocation.exposed = False
            if allocation.segment.bracketed:
                end_device_access(manager, allocation)
        return manager.timeline.reached(allocation.ticket)
    finally:
        lock.leave()


def finish_writes(region: MemoryRegion) -> None:
    """Make the bytes ready for another process. Raises if some are mapped for writing."""
    allocation = region.require_live()
    timeline = region.manager.timeline
    timeline.lock.enter_regardless()
    try:
        is_plain = allocation.segment.zero_copy and not (
            allocation.claims or allocation.aliases or timeline.failures or may_be_busy(region)
        )
    finally:
        timeline.lock.leave()
    if not is_plain:
        with region.subregion(0, region.size).map("r"):
            pass


def mark_as_arrival(region: MemoryRegion, will_recur: bool) -> None:
    """Let an import give out its descriptor, though the file is longer. Cache it if it recurs."""
    with lock_of(region):
        if region.lease is not None:
            region.lease.extent = region.size
            if not will_recur:
                region.lease.keep_out_of_cache()


def mark_as_snapshot(region: MemoryRegion, advice: str) -> None:
    """Make a new region read-only. `advice` is for whoever tries to write to it."""
    region.read_only, region.lease = True, Lease()
    region.lease.advice = advice


def descriptor_number(region: MemoryRegion) -> int:
    """The number of the descriptor that an import keeps, or -1."""
    return region.require_live().segment.storage.memory.handle  # type: ignore[no-any-return]


def close_descriptor(region: MemoryRegion) -> None:
    """Have a new import go on with its mapping alone, where it can."""
    with lock_of(region):
        if region.lease is not None:
            region.lease.close_descriptor()


def keep_alive(region: MemoryRegion) -> NDArray[np.uint8]:
    """An array of the bytes, with no map. It keeps them and their descriptor past `close`."""
    return region._array(None)


def stop_keeping(stored: Any) -> None:
    """End a `keep_alive` that nothing will use again.

    With no GIL, dropping it isn't enough: its finaliser waits for the thread that made it to run.
    """
    pin = stored.base
    unpin(pin)
    pin.lease = None


def try_to_free(whole: MemoryRegion) -> bool:
    """Likewise for a channel's region that has no frame. False if it would have to wait."""
    lock = whole.manager.timeline.lock
    if not lock.try_enter():
        return False
    try:
        if may_be_busy(whole) and not poll_commands(whole):
            return False
        whole.free()
        return True
    finally:
        lock.leave()


def count_copy(region: MemoryRegion, size: int, cause: str) -> None:
    """Announce a copy to the region's backend. `cause` completes "copying 4 KiB ..."."""
    coherence.count_copy(region.manager, size, cause)
