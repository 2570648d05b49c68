"""Keeps a parent and its forked child off each other's memory.

Private pages need nothing: each process has its own copy, and goes on using it. Of a slab that the
two share, the child uses nothing new, and neither reuses a block that was live at the fork.
"""

from allocator_core.contract import MemorySource
from allocator_core.pool.slabs import Slab, Slabs
from allocator_core.pool.upstream import DEVICE_SOURCES
from allocator_core.system.address_space import shared_mappings


def shared_slabs(slabs: Slabs) -> list[Slab]:
    """Those whose pages a fork doesn't copy."""
    members = list(slabs.members)
    mappings = None
    for slab in members:
        memory = slab.memory
        if slab.is_shared is not None or memory is None:
            continue
        if memory.source == MemorySource.Malloc:
            mappings = shared_mappings() if mappings is None else mappings
            start, stop = memory.host.address, memory.host.address + memory.size
            slab.is_shared = any(each.start < stop and start < each.stop for each in mappings)
        else:
            slab.is_shared = memory.source not in DEVICE_SOURCES
    return [slab for slab in members if slab.is_shared]


def keep_shared_blocks_apart(slabs: Slabs) -> None:
    for slab in shared_slabs(slabs):
        slabs.mark_live_as_shared(slab)


def leave_handles_to_parent(slabs: Slabs) -> None:
    for slab in slabs.members:
        slab.inherited = True
    for slab in shared_slabs(slabs):
        slabs.disown(slab)
