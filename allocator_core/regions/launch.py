# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""Device access: the book-keeping around one command on some regions."""

from __future__ import annotations

import functools
from typing import Any

import cython

from allocator_core.errors import MappingError
from allocator_core.regions.beside_maps import run_on_copies
from allocator_core.system.interrupts import uninterrupted

if not cython.compiled:  # the .pxd imports these
    from collections.abc import Callable

    from allocator_core.ordering.timeline import Event
    from allocator_core.regions.allocation import Allocation
    from allocator_core.regions.claims import (
        end_if_dropped,
        find_others_views,
        is_kept_from_device,
        refuse_overlap,
    )
    from allocator_core.regions.coherence import (
        await_alias_caches,
        begin_device_access,
        end_device_access,
        follow_exposed_alias,
        mark_newer,
        set_ticket,
        upload,
        write_back,
    )
    from allocator_core.regions.host_launches import Use
    from allocator_core.regions.manager import MemoryManager
    from allocator_core.regions.region import MemoryRegion

    NO_GIL = False


def lead(region: MemoryRegion) -> int:
    """How many bytes the region starts past an offset at which the device can make a view."""
    offset = region.require_live().offset + region.start
    return offset & (region.manager.view_alignment - 1) if region.size else 0


def needs_scratch(region: MemoryRegion) -> bool:
    """Whether the region has a lead, or ends inside a word that it shares with a sibling."""
    is_inner = region.start + region.size < region.require_live().size
    return (is_inner and region.size % region.manager.word_size != 0) or lead(region) != 0


def overlap(first: MemoryRegion, second: MemoryRegion) -> bool:
    return (
        first.allocation is second.allocation
        and first.start < second.start + second.size
        and second.start < first.start + first.size
    )


def check_regions(manager: MemoryManager, regions: list[MemoryRegion], writes: list[bool]) -> bool:
    """Raise unless a command may use these regions now. Tell whether none needs scratch."""
    if NO_GIL and manager.claims:
        _end_dropped_views(manager, regions, writes)
    if manager.host_launches.uses:
        _await_host_launches(manager, regions, writes)
    manager.pool.prepare()
    aligned = True
    protected = False
    for index in range(len(regions)):
        region = regions[index]
        allocation = region.require_live()
        if region.manager is not manager:
            raise ValueError(f"{region} belongs to another backend")
        stop = region.start + region.size
        refuse_overlap(allocation, region.start, stop, writes[index], "launch on")
        if region.read_only and writes[index]:
            raise MappingError(
                f"cannot launch with {region}: it is read-only, and the kernel may write to it. "
                "Declare its parameter const (in GLSL, readonly)."
            )
        if allocation.aliases and writes[index]:
            _refuse_second_writer(region, regions, writes)
        protected = protected or allocation.segment.protected
        if needs_scratch(region):
            aligned = False
    if protected:
        _refuse_leak(regions, writes)
    return aligned


def _end_dropped_views(
    manager: MemoryManager, regions: list[MemoryRegion], writes: list[bool]
) -> int:
    views: list[Any] = []
    for index in range(len(regions)):
        region = regions[index]
        if region.manager is manager:
            stop = region.start + region.size
            find_others_views(region.require_live(), region.start, stop, writes[index], views)
    return end_if_dropped(manager, views)


def _await_host_launches(
    manager: MemoryManager, regions: list[MemoryRegion], writes: list[bool]
) -> int:
    index = 0
    while index < len(regions):
        region = regions[index]
        stop = region.start + region.size
        waited = manager.host_launches.wait_once(
            region.require_live(), region.start, stop, writes[index]
        )
        index = 0 if waited else index + 1
    return 0


def _refuse_second_writer(
    region: MemoryRegion, regions: list[MemoryRegion], writes: list[bool]
) -> int:
    """Writing a staged copy back would undo what the kernel wrote through its alias."""
    for alias, shift in region.allocation.aliases:
        for other, is_written in zip(regions, writes, strict=True):
            if (
                is_written
                and other.allocation is alias
                and not (alias.segment.zero_copy and region.allocation.segment.zero_copy)
                and other.start + shift < region.start + region.size
                and region.start < other.start + shift + other.size
            ):
                raise MappingError(
                    "cannot launch with two overlapping imports that the kernel may both write. "
                    "Declare one const or readonly, or import the whole and pass subregions."
                )
    return 0


def _refuse_leak(regions: list[MemoryRegion], writes: list[bool]) -> int:
    for region, is_written in zip(regions, writes, strict=True):
        if is_written and not region.protected:
            raise MappingError(
                f"cannot launch on protected memory together with {region}: it is unprotected, "
                "and the kernel may write to it. Declare its parameter const (in GLSL, readonly)."
            )
    return 0


def _spoilt_ticket(
    manager: MemoryManager,
    regions: list[MemoryRegion],
    allocations: list[Allocation],
    writes: list[bool],
) -> int:
    """The failed command, if any, whose output a launch reads or leaves partly in place."""
    for index in range(len(allocations)):
        region, allocation = regions[index], allocations[index]
        overwrites = writes[index] and region.size == allocation.size
        if not overwrites and manager.timeline.is_spoilt(allocation.written):
            return allocation.written
    return 0


def _view(region: MemoryRegion, allocation: Allocation) -> Any:
    """`Storage.view`, with no Python call where that has it."""
    early = lead(region)
    key = allocation.offset + region.start - early, region.size + early
    view = allocation.segment.views.get(key)
    return allocation.segment.storage.view(*key) if view is None else view


