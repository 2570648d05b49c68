# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""Keeps the host's and the device's copy of an allocation in step, where there are two.

A byte is newer on the host, newer on the device, or neither, and moves only when the other side
needs it. Offsets count from the start of the allocation. Callers hold the timeline's lock.
"""

from __future__ import annotations

from typing import Any

import cython

from allocator_core.errors import MappingError, format_bytes

if not cython.compiled:  # the .pxd imports these
    from allocator_core.ordering.timeline import Event
    from allocator_core.regions.allocation import Allocation
    from allocator_core.regions.manager import MemoryManager
    from allocator_core.system.ranges import RangeSet

    increase: Any = None


def count_copy(manager: MemoryManager, size: int, cause: str) -> None:
    """Every copy is announced here first. `cause` completes "copying 4 KiB ..."."""
    if manager.require_zero_copy:
        raise MappingError(f"require_zero_copy=True forbids copying {format_bytes(size)} {cause}.")
    increase(cython.address(manager.copy_total), size)
    manager.pool.note_copy(size, cause)


def track(allocation: Allocation) -> int:
    if allocation.host_newer is None:
        allocation.initialised = RangeSet()
        allocation.host_newer, allocation.device_newer = RangeSet(), RangeSet()
    return 0


def set_ticket(allocation: Allocation, ticket: int) -> int:
    allocation.ticket = allocation.own_ticket = ticket
    if allocation.segment.last_ticket < ticket:
        allocation.segment.last_ticket = ticket
    if allocation.aliases:
        for alias, _ in allocation.aliases:
            if alias.ticket < ticket:
                alias.ticket = ticket
    return 0


def follow_events(manager: MemoryManager, allocation: Allocation, events: list[Event]) -> int:
    """Give the allocation a ticket that also covers these transfers, which are off the timeline."""
    manager.timeline.prerequisites += events
    set_ticket(allocation, manager.timeline.mark())
    return 0


def await_alias_caches(manager: MemoryManager, allocation: Allocation) -> int:
    """Where a dma-buf is used natively and through a mapping too, each syncs after the other."""
    if allocation.ticket > allocation.own_ticket and allocation.segment.host.dma_buf is not None:
        for alias, _ in allocation.aliases:
            if alias.segment.storage.native != allocation.segment.storage.native:
                return manager.timeline.settle(allocation.ticket)
    return 0


def begin_device_access(allocation: Allocation, writes: bool) -> int:
    """A command that reaches a dma-buf through our mapping is host access like any other."""
    if allocation.segment.storage.native:
        allocation.segment.storage.acquire()
    else:
        allocation.segment.host.begin_commands("rw" if writes else "r")
    return 0


def end_device_access(manager: MemoryManager, allocation: Allocation) -> int:
    """End it after the allocation's commands so far. Does nothing if none has begun."""
    if allocation.segment.storage.native:
        if allocation.segment.storage.hand_back():
            set_ticket(allocation, manager.timeline.mark())
    else:
        ending = allocation.segment.host.commands_ending()
        if ending is not None:
            manager.timeline.after(allocation.ticket, ending)
    return 0


def last_event(manager: MemoryManager, allocation: Allocation) -> Event | None:
    """The event of the allocation's last command, unless that is over."""
    return (
        None
        if manager.timeline.reached(allocation.ticket)
        else manager.timeline.event_for(allocation.ticket)
    )


def mark_newer(allocation: Allocation, start: int, stop: int, on_host: bool) -> int:
    if not allocation.segment.zero_copy:
        track(allocation)
        allocation.initialised.assign(start, stop, True)
        allocation.host_newer.assign(start, stop, on_host)
        allocation.device_newer.assign(start, stop, not on_host)
    return 0


def download(manager: MemoryManager, allocation: Allocation, start: int, stop: int) -> list[Event]:
    """Start bringing a range up to date on the host."""
    events = []
    track(allocation)
    try:
        for first, last in allocation.device_newer.within(start, stop):
            count_copy(manager, last - first, "from the device")
            if allocation.segment.bracketed:
                begin_device_access(allocation, True)
            after = last_event(manager, allocation)
            event = allocation.segment.storage.download(
                allocation.offset + first, last - first, after
            )
            allocation.device_newer.assign(first, last, False)
            if event is not None:
                events.append(event)
    except BaseException:
        _outlast_transfers(manager, allocation)
        raise
    if events and allocation.segment.bracketed:
        follow_events(manager, allocation, events)
    return events


