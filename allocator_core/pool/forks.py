"""Keeps a parent and its forked child off each other's memory.

Each process has its own copy of private pages, and goes on using it. Of a slab that the two share,
the child uses nothing new, and neither reuses a block that was live at the fork. The child lets go
of inherited memory that it doesn't use, but never through the plugin: the handles are the parent's.
"""

import bisect
import contextlib
import functools
import mmap
import os
import threading

from allocator_core.contract import MemorySource
from allocator_core.pool.memory import Memory
from allocator_core.pool.slabs import Slab, Slabs
from allocator_core.pool.upstream import DESCRIPTOR_SOURCES
from allocator_core.system import host, lifecycle
from allocator_core.system.address_space import shared_mappings
from allocator_core.system.cpython import never_drop


def shared_slabs(slabs: Slabs) -> list[Slab]:
    """The slabs whose pages a fork doesn't copy. Each slab notes the answer in `is_shared`."""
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
    copies = lifecycle.copies_for_child.get(threading.get_ident(), [])
    copied = [copy.addresses for copy in copies if copy.is_whole]
    for slab in shared_slabs(slabs):
        memory = slab.memory  # None if another thread has given it back meanwhile
        first = 0 if memory is None else memory.host.address
        if not any(first in each and first + slab.size - 1 in each for each in copied):
            slabs.mark_live_as_shared(slab)


def leave_handles_to_parent(slabs: Slabs) -> None:
    shared_slabs(slabs)
    for slab in list(slabs.members):
        memory = slab.memory
        # A plugin or a driver may keep its pages out of a fork, which frees their addresses here.
        is_mapped = host.is_mapped(memory.host.address)
        if slab.is_shared or not is_mapped:
            slabs.stop_reusing(slab)
        else:
            slabs.make_purgeable(slab)
        if not slab.inherited:
            slab.inherited, file = True, _file_of(memory)
            never_drop(memory.give_back)
            memory.give_back = functools.partial(_abandon, memory, slab.is_shared, is_mapped, file)
            if memory.source == MemorySource.OpaqueFd:
                # No driver works here, and the GPU gets no memory back while a descriptor holds it.
                _let_go_of_file(memory.handle)


def _abandon(memory: Memory, is_shared: bool | None, is_mapped: bool, file: object) -> None:
    """Give up the child's hold on an inherited slab. Its addresses and descriptor stay taken."""
    never_drop(memory)  # Not even the handle's own finaliser may run here.
    start, stop = memory.host.address, memory.host.address + memory.size
    # One page that stayed mapped would keep all of a file, but a plugin may share a page out.
    has_own_pages = memory.source in DESCRIPTOR_SOURCES or isinstance(memory.handle, mmap.mmap)
    first = start + -start % host.PAGE
    last = stop + -stop % host.PAGE if has_own_pages else stop - stop % host.PAGE
    if is_mapped and first < last:
        (host.replace_pages if is_shared else host.drop_pages)(first, last - first)
    # A daemon closes all that it inherits, and the number may be one of its own files by now.
    if file is not None and _file_of(memory) == file:
        _let_go_of_file(memory.handle)


def _let_go_of_file(descriptor: int) -> None:
    """The plugin may still close this number, so no other file may come to have it."""
    with contextlib.suppress(OSError), open(os.devnull, "rb") as placeholder:
        os.dup2(placeholder.fileno(), descriptor, inheritable=False)


def _file_of(memory: Memory) -> tuple[int, int] | None:
    return host.file_of(memory.handle) if memory.source in DESCRIPTOR_SOURCES else None
