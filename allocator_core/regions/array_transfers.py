"""Moves a large tensor straight between an array and the device, past the host's own copy.

Where that can't be done, or would gain nothing, each says so and the caller maps the tensor.
"""

from typing import Any

from numpy.typing import NDArray

from allocator_core.access.interface import finish_upload, follow_owner
from allocator_core.pool.attachment import is_over
from allocator_core.regions.region import MemoryRegion

LEAST_BYTES = 512 << 10
"""Below this, one more copy costs less than waiting for the transfer."""


def _transfers_for(region: MemoryRegion, info: Any) -> Any:
    """The backend's `ArrayTransfers`, if they serve this tensor."""
    step = info.dtype.itemsize
    for extent, stride in zip(info.shape[::-1], info.strides[::-1], strict=True):
        if stride != step and extent != 1:
            return None
        step *= extent
    backend = region._live_backend()
    is_guarded = backend._pool.settings.margin  # A map is where `debug=True` looks for faults.
    return backend._array_transfers if step == info.nbytes and not is_guarded else None


def write(region: MemoryRegion, info: Any, values: NDArray[Any]) -> bool:
    """Overwrite the tensor. Once this returns or raises, nothing reads `values` any more."""
    if values.dtype != info.dtype or not values.flags.c_contiguous:
        return False
    held = region._hold_for_transfer(info)
    if held is None or (transfers := _transfers_for(region, info)) is None:
        return False
    _pin, allocation, start = held
    allocation.wait()  # Without the lock, so that other threads go on meanwhile.
    with allocation.access.timeline.lock:
        if region._hold_for_transfer(info) is None:
            return False
        follow_owner(allocation)
        allocation.wait()
        allocation.report_failure(False)
        allocation.access.upload_array(allocation, start, values.reshape(-1).view("u1"), transfers)
        finish_upload(allocation, start, start + info.nbytes)
    return True


def read(region: MemoryRegion, info: Any) -> NDArray[Any] | None:
    """A new array of the tensor's elements, if only the device has them."""
    if (
        region._hold_for_transfer(info) is None
        or (transfers := _transfers_for(region, info)) is None
    ):
        return None
    timeline = region._live_backend()._manager.timeline
    with timeline.lock:
        if (held := region._hold_for_transfer(info)) is None:
            return None
        _pin, allocation, start = held
        follow_owner(allocation)
        download = allocation.access.download_array(allocation, start, info, transfers)
        if download is None:
            return None
        ticket = allocation.final_ticket(False)
    array: NDArray[Any] = download[0]
    has_arrived = timeline.wait_quietly(download[1])
    with timeline.lock:
        is_over(timeline, ticket, True)
        allocation.report_failure(True)
        if not has_arrived:  # and another thread has taken the report
            timeline.is_done(download[1])
        transfers.forget_downloads()
    return array