def _run_beside_maps(
    manager: MemoryManager,
    command: Callable[[list[Any]], Event | None],
    regions: list[MemoryRegion],
    writes: list[bool],
) -> int:
    copies, writes = {}, writes[: len(regions)]
    for region, is_written in zip(regions, writes, strict=True):
        if region.size and is_kept_from_device(region.require_live(), is_written):
            early = lead(region)
            scratch = region._backend.allocate(early + region.size)
            if scratch.protected:
                raise MappingError(
                    f"cannot launch on {region}: the device takes its buffer whole, and another "
                    "part is mapped. Unmap that first."
                )
            copies[region] = scratch.subregion(early, region.size)
    run = functools.partial(run_command, manager, command)
    run_on_copies(manager, run, regions, writes, copies)
    return 0


def _hand_back(manager: MemoryManager, allocations: list[Allocation]) -> int:
    """End a command's device access."""
    before = manager.timeline.issued
    for allocation in allocations:
        # An owner who holds a buffer on it needs it until the next map.
        if allocation.segment.bracketed and not allocation.device_exports:
            end_device_access(manager, allocation)
    if manager.timeline.issued != before:
        # Who has seen the result may give an input back to its camera, so that must be released.
        for allocation in allocations:
            set_ticket(allocation, manager.timeline.issued)
    return 0


def run_command(
    manager: MemoryManager,
    command: Callable[[list[Any]], Event | None],
    regions: list[MemoryRegion],
    writes: list[bool],
) -> None:
    """Call `command` with a view of each region, begun `lead` bytes early (None if empty).

    The caller holds the timeline's lock and has checked the regions.
    """
    for index in range(len(regions)):
        region = regions[index]
        allocation = region.require_live()
        if allocation.segment.bracketed and region.size:
            if is_kept_from_device(allocation, writes[index]):
                _run_beside_maps(manager, command, regions, writes)
                return
            if allocation.aliases:
                await_alias_caches(manager, allocation)
    timeline = manager.timeline
    allocations = []
    views: list[Any] = []
    leases: Any = None  # a chain of pairs, as most commands have none
    lender: Any = None
    exposed = False
    try:
        for region in regions:
            # A finaliser that runs in the middle of this may free the region.
            allocation = region.require_live()
            allocation.retain()
            allocations.append(allocation)
            if region.lease is not None:
                leases = (region.lease, leases)
            if allocation.aliases and follow_exposed_alias(manager, allocation):
                exposed = True
            exposed = exposed or allocation.exposed
            views.append(_view(region, allocation) if region.size else None)
        if exposed and timeline.has_other_queues():
            timeline.prerequisites += timeline.mark_foreign_queues()
        for index in range(len(allocations)):
            region, allocation = regions[index], allocations[index]
            if allocation.segment.bracketed and region.size:
                begin_device_access(allocation, writes[index])
            if not allocation.segment.zero_copy:
                loans = allocation.segment.storage.loans
                if loans is not None:
                    lender = loans
                    loans.before_use(allocation, region.start, region.start + region.size, True)
                upload(manager, allocation, region.start, region.start + region.size)
                # Covers the upload even if a later one raises.
                set_ticket(allocation, timeline.issued + 1)

        ticket = timeline.issue()
        spoilt = _spoilt_ticket(manager, regions, allocations, writes) if timeline.failures else 0
        for index in range(len(allocations)):
            region, allocation = regions[index], allocations[index]
            set_ticket(allocation, ticket)
            if writes[index]:
                allocation.written = spoilt or ticket
                mark_newer(allocation, region.start, region.start + region.size, False)
        timeline.record(ticket, command(views))

        for index in range(len(allocations)):
            region, allocation = regions[index], allocations[index]
            if allocation.shared and not allocation.segment.zero_copy:
                write_back(manager, allocation, region.start, region.start + region.size)
        if timeline.issued != ticket:
            # Who has seen the result takes the launch for over, so it mustn't write back later.
            for allocation in allocations:
                set_ticket(allocation, timeline.issued)
        if exposed:
            # Later than `ticket` if something is being written back.
            timeline.publish(timeline.issued)
        if lender is not None:
            for index in range(len(allocations)):
                region, allocation = regions[index], allocations[index]
                stop = region.start + region.size
                lender.after_use(allocation, region.start, stop, writes[index])
    finally:
        try:
            _hand_back(manager, allocations)
        finally:
            for allocation in allocations:
                manager.drop(allocation)


def run_on_host(
    manager: MemoryManager,
    function: Callable[[list[Any]], object],
    regions: list[MemoryRegion],
    infos: list[Any],
) -> None:
    """Claim the regions, then call `function` without the lock, with an array of each."""
    lock, uses, arrays = manager.timeline.lock, [], []
    writes = [not region.read_only for region in regions]
    try:
        with lock:
            check_regions(manager, regions, writes)
            for region, info in zip(regions, infos, strict=True):
                arrays.append(region._array(info))
                allocation, stop = region.require_live(), region.start + region.size
                uses.append(
                    manager.host_launches.begin(
                        allocation, region.start, stop, not region.read_only
                    )
                )
                if allocation.segment.bracketed:
                    with uninterrupted:
                        begin_device_access(allocation, not region.read_only)
        function(arrays)
    finally:
        lock.enter_regardless()
        try:
            _end_uses(manager, uses)
        finally:
            lock.leave()


def _end_uses(manager: MemoryManager, uses: list[Use]) -> int:
    for use in uses:
        manager.host_launches.end(use)
    for use in uses:
        segment = use.allocation.segment
        if segment.bracketed and not manager.host_launches.uses_segment(segment):
            with uninterrupted:
                end_device_access(manager, use.allocation)
    return 0
