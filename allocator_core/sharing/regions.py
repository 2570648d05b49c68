# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""All that sharing needs from the inside of a region or a backend."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import cython

from allocator_core.contract import MemorySource
from allocator_core.regions import coherence

if not cython.compiled:  # the .pxd imports these
    from allocator_core.backends.base import Backend
    from allocator_core.imports.book import Lease
    from allocator_core.regions.coherence import catch_up_with_owner, end_device_access
    from allocator_core.regions.mapping import Claim
    from allocator_core.regions.region import MemoryRegion, make_region
    from allocator_core.system.intervals import Intervals


@cython.no_gc
@cython.cclass
class FrameLease:
    """A frame's region, subregions, arrays and exported buffers all refer to it."""

    if TYPE_CHECKING:
        extent: int

    def wait(self) -> None:
        """`free` needn't wait for kernels, as the memory stays held until they end."""


def lend(whole: MemoryRegion, lease: FrameLease, read_only: bool) -> MemoryRegion:
    """A region on the first `lease.extent` bytes of `whole`."""
    block = whole.require_live()
    block.holders += 1
    region = make_region(whole.pool, whole._backend, block, whole.start, lease.extent)
    region.read_only, region.lease = read_only, lease
    return region


def lease_of(region: MemoryRegion) -> Any:
    """Raises if the region has been freed."""
    region.require_live()
    return region.lease


def revoke(region: MemoryRegion) -> int:
    """`free` for an unmapped region from `lend`. It runs no Python code before the lease's own."""
    block = region.block
    region.block = None
    region.pool.drop(block)
    region.claim = region.lease = region._backend = None
    return 0


def has_parts(region: MemoryRegion, whole: MemoryRegion) -> bool:
    """Whether subregions are left of a region that was lent from `whole`."""
    block = region.block
    # `whole`, its import if it is one, and the region itself are holders.
    return block.holders - block.pins > 2 + (whole.lease is not None)  # type: ignore[no-any-return]


def forbid_writes(whole: MemoryRegion) -> Any:
    """Stand in for other processes' mappings, until the result goes to `allow_writes`."""
    block = whole.block
    guard = Claim.__new__(Claim)
    guard.block, guard.stop, guard.transfers = block, block.size, []
    guard.mode = "r, by the channel's readers"
    if block.claims is None:
        block.claims = Intervals()
    block.claims.add(guard)
    return guard


def allow_writes(guard: Any) -> int:
    cython.cast(Claim, guard).block.claims.remove(cython.cast(Claim, guard))
    return 0


def may_be_busy(region: MemoryRegion) -> bool:
    """Whether a command may still use it. A finaliser may ask."""
    block = region.block
    if region.pool.closed:
        return False
    return block.exposed or block.ticket > region.pool.timeline.completed  # type: ignore[no-any-return]


def poll_commands(region: MemoryRegion) -> bool:
    """Tell whether the commands are over on memory that its user has let go of."""
    pool, block = region.pool, region.block
    with pool.timeline.lock:
        if block.exposed and not pool.closed:
            catch_up_with_owner(pool, block)
            block.exposed = False
            if block.slab.bracketed:
                end_device_access(pool, block)
        return pool.timeline.reached(block.ticket)


def finish_writes(region: MemoryRegion) -> None:
    """Make the bytes ready for another process. Raises if some are mapped for writing."""
    block = region.require_live()
    timeline = region.pool.timeline
    is_plain = block.slab.zero_copy and not (block.claims or block.aliases or timeline.failures)
    if not is_plain or may_be_busy(region):
        with region.subregion(0, region.size).map("r"):
            pass


def is_in_channel(region: MemoryRegion) -> bool:
    return isinstance(region.lease, FrameLease)


class _Arrival:
    """The lease of an import whose file holds `extent` bytes, and after them only padding."""

    def __init__(self, lease: Lease, extent: int) -> None:
        self.wait = lease.wait
        self.extent = extent


class _Snapshot:
    """The lease of a copy whose owner might take it for the original."""

    advice = (
        "multiprocessing had to copy it, so its sender would never see a write. Share it with "
        "ac.send, or whole as the argument of a process or a pool's task. "
        "Or map it 'r', or write to copy.copy() of it."
    )

    def wait(self) -> None:
        pass


def mark_as_arrival(region: MemoryRegion) -> None:
    """Let an import give out its descriptor, though the file is longer."""
    if region.lease is not None:
        region.lease = _Arrival(region.lease, region.size)


def mark_as_snapshot(region: MemoryRegion) -> None:
    region.read_only, region.lease = True, _Snapshot()


def keep_out_of_cache(region: MemoryRegion) -> None:
    """Have an import's descriptor closed once it is unused."""
    if isinstance(region.lease, Lease):
        cython.cast(Lease, region.lease).entry.reusable = False


def backend_of(region: MemoryRegion) -> Any:
    return region._backend


def keep_alive(region: MemoryRegion) -> Any:
    """An array of the bytes, with no map. It keeps them and their descriptor past `close`."""
    return region._array(None)


def count_copy(region: MemoryRegion, size: int, cause: str) -> None:
    coherence.count_copy(backend_of(region)._pool, size, cause)


def require_usable(backend: Backend) -> None:
    backend._pool.prepare()


def gives_descriptors(backend: Backend) -> bool:
    return backend._pool.source == MemorySource.DmaBuf


def release_dropped(backend: Backend) -> None:
    """Close the descriptors of the regions that were dropped, without waiting for the device."""
    backend._pool.catch_up()
