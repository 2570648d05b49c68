"""Gives a forked child its own copy of arrays that lie on a plugin's shared mappings.

NumPy programs count on a fork leaving each process its own arrays, and even `mmap.mmap(-1, size)`
is shared. The copy is made before the fork, as the parent may write straight after it.
"""

import ctypes
import os
import threading
import weakref
from pathlib import Path

from allocator_core.interop.numpy_handler import Handler
from allocator_core.system.host import PAGE, HostMemory, map_anonymous

_mremap = ctypes.CDLL(None, use_errno=True).mremap
_mremap.restype = ctypes.c_ssize_t
_mremap.argtypes = [ctypes.c_void_p, *[ctypes.c_size_t] * 2, ctypes.c_int, ctypes.c_void_p]
_MOVE_TO_FIXED_ADDRESS = 3

handlers: weakref.WeakSet[Handler] = weakref.WeakSet()
"""Those whose arrays a fork must keep apart."""

_copies: dict[int, list[tuple[int, HostMemory]]] = {}  # by the thread that is forking


def _shared_mappings() -> list[range]:
    lines = (line.split(maxsplit=2) for line in Path("/proc/self/maps").read_bytes().splitlines())
    return [
        range(*(int(bound, 16) for bound in bounds.split(b"-")))
        for bounds, permissions, _ in lines
        if permissions.endswith(b"s")
    ]


def _copy_shared_slabs() -> None:
    copies = _copies[threading.get_ident()] = []
    for handler in list(handlers):
        # The lock keeps the slabs from going back to the plugin.
        with handler.pool.timeline.lock:
            handler.flush()  # Spares would count as live at the fork, and so never be recycled.
            slabs = handler.blocks.table.slabs()
            shared = _shared_mappings() if slabs else []
            for slab in slabs:
                if any(slab.address in mapping for mapping in shared):
                    start = slab.address - slab.address % PAGE
                    copy = map_anonymous(slab.address + slab.size - start)
                    ctypes.memmove(copy.address, start, copy.size + -copy.size % PAGE)
                    copies.append((start, copy))


def _discard_copies() -> None:
    for _, copy in _copies.pop(threading.get_ident(), []):
        copy.close()


def _adopt_copies() -> None:
    for start, copy in _copies.pop(threading.get_ident(), []):
        if _mremap(copy.address, copy.size, copy.size, _MOVE_TO_FIXED_ADDRESS, start) == -1:
            raise OSError(ctypes.get_errno(), "this child still shares arrays with its parent")


os.register_at_fork(
    before=_copy_shared_slabs, after_in_parent=_discard_copies, after_in_child=_adopt_copies
)
