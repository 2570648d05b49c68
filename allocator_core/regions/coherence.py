# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""Keeps the host's and the device's copy of a block in step, where they are not the same bytes.

A byte is newer on the host, newer on the device, or neither, and moves only when the other side
needs it. Offsets count from the start of the block. Callers hold the timeline's lock.
"""

from __future__ import annotations

import cython

from allocator_core.errors import MappingError, format_bytes

if not cython.compiled:  # the .pxd imports these
    from allocator_core.ordering.timeline import Event
    from allocator_core.pool.blocks import Block
    from allocator_core.pool.pool import Pool
    from allocator_core.system.ranges import RangeSet


def count_copy(pool: Pool, size: int, cause: str) -> None:
    """Every copy is announced here first. `cause` completes "copying 4 KiB ..."."""
    if pool.require_zero_copy:
        raise MappingError(f"require_zero_copy=True forbids copying {format_bytes(size)} {cause}.")
    pool.copied_bytes += size
    if pool.observer is not None:
        pool.observer.copied(size, cause)


def track(block: Block) -> int:
    if block.host_newer is None:
        block.host_newer, block.device_newer = RangeSet(), RangeSet()
    return 0


def set_ticket(block: Block, ticket: int) -> int:
    block.ticket = block.own_ticket = ticket
    block.slab.last_ticket = max(block.slab.last_ticket, ticket)
    if block.aliases:
        for alias, _ in block.aliases:
            alias.ticket = max(alias.ticket, ticket)
    return 0


def follow_events(pool: Pool, block: Block, events: list[Event]) -> int:
    """Give the block a ticket that also covers these transfers, which are off the timeline."""
    pool.timeline.prerequisites += events
    set_ticket(block, pool.timeline.mark())
    return 0


def begin_device_access(block: Block, writes: bool) -> int:
    """A command that reaches a dma-buf through our mapping is host access like any other."""
    if block.slab.storage.native:
        block.slab.storage.acquire()
    else:
        block.slab.host.begin_commands("rw" if writes else "r")
    return 0


def end_device_access(pool: Pool, block: Block) -> int:
    """End it after the block's commands so far. Does nothing if none has begun."""
    if block.slab.storage.native:
        if block.slab.storage.hand_back():
            set_ticket(block, pool.timeline.mark())
    else:
        ending = block.slab.host.commands_ending()
        if ending is not None:
            pool.timeline.after(block.ticket, ending)
    return 0


def last_event(pool: Pool, block: Block) -> Event | None:
    """The event of the block's last command, unless that is over."""
    return None if pool.timeline.reached(block.ticket) else pool.timeline.event_for(block.ticket)


def mark_newer(block: Block, start: int, stop: int, on_host: bool) -> int:
    if not block.slab.zero_copy:
        track(block)
        block.host_newer.assign(start, stop, on_host)
        block.device_newer.assign(start, stop, not on_host)
    return 0


def download(pool: Pool, block: Block, start: int, stop: int) -> list[Event]:
    """Start bringing a range up to date on the host."""
    events = []
    track(block)
    try:
        for first, last in block.device_newer.within(start, stop):
            count_copy(pool, last - first, "from the device")
            if block.slab.bracketed:
                begin_device_access(block, True)
            after = last_event(pool, block)
            event = block.slab.storage.download(block.offset + first, last - first, after)
            block.device_newer.assign(first, last, False)
            if event is not None:
                events.append(event)
    except BaseException:
        _outlast_transfers(pool, block)
        raise
    if events and block.slab.bracketed:
        follow_events(pool, block, events)
    return events


def upload(pool: Pool, block: Block, start: int, stop: int) -> int:
    """Start bringing a range up to date on the device, ahead of the next command."""
    track(block)
    if block.shared:
        _distrust_device(pool, block, start, stop)
    try:
        for first, last in block.host_newer.within(start, stop):
            count_copy(pool, last - first, "to the device")
            # The map that made these bytes newer has already waited for their last command.
            after = last_event(pool, block) if block.shared else None
            event = block.slab.storage.upload(block.offset + first, last - first, after)
            pool.timeline.require(event)
            block.host_newer.assign(first, last, False)
    except BaseException:
        _outlast_transfers(pool, block)
        raise
    return 0


def _outlast_transfers(pool: Pool, block: Block) -> int:
    """After an exception, such as Ctrl-C, a transfer may be on its way whose event was lost."""
    transfers = pool.timeline.pending_transfers()
    if transfers:
        follow_events(pool, block, transfers)
    return 0


def _distrust_device(pool: Pool, block: Block, start: int, stop: int) -> int:
    """A shared block's other users write without telling us, so it goes up before each command.

    A driver may read the host's bytes as soon as an upload is enqueued, and NVIDIA's does. So no
    upload may take bytes that an unfinished command has yet to put there.
    """
    if block.ticket > block.own_ticket:
        # An import that overlaps this one was used since.
        pool.timeline.settle(block.ticket)
    if block.returning is not None and pool.timeline.reached(block.returned_at):
        block.returning = None
    mark_newer(block, start, stop, True)
    if block.returning is not None:
        for first, last in block.returning.within(start, stop):
            block.host_newer.assign(first, last, False)
    return 0


def write_back(pool: Pool, block: Block, start: int, stop: int) -> int:
    """Download for the other users of a shared block, who never map it."""
    events = download(pool, block, start, stop)
    if events:
        follow_events(pool, block, events)
        if block.returning is None:
            block.returning = RangeSet()
        block.returning.assign(start, stop, True)
        block.returned_at = block.ticket
    return 0


def publish(pool: Pool, block: Block, start: int, stop: int) -> int:
    """Make a range ready for the owner's own commands, on any known queue."""
    if block.slab.bracketed:
        begin_device_access(block, not block.slab.storage.memory.read_only)
    if not block.slab.zero_copy and (block.shared or block.host_newer is not None):
        upload(pool, block, start, stop)
    if pool.timeline.prerequisites or block.slab.bracketed:
        set_ticket(block, pool.timeline.mark())
    pool.timeline.publish(block.ticket)
    return 0


def catch_up_with_owner(pool: Pool, block: Block) -> int:
    """Account for an owner's own commands, which may have written anything that was uploaded."""
    set_ticket(block, pool.timeline.join())
    if not (pool.timeline.failures and pool.timeline.is_spoilt(block.written)):
        block.written = block.ticket
    if not block.slab.zero_copy:
        track(block)
        block.device_newer.assign(0, block.size, True)
        for first, last in block.host_newer.within(0, block.size):
            block.device_newer.assign(first, last, False)
    return 0


def follow_exposed_alias(pool: Pool, block: Block) -> bool:
    """Put the block after the owner's own commands on an alias. Tell whether there may be any."""
    for alias, _ in block.aliases:
        if alias.exposed:
            set_ticket(block, pool.timeline.join())
            return True
    return False
