# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""Readies a region for users that the backend doesn't see: a descriptor's, or a device API's.

Callers hold the lock, and pass a pin of the region, since a finaliser may free that meanwhile.
"""

from __future__ import annotations

from typing import Any

import cython

from allocator_core.contract import MemorySource
from allocator_core.errors import AllocatorError, MappingError
from allocator_core.pool.upstream import DESCRIPTOR_SOURCES
from allocator_core.system.interrupts import uninterrupted

if not cython.compiled:  # the .pxd imports these
    from allocator_core.regions.claims import is_kept_from_device
    from allocator_core.regions.coherence import (
        catch_up_with_owner,
        end_device_access,
        publish,
        write_back,
    )
    from allocator_core.regions.pins import Pin

    increase: Any = None


def share_descriptor(pin: Pin, extent: int) -> int:
    """`extent` is how many bytes of the descriptor mean anything."""
    manager, allocation = pin.manager, pin.allocation
    manager.pool.prepare()
    memory = allocation.segment.storage.memory
    if memory.source == MemorySource.OpaqueFd:
        raise AllocatorError(
            "OpaqueFd memory has one descriptor for a slab, which would show its other regions. "
            "Use from_dlpack, cl_buffer or gl_buffer."
        )
    if memory.source not in DESCRIPTOR_SOURCES:
        raise AllocatorError(
            f"{memory.source.name} memory has no descriptor. "
            "Open the backend with an allocator such as 'memfd'."
        )
    if pin.start or pin.size != extent:
        raise AllocatorError(
            "a subregion has no descriptor of its own, and its parent's would show more."
        )
    descriptor: int = memory.handle
    if descriptor < 0:
        raise AllocatorError(
            "this region's descriptor was closed on arrival, as the process had used half of those "
            "that it may open. Raise `ulimit -n` to keep them."
        )
    if allocation.shared:
        return descriptor
    if allocation.device_exports > 0 and not allocation.segment.zero_copy:
        raise MappingError(
            "this region is staged, so your own commands and the descriptor's users would "
            "overwrite each other. Drop the device's buffers on it first."
        )
    if allocation.exposed:
        catch_up_with_owner(manager, allocation)
    if not allocation.segment.zero_copy:
        write_back(manager, allocation, 0, allocation.size)
        allocation.exposed = False
    if allocation.segment.bracketed and not allocation.exposed:
        end_device_access(manager, allocation)
    manager.timeline.settle(allocation.ticket)
    manager.timeline.report(allocation.written)
    manager.pool.check_access(allocation.segment, True)
    with uninterrupted:
        if allocation.capacity > allocation.size:
            end = allocation.offset + allocation.size
            memory.host.begin_access("rw")
            memory.host.array(end, allocation.capacity - allocation.size).fill(0)
            memory.host.end_access("rw")
        manager.imports.note_export(allocation)
        allocation.shared = True
        manager.pool.mark_as_shared(allocation.block)
    return descriptor


def expose(pin: Pin) -> Any:
    """The device's view of the pinned bytes, on which their owner may enqueue commands."""
    manager, allocation = pin.manager, pin.allocation
    manager.pool.prepare()
    if allocation.shared and not allocation.segment.zero_copy:
        raise MappingError(
            "this memory is shared and staged, so your own commands and its other users "
            "would overwrite each other. Use backend.kernel, or copy it into a new region."
        )
    offset = allocation.offset + pin.start
    if not pin.size or offset & (manager.view_alignment - 1):
        raise ValueError(
            f"the device can't make a buffer of {pin.size} bytes at offset {pin.start}: "
            f"it needs 1 byte or more, at a multiple of {manager.view_alignment}."
        )
    if is_kept_from_device(allocation, pin.writable):
        raise MappingError(
            "the device takes this buffer whole, and a part of it is mapped. Unmap that first."
        )
    if not allocation.segment.zero_copy and allocation.segment.storage.loans is not None:
        allocation.segment.storage.loans.before_export(allocation, pin.start, pin.start + pin.size)
    publish(manager, allocation, pin.start, pin.start + pin.size)
    allocation.exposed = allocation.segment.was_exposed = pin.is_device_export = True
    increase(cython.address(allocation.device_exports), 1)
    view = allocation.segment.views.get((offset, pin.size))
    return allocation.segment.storage.view(offset, pin.size) if view is None else view
