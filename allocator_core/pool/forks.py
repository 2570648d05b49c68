"""Keeps a parent and its forked child off each other's memory.

Each process has its own copy of private pages, and goes on using it. Of a slab that the two share,
the child uses nothing new, and neither reuses a block that was live at the fork. The child lets go
of inherited memory that it doesn't use, but never through the plugin: the handles are the parent's.
"""

import bisect
import contextlib
import mmap
import os

from allocator_core.contract import MemorySource
from allocator_core.pool.memory import Memory
from allocator_core.pool.slabs import Slab, Slabs
from allocator_core.pool.upstream import DESCRIPTOR_SOURCES
from allocator_core.system import host
from allocator_core.system.address_space import shared_mappings
from allocator_core.system.cpython import never_drop


def shared_slabs(slabs: Slabs) -> list[Slab]:
    """Those whose pages a fork doesn't copy."""
    members = list(slabs.members)
    mappings = None
    for slab in members:
        memory = slab.memory
        if slab.is_shared is not None or memory is None:
            continue
        if memory.source != MemorySource.Malloc:
            slab.is_shared = memory.source in DESCRIPTOR_SOURCES
        else:
            mappings = shared_mappings() if mappings is None else mappings
            start = memory.host.address
            after = bisect.bisect_left(mappings, (start + memory.size,))
            slab.is_shared = after > 0 and mappings[after - 1].stop > start
    return [slab for slab in members if slab.is_shared]


def keep_shared_blocks_apart(slabs: Slabs) -> None:
    for slab in shared_slabs(slabs):
        slabs.mark_live_as_shared(slab)


def leave_handles_to_parent(slabs: Slabs) -> None:
    for slab in shared_slabs(slabs):
        slabs.disown(slab)
    for slab in list(slabs.members):
        slab.inherited = True
        if not slab.is_shared:
            slabs.make_purgeable(slab)


def let_go_of(memory: Memory, is_shared: bool) -> None:
    """Give up the child's hold on an inherited slab. Its addresses and descriptor stay taken."""
    never_drop(memory)  # Not even the handle's own finaliser may run here.
    is_descriptor = memory.source in DESCRIPTOR_SOURCES
    start, stop = memory.host.address, memory.host.address + memory.size
    # One page that stayed mapped would keep all of a file, but a plugin may share a page out.
    has_own_pages = is_descriptor or isinstance(memory.handle, mmap.mmap)
    first = start + -start % host.PAGE
    last = stop + -stop % host.PAGE if has_own_pages else stop - stop % host.PAGE
    if start and first < last:
        (host.replace_pages if is_shared else host.drop_pages)(first, last - first)
    if is_descriptor:
        # The plugin may still close this number, so no other file may come to have it.
        with contextlib.suppress(OSError), open(os.devnull, "rb") as placeholder:
            os.dup2(placeholder.fileno(), memory.handle, inheritable=False)