def upload(manager: MemoryManager, allocation: Allocation, start: int, stop: int) -> int:
    """Start bringing a range up to date on the device, ahead of the next command."""
    track(allocation)
    if allocation.shared:
        _distrust_device(manager, allocation, start, stop)
    try:
        for first, last in allocation.host_newer.within(start, stop):
            count_copy(manager, last - first, "to the device")
            # The map that made these bytes newer has already waited for their last command.
            after = last_event(manager, allocation) if allocation.shared else None
            event = allocation.segment.storage.upload(
                allocation.offset + first, last - first, after
            )
            manager.timeline.require(event)
            allocation.host_newer.assign(first, last, False)
    except BaseException:
        _outlast_transfers(manager, allocation)
        raise
    return 0


def _outlast_transfers(manager: MemoryManager, allocation: Allocation) -> int:
    """After an exception, such as Ctrl-C, a transfer may be on its way whose event was lost."""
    transfers = manager.timeline.pending_transfers()
    if transfers:
        follow_events(manager, allocation, transfers)
    return 0


def _distrust_device(manager: MemoryManager, allocation: Allocation, start: int, stop: int) -> int:
    """Shared memory's other users write without telling us, so it goes up before each command.

    A driver may read the host's bytes as soon as an upload is enqueued, and NVIDIA's does. So no
    upload may take bytes that an unfinished command has yet to put there.
    """
    if allocation.ticket > allocation.own_ticket:
        # An import that overlaps this one was used since.
        manager.timeline.settle(allocation.ticket)
    if allocation.returning is not None and manager.timeline.reached(allocation.returned_at):
        allocation.returning = None
    mark_newer(allocation, start, stop, True)
    if allocation.returning is not None:
        for first, last in allocation.returning.within(start, stop):
            allocation.host_newer.assign(first, last, False)
    return 0


def write_back(manager: MemoryManager, allocation: Allocation, start: int, stop: int) -> int:
    """Download for the other users of a shared allocation, who never map it."""
    events = download(manager, allocation, start, stop)
    if events:
        follow_events(manager, allocation, events)
        if allocation.returning is None:
            allocation.returning = RangeSet()
        allocation.returning.assign(start, stop, True)
        allocation.returned_at = allocation.ticket
    return 0


def publish(manager: MemoryManager, allocation: Allocation, start: int, stop: int) -> int:
    """Make a range ready for the owner's own commands, on any known queue."""
    if allocation.segment.bracketed:
        begin_device_access(allocation, not allocation.segment.storage.memory.read_only)
    if not allocation.segment.zero_copy and (
        allocation.shared or allocation.host_newer is not None
    ):
        upload(manager, allocation, start, stop)
    if manager.timeline.prerequisites or allocation.segment.bracketed:
        set_ticket(allocation, manager.timeline.mark())
    manager.timeline.publish(allocation.ticket)
    return 0


def catch_up_with_owner(manager: MemoryManager, allocation: Allocation) -> int:
    """Account for an owner's own commands, which may have written anything that was uploaded."""
    set_ticket(allocation, manager.timeline.join())
    if not (manager.timeline.failures and manager.timeline.is_spoilt(allocation.written)):
        allocation.written = allocation.ticket
    if not allocation.segment.zero_copy:
        track(allocation)
        allocation.device_newer.assign(0, allocation.size, True)
        for first, last in allocation.host_newer.within(0, allocation.size):
            allocation.device_newer.assign(first, last, False)
    return 0


def follow_exposed_alias(manager: MemoryManager, allocation: Allocation) -> bool:
    """Follow the owner's own commands on an alias. Tell whether there may be any."""
    for alias, _ in allocation.aliases:
        if alias.exposed:
            set_ticket(allocation, manager.timeline.join())
            return True
    return False
