# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""The device's turn: the checks and the book-keeping around one command on some regions."""

from __future__ import annotations

import functools
from typing import Any

import cython

from allocator_core.errors import MappingError
from allocator_core.regions import scratch

if not cython.compiled:  # the .pxd imports these
    from collections.abc import Callable

    from allocator_core.access.allocation import Allocation
    from allocator_core.access.interface import access_of, would_undo_each_other
    from allocator_core.ordering.timeline import Timeline
    from allocator_core.regions.manager import LAUNCH, HostClaim, MemoryManager
    from allocator_core.regions.region import MemoryRegion, manager_of
    from allocator_core.regions.scratch import Command


def submit(backend: Any, command: Command, regions: list[MemoryRegion], writes: list[bool]) -> None:
    """`Backend.submit`, where a compiled kernel can call it directly."""
    manager = manager_of(backend)
    manager.lock.enter()
    try:
        _check(manager, regions, writes)
        copied_with_gaps = _copied_with_gaps(regions, writes)
        for region in regions:
            if _needs_scratch(region, command):
                run = functools.partial(_run, manager)
                parts = [each for each in regions if _needs_scratch(each, command)]
                scratch.OnDevice(backend, run, _may_overlap).run(command, regions, writes, parts)
                break
        else:
            _run(manager, command, regions, writes)
    finally:
        manager.lock.leave()
    for allocation in copied_with_gaps:
        allocation.wait()


def _copied_with_gaps(regions: list[MemoryRegion], writes: list[bool]) -> tuple[Allocation, ...]:
    """The bytes between their elements come back too, and would undo the caller's next writes."""
    found: tuple[Allocation, ...] = ()
    for index in range(len(regions)):
        region = regions[index]
        if writes[index] and region.require_live().has_gaps and not region.zero_copy:
            found += (region.allocation,)
    return found


def _check(manager: MemoryManager, regions: list[MemoryRegion], writes: list[bool]) -> int:
    """Raise unless a command may use these regions now."""
    manager.prepare()
    index, is_protected = 0, False
    while index < len(regions):
        region = regions[index]
        if region is None:  # Cython lets it pass for any type.
            raise TypeError("submit takes regions, not None")
        allocation = region.require_live()
        if region.manager is not manager:
            raise ValueError(f"{region} belongs to another backend")
        if region.read_only and writes[index]:
            raise MappingError(
                f"cannot launch with {region}: it is read-only, and the kernel may write to it. "
                "Declare its parameter const (in GLSL, readonly)."
            )
        if region.lease is not None:
            region.lease.check()
            region._refresh_device()
        if allocation.aliases and writes[index]:
            _refuse_second_writer(region, regions, writes)
        is_protected = is_protected or allocation.protected
        stop = region.start + region.size
        if manager.make_way(allocation, region.start, stop, writes[index], LAUNCH) or (
            manager.copies.are_forbidden
            and _is_kept(region, writes[index])
            and manager.collect_until(functools.partial(_is_free, region, writes[index]))
        ):
            manager.prepare()
            index = 0
        else:
            index += 1
    return _refuse_leak(regions, writes) if is_protected else 0


def _needs_scratch(region: MemoryRegion, command: Any) -> bool:
    """It has a lead, ends inside a word that a sibling shares, or may get a write that faults."""
    allocation = region.require_live()
    is_inner = region.start + region.size < allocation.size
    if (is_inner and region.size % region.manager.word_size != 0) or region._lead() != 0:
        return True
    if region.size and region.read_only and access_of(allocation).storage.faults_on_write:
        return hasattr(command, "heeds_const") and not command.heeds_const()
    return False


def _is_kept(region: MemoryRegion, writes: bool) -> bool:
    allocation, stop = region.require_live(), region.start + region.size
    return region.size != 0 and access_of(allocation).is_kept_from_device(
        allocation, region.start, stop, writes
    )


def _is_free(region: MemoryRegion, writes: bool) -> bool:
    return not _is_kept(region, writes)


