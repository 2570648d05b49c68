# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""All that sharing needs from the inside of a region or a backend."""

from __future__ import annotations

import resource
from typing import TYPE_CHECKING, Any

import cython

from allocator_core.contract import MemorySource
from allocator_core.regions import coherence
from allocator_core.regions.allocation import Lease

if not cython.compiled:  # the .pxd imports these
    from allocator_core.backends.base import Backend
    from allocator_core.imports.book import ImportLease
    from allocator_core.regions.claims import Claim
    from allocator_core.regions.coherence import catch_up_with_owner, end_device_access
    from allocator_core.regions.pins import unpin
    from allocator_core.regions.region import MemoryRegion
    from allocator_core.system.intervals import Intervals

    lock_backend: Any = None
    unlock_backend: Any = None

_ADVICE_ON_A_SNAPSHOT = (
    "multiprocessing had to copy it, so its sender would never see a write. Share it with "
    "ac.send, or whole as the argument of a process or a pool's task. "
    "Or map it 'r', or write to copy.copy() of it."
)


@cython.no_gc
@cython.cclass
class FrameLease(Lease):
    """A frame's region, subregions, arrays and exported buffers all refer to it.

    `free` needn't wait for kernels, as the memory stays held until they end.
    """

    if TYPE_CHECKING:
        whole: MemoryRegion  # the channel's own region on that memory


def lend(
    region: MemoryRegion, whole: MemoryRegion, lease: FrameLease, read_only: bool
) -> MemoryRegion:
    """Put a blank region on the first `lease.extent` bytes of `whole`."""
    allocation = whole.require_live()
    allocation.retain()
    region.manager, region._backend, region.allocation = whole.manager, whole._backend, allocation
    region.start, region.size = whole.start, lease.extent
    region.read_only, region.lease, lease.whole = read_only, lease, whole
    return region


def lease_of(region: MemoryRegion) -> Any:
    """Raises if the region has been freed."""
    with cython.critical_section(region):
        lease = region.lease
    region.require_live()
    return lease


def unmap(region: MemoryRegion) -> int:
    """`region.unmap()`, which costs nothing once a `with` has done it."""
    lock_backend(region)
    is_mapped = region.claim is not None and region.claim.is_open
    unlock_backend(region)
    if is_mapped:
        region.unmap()
    return 0


def revoke(region: MemoryRegion) -> int:
    """`free` for an unmapped region from `lend`. Hold the backend's lock, and the lease."""
    with cython.critical_section(region):
        allocation, region.allocation = region.allocation, None
        region.claim = region.lease = region._backend = None
    region.manager.drop(allocation)
    return 0


def has_parts(whole: MemoryRegion) -> bool:
    """Whether any region that was lent from `whole` is left, or a subregion of one."""
    allocation = whole.allocation
    # In this order, a pin that goes meanwhile can only raise the difference.
    holders = allocation.holders
    holders -= allocation.pins
    # `whole` is a holder, and so is its import if it is one.
    return holders > 1 + (whole.lease is not None)  # type: ignore[no-any-return]


def has_arrays(region: MemoryRegion) -> bool:
    """Whether an array is left on a writer's frame, besides the one that its buffer keeps."""
    return region.require_live().pins > 1


def forbid_writes(whole: MemoryRegion) -> Any:
    """Stand in for other processes' mappings, until `allow_writes`. Hold the backend's lock."""
    allocation = whole.allocation
    guard = Claim.__new__(Claim)
    # It doesn't refer to the allocation, so that one which is never reused can simply be dropped.
    guard.stop, guard.transfers = allocation.size, []
    guard.mode = "r, by the channel's readers"
    if allocation.claims is None:
        allocation.claims = Intervals()
    allocation.claims.add(guard)
    return guard


def allow_writes(whole: MemoryRegion, guard: Any) -> int:
    allocation = whole.allocation
    lock_backend(whole)
    try:
        allocation.claims.remove(cython.cast(Claim, guard))
    finally:
        unlock_backend(whole)
    return 0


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
    lock_backend(region)
    try:
        is_plain = allocation.segment.zero_copy and not (
            allocation.claims or allocation.aliases or timeline.failures or may_be_busy(region)
        )
    finally:
        unlock_backend(region)
    if not is_plain:
        with region.subregion(0, region.size).map("r"):
            pass


def is_in_channel(region: MemoryRegion) -> bool:
    return isinstance(lease_of(region), FrameLease)


def mark_as_arrival(region: MemoryRegion) -> None:
    """Let an import give out its descriptor, though the file is longer."""
    if region.lease is not None:
        lock_backend(region)
        region.lease.extent = region.size
        unlock_backend(region)


def mark_as_snapshot(region: MemoryRegion) -> None:
    region.read_only, region.lease = True, Lease()
    region.lease.advice = _ADVICE_ON_A_SNAPSHOT


def keep_out_of_cache(region: MemoryRegion) -> None:
    """Have an import's descriptor closed once it is unused."""
    if isinstance(region.lease, ImportLease):
        lock_backend(region)
        cython.cast(ImportLease, region.lease).entry.reusable = False
        unlock_backend(region)


def are_descriptors_scarce(region: MemoryRegion) -> bool:
    """By a new import's. The kernel gives out the lowest number that is free."""
    allocation = cython.cast(MemoryRegion, region, typecheck=True).require_live()
    in_use = allocation.segment.storage.memory.handle
    return bool(2 * in_use >= resource.getrlimit(resource.RLIMIT_NOFILE)[0] > 0)


def close_descriptor(region: MemoryRegion) -> None:
    """For a new import. Its memory stays shared."""
    lease = region.lease
    if isinstance(lease, ImportLease):
        with region.manager.timeline.lock:
            if len(cython.cast(ImportLease, lease).entry.exports) == 1:
                keep_out_of_cache(region)
                region.require_live().segment.storage.memory.close_descriptor()


def descriptor_of_frame(region: MemoryRegion) -> int:
    return cython.cast(FrameLease, lease_of(region), typecheck=True).whole.fileno()  # type: ignore[no-any-return]


def backend_of(region: MemoryRegion) -> Any:
    """Raises if the region has been freed."""
    return region._live_backend()


def keep_alive(region: MemoryRegion) -> Any:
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
    coherence.count_copy(region.manager, size, cause)


def require_usable(backend: Backend) -> None:
    backend._pool.prepare()


def gives_descriptors(backend: Backend) -> bool:
    return backend._pool.source == MemorySource.DmaBuf


def release_dropped(backend: Backend) -> None:
    """Close the descriptors of the regions that were dropped, without waiting for the device."""
    backend._pool.catch_up()


def release_dropped_soon(backend: Backend) -> None:
    """`release_dropped` for the background thread. If the pool is busy, its next sweep does it."""
    pool = backend._pool
    if pool.lock.try_enter():
        try:
            pool.catch_up()
        finally:
            pool.lock.leave()


def could_allocate(backend: Backend, size: int) -> bool:
    """If nothing else were allocated."""
    try:
        backend._pool.refuse_impossible(size)
    except MemoryError:
        return False
    return True


def pool_of(backend: Backend) -> Any:
    return backend._pool
