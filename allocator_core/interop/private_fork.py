"""Gives a forked child its own copy of arrays that lie on a plugin's shared mappings.

NumPy programs count on a fork leaving each process its own arrays, and even `mmap.mmap(-1, size)`
is shared. The copy is made before the fork, as the parent may write straight after it.
"""

from __future__ import annotations

import threading
import weakref
from typing import TYPE_CHECKING

from allocator_core.pool.pool import Pool
from allocator_core.system import lifecycle
from allocator_core.system.address_space import Area, shared_mappings
from allocator_core.system.host import PAGE
from allocator_core.system.unraisable import call_unraisably
from allocator_core.system.weak import add_weakly, alive_in

if TYPE_CHECKING:
    from allocator_core.interop.file_pages import DiskCopy, MemoryCopy

_pools: set[weakref.ref[Pool]] = set()
_copies: dict[int, list[DiskCopy | MemoryCopy]] = lifecycle.copies_for_child


def watch(pool: Pool) -> None:
    """Have each fork keep this pool's arrays apart."""
    add_weakly(_pools, pool)


def _copy_shared_slabs() -> None:
    copies = _copies[threading.get_ident()] = []
    for pool in alive_in(_pools):
        with pool.lock:  # It keeps the slabs from going back to the plugin.
            slabs = pool.shared_blocks()
            mappings = shared_mappings() if slabs else []
            for slab, blocks in slabs.items():
                if all(block.owners for block in blocks):  # A C library's block has only a pin.
                    continue
                start, stop = slab.memory.host.address, slab.memory.host.address + slab.size
                used = [range(start, stop)]
                if pool.settings.divisible:
                    used = [range(block.address, block.address + block.size) for block in blocks]
                # Its first and last page may hold some of another slab.
                used += [range(start & -PAGE, start), range(stop, stop + -stop % PAGE)]
                for mapping in mappings:
                    if part := range(
                        max(start & -PAGE, mapping.start), min(used[-1].stop, mapping.stop)
                    ):
                        call_unraisably(_copy, mapping, part, used, copies)


def _copy(
    mapping: Area, part: range, used: list[range], copies: list[DiskCopy | MemoryCopy]
) -> None:
    # Most plugins' pages are private, and never need this.
    from allocator_core.interop.file_pages import copy_for_child

    if not any(part[0] in each.addresses and part[-1] in each.addresses for each in copies):
        copies.append(copy_for_child(mapping, part, used))


def _discard_copies() -> None:
    for copy in _copies.pop(threading.get_ident(), []):
        copy.close()


def _adopt_copies() -> None:
    for copy in _copies.pop(threading.get_ident(), []):
        call_unraisably(copy.adopt)


# The pools' own hooks must come between the copy and its end, to know what needs no keeping apart.
lifecycle.first_before_fork(_copy_shared_slabs)
lifecycle.at_fork(in_parent=_discard_copies, in_child=_adopt_copies)