def _refuse_second_writer(
    region: MemoryRegion, regions: list[MemoryRegion], writes: list[bool]
) -> int:
    for alias, shift in region.allocation.aliases:
        for other, is_written in zip(regions, writes, strict=True):
            if (
                is_written
                and other is not None
                and other.allocation is alias
                and would_undo_each_other(alias, region.allocation)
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


def _may_overlap(first: MemoryRegion, second: MemoryRegion) -> bool:
    if first.require_live() is not second.require_live():
        return bool(first.allocation.aliases and second.allocation.aliases)
    return first.start < second.start + second.size and second.start < first.start + first.size


def _run(
    manager: MemoryManager, command: Command, regions: list[MemoryRegion], writes: list[bool]
) -> None:
    """Call `command` with a view of each checked region, begun `_lead` bytes early."""
    for index in range(len(regions)):
        if _is_kept(regions[index], writes[index]):
            region, run = regions[index], functools.partial(_run, manager)
            parts = [each for each, flag in zip(regions, writes) if _is_kept(each, flag)]  # noqa: B905
            beside_maps = scratch.BesideMaps(region._backend, run, _may_overlap)
            beside_maps.run(command, regions, writes, parts)
            return
    timeline, allocations = manager.timeline, []
    _leases: object = None
    try:
        for region in regions:
            # A finaliser that runs in the middle of this may free the region.
            allocation = region.require_live()
            allocation.retain()
            allocations.append(allocation)
            if region.lease is not None:
                _leases = region.lease, _leases  # A chain of pairs, as most commands have none.
        _enqueue(timeline, command, regions, writes, allocations)
    finally:
        try:
            ticket = timeline.issued
            for allocation in allocations:
                # An owner who holds a buffer on it needs the device's turn until the next map.
                if not allocation.device_exports:
                    access_of(allocation).hand_back(allocation)
            _end_together(timeline, allocations, ticket)
        finally:
            for allocation in allocations:
                allocation.drop()


def _enqueue(
    timeline: Timeline,
    command: Command,
    regions: list[MemoryRegion],
    writes: list[bool],
    allocations: list[Allocation],
) -> int:
    views, is_exposed = [], False
    for index in range(len(allocations)):
        region, allocation = regions[index], allocations[index]
        is_exposed = allocation.follow_exposed_alias() or allocation.exposed or is_exposed
        lead = region._lead()
        views.append(
            allocation.view(region.start - lead, region.size + lead) if region.size else None
        )
    if is_exposed and timeline.has_other_queues():
        timeline.prerequisites += timeline.mark_other_queues()
    for index in range(len(allocations)):
        region, allocation = regions[index], allocations[index]
        access = access_of(allocation)
        if region.size:
            access.acquire(allocation, writes[index])
            access.before_command(
                allocation, region.start, region.start + region.size, writes[index]
            )

    ticket = timeline.issue()
    spoilt = _spoilt_ticket(timeline, regions, allocations, writes) if timeline.failures else 0
    for index in range(len(allocations)):
        allocation = allocations[index]
        allocation.set_ticket(ticket)
        if writes[index]:
            allocation.written = spoilt or ticket
    timeline.record(ticket, command(views))

    for index in range(len(allocations)):
        region, allocation = regions[index], allocations[index]
        access = access_of(allocation)
        if region.size:
            access.after_command(
                allocation, region.start, region.start + region.size, writes[index]
            )
    _end_together(timeline, allocations, ticket)
    if is_exposed:
        timeline.keep_others_behind(timeline.issued)
    return 0


def _spoilt_ticket(
    timeline: Timeline,
    regions: list[MemoryRegion],
    allocations: list[Allocation],
    writes: list[bool],
) -> int:
    """The failed command, if any, whose output a launch reads or leaves partly in place."""
    for index in range(len(allocations)):
        region, allocation = regions[index], allocations[index]
        overwrites = writes[index] and region.size == allocation.size
        if not overwrites and timeline.is_spoilt(allocation.written):
            return allocation.written
    return 0


def _end_together(timeline: Timeline, allocations: list[Allocation], ticket: int) -> int:
    """Have each argument wait for what was enqueued after `ticket`, such as another's write-back.

    Whoever has seen a launch's result takes it for over, and may give an input back to its camera.
    """
    if timeline.issued != ticket:
        for allocation in allocations:
            allocation.set_ticket(timeline.issued)
    return 0


def run_on_host(
    manager: MemoryManager,
    function: Callable[[list[Any]], object],
    regions: list[MemoryRegion],
    infos: list[Any],
) -> None:
    """Claim the regions, then call `function` without the lock, with an array of each."""
    claims, arrays, writes = [], [], [not region.read_only for region in regions]
    try:
        with manager.lock:
            _check(manager, regions, writes)
            for region, info in zip(regions, infos, strict=True):
                pin, mode = region._pin_for_host(region.size), "r" if region.read_only else "rw"
                arrays.append(pin._array(info, not region.read_only))
                stop = pin.start + pin.size
                claims.append(manager.open_claim(pin.allocation, pin.start, stop, mode, LAUNCH))
        for claim in claims:
            claim.wait()
        function(arrays)
    finally:
        _end_all(claims)


def _end_all(claims: list[HostClaim]) -> int:
    while claims:
        claim = claims.pop()
        try:
            claim.end()
        except BaseException:
            _end_all(claims)
            raise
    return 0
