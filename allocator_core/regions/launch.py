# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""Device access: the book-keeping around one command on some regions."""

from __future__ import annotations

from typing import Any

import cython

from allocator_core.errors import MappingError

if not cython.compiled:  # the .pxd imports these
    from collections.abc import Callable

    from allocator_core.ordering.timeline import Event
    from allocator_core.pool.blocks import Block
    from allocator_core.pool.pool import Pool
    from allocator_core.regions.coherence import (
        begin_device_access,
        end_device_access,
        follow_exposed_alias,
        mark_newer,
        set_ticket,
        upload,
        write_back,
    )
    from allocator_core.regions.mapping import refuse_overlap
    from allocator_core.regions.region import MemoryRegion


def lead(region: MemoryRegion) -> int:
    """How many bytes the region starts past an offset at which the device can make a view."""
    offset = region.require_live().offset + region.start
    return offset & (region.pool.view_alignment - 1) if region.size else 0


def needs_scratch(region: MemoryRegion) -> bool:
    """Whether the region has a lead, or ends inside a word that holds other bytes of its block."""
    is_inner = region.start + region.size < region.require_live().size
    return (is_inner and region.size % region.pool.word_size != 0) or lead(region) != 0


def overlap(first: MemoryRegion, second: MemoryRegion) -> bool:
    return (
        first.block is second.block
        and first.start < second.start + second.size
        and second.start < first.start + first.size
    )


def check_regions(pool: Pool, regions: list[MemoryRegion], writes: list[bool]) -> bool:
    """Raise unless a command may use these regions now. Tell whether none needs scratch."""
    pool.prepare()
    aligned = True
    protected = False
    for index in range(len(regions)):
        region = regions[index]
        block = region.require_live()
        if region.pool is not pool:
            raise ValueError(f"{region} belongs to another backend")
        refuse_overlap(block, region.start, region.start + region.size, True, "launch on")
        if block.slab.bracketed and block.slab.storage.native:
            # The device takes such memory whole.
            refuse_overlap(block, 0, block.size, True, "launch on")
        if region.read_only and writes[index]:
            raise MappingError(
                f"cannot launch with {region}: it is read-only, and the kernel may write to it. "
                "Declare its parameter const (in GLSL, readonly)."
            )
        if block.aliases and writes[index]:
            _refuse_second_writer(region, regions, writes)
        protected = protected or block.slab.protected
        if needs_scratch(region):
            aligned = False
    if protected:
        _refuse_leak(regions, writes)
    return aligned


def _refuse_second_writer(
    region: MemoryRegion, regions: list[MemoryRegion], writes: list[bool]
) -> int:
    """Writing a staged copy back would undo what the kernel wrote through its alias."""
    for alias, shift in region.block.aliases:
        for other, is_written in zip(regions, writes, strict=True):
            if (
                is_written
                and other.block is alias
                and not (alias.slab.zero_copy and region.block.slab.zero_copy)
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
    pool: Pool, regions: list[MemoryRegion], blocks: list[Block], writes: list[bool]
) -> int:
    """The failed command, if any, whose output a launch reads or leaves partly in place."""
    for index in range(len(blocks)):
        region, block = regions[index], blocks[index]
        overwrites = writes[index] and region.size == block.size
        if not overwrites and pool.timeline.is_spoilt(block.written):
            return block.written
    return 0


def _view(region: MemoryRegion, block: Block) -> Any:
    """`Storage.view`, with no Python call where the block's last command had the same range."""
    early = lead(region)
    offset, size = block.offset + region.start - early, region.size + early
    if block.view_offset != offset or block.view_size != size:
        key = offset, size
        block.view_key, block.view_offset, block.view_size = key, offset, size
    view = block.slab.views.get(block.view_key)
    return block.slab.storage.view(offset, size) if view is None else view


def run_command(
    pool: Pool,
    command: Callable[[list[Any]], Event | None],
    regions: list[MemoryRegion],
    writes: list[bool],
) -> None:
    """Call `command` with a view of each region, begun `lead` bytes early (None if empty).

    The caller holds the timeline's lock and has checked the regions.
    """
    timeline = pool.timeline
    blocks = []
    views: list[Any] = []
    leases: Any = None  # a chain of pairs, as most commands have none
    exposed = False
    try:
        for region in regions:
            # A finaliser that runs in the middle of this may free the region.
            block = region.require_live()
            block.holders += 1
            blocks.append(block)
            if region.lease is not None:
                leases = (region.lease, leases)
            if block.aliases and follow_exposed_alias(pool, block):
                exposed = True
            exposed = exposed or block.exposed
            views.append(_view(region, block) if region.size else None)
        exposed = exposed and timeline.has_foreign_queues
        if exposed:
            timeline.prerequisites += timeline.mark_foreign_queues()
        for index in range(len(blocks)):
            region, block = regions[index], blocks[index]
            if block.slab.bracketed:
                begin_device_access(block, writes[index])
            if not block.slab.zero_copy:
                upload(pool, block, region.start, region.start + region.size)
                # Covers the upload even if a later one raises.
                set_ticket(block, timeline.issued + 1)

        ticket = timeline.issue()
        spoilt = _spoilt_ticket(pool, regions, blocks, writes) if timeline.failures else 0
        for index in range(len(blocks)):
            region, block = regions[index], blocks[index]
            set_ticket(block, ticket)
            if writes[index]:
                block.written = spoilt or ticket
                mark_newer(block, region.start, region.start + region.size, False)
        timeline.record(ticket, command(views))

        for index in range(len(blocks)):
            region, block = regions[index], blocks[index]
            if block.shared and not block.slab.zero_copy:
                write_back(pool, block, region.start, region.start + region.size)
        if timeline.issued != ticket:
            # Who has seen the result takes the launch for over, so it mustn't write back later.
            for block in blocks:
                set_ticket(block, timeline.issued)
        if exposed:
            # Later than `ticket` if something is being written back.
            timeline.publish(timeline.issued)
    finally:
        for block in blocks:
            try:
                # An owner's own commands need it until the next map.
                if block.slab.bracketed and not block.exposed:
                    end_device_access(pool, block)
            finally:
                pool.drop(block)
