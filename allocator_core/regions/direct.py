# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""Moves a large tensor straight between an array and the device, past the host's own copy.

Where that can't be done, or would gain nothing, each says so and the caller maps the tensor.
"""

from __future__ import annotations

from typing import Any

import cython

if not cython.compiled:  # the .pxd imports these
    from numpy.typing import NDArray

    from allocator_core.regions.coherence import (
        catch_up_with_owner,
        count_copy,
        follow_events,
        last_event,
        mark_newer,
        publish,
        track,
    )
    from allocator_core.regions.pins import Pin
    from allocator_core.regions.region import MemoryRegion

LEAST_BYTES = 512 << 10
"""Below this, one more copy costs less than waiting for the transfer."""


def _transfers_for(region: MemoryRegion, info: Any) -> Any:
    """The backend's `ArrayTransfers`, if they serve this tensor."""
    allocation = region.require_live()
    segment = allocation.segment
    if segment.zero_copy or segment.bracketed or segment.protected or region.imported:
        return None
    if region.manager.require_zero_copy or region.manager.pool.settings.margin:
        return None
    step = info.dtype.itemsize
    for extent, stride in zip(info.shape[::-1], info.strides[::-1], strict=True):
        if stride != step and extent != 1:
            return None
        step *= extent
    return region._live_backend()._array_transfers if step == info.nbytes <= region.size else None


def _begin(pin: Pin) -> bool:
    """False if the host's copy has other users. Hold the lock."""
    allocation = pin.allocation
    pin.manager.pool.prepare()
    if allocation.shared or allocation.aliases or pin.lease is not None:
        return False
    if allocation.claims is not None and allocation.claims.count:
        return False
    if allocation.exposed:
        catch_up_with_owner(pin.manager, allocation)
    loans = allocation.segment.storage.loans
    if loans is not None:
        loans.before_use(allocation, pin.start, pin.start + pin.size, False)
    return True


def write(region: MemoryRegion, info: Any, values: NDArray[Any]) -> bool:
    """Overwrite the tensor. Once this returns or raises, nothing reads `values` any more."""
    if values.dtype != info.dtype or not values.flags.c_contiguous:
        return False
    transfers = _transfers_for(region, info)
    if transfers is None:
        return False
    pin = region._pin(info.nbytes)
    manager, allocation, timeline = pin.manager, pin.allocation, pin.manager.timeline
    manager.pool.prepare()
    timeline.settle(allocation.ticket)  # Without the lock, so that other threads go on meanwhile.
    with timeline.lock:
        if not _begin(pin):
            return False
        timeline.settle(allocation.ticket)
        timeline.report(0)
        storage = allocation.segment.storage
        count_copy(manager, pin.size, "to the device")
        mark_newer(allocation, pin.start, pin.start + pin.size, False)
        transfers.upload(storage, allocation.offset + pin.start, values.reshape(-1).view("u1"))
        if pin.size == allocation.size:
            allocation.written = 0
        if allocation.exposed:
            publish(manager, allocation, pin.start, pin.start + pin.size)
        if storage.loans is not None:
            storage.loans.after_use(allocation, pin.start, pin.start + pin.size, True)
    return True


def read(region: MemoryRegion, info: Any) -> NDArray[Any] | None:
    """A new array of the tensor's elements, if only the device has them."""
    transfers = _transfers_for(region, info)
    if transfers is None:
        return None
    pin = region._pin(info.nbytes)
    manager, allocation, timeline = pin.manager, pin.allocation, pin.manager.timeline
    start, stop = pin.start, pin.start + pin.size
    with timeline.lock:
        if not _begin(pin):
            return None
        track(allocation)
        if allocation.device_newer.within(start, stop) != [(start, stop)]:
            return None
        array: NDArray[Any] = transfers.new_array(info)
        storage, ticket = allocation.segment.storage, allocation.ticket
        count_copy(manager, pin.size, "from the device")
        try:
            after = last_event(manager, allocation)
            data = array.reshape(-1).view("u1")
            event = transfers.download(storage, allocation.offset + start, data, after)
        except BaseException:
            follow_events(manager, allocation, timeline.pending_transfers())
            raise
        follow_events(manager, allocation, [event])
    arrived = timeline.wait_quietly(event)
    with timeline.lock:
        timeline.settle(ticket)
        timeline.report(allocation.written)
        if not arrived:  # and another thread has taken the report
            timeline.is_done(event)
        transfers.forget_downloads()
        if storage.loans is not None:
            storage.loans.after_use(allocation, start, stop, False)
    return array
