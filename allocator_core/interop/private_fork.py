"""Gives a forked child its own copy of arrays that lie on a plugin's shared mappings.

NumPy programs count on a fork leaving each process its own arrays, and even `mmap.mmap(-1, size)`
is shared. The copy is made before the fork, as the parent may write straight after it.
"""

import ctypes
import threading
import weakref

from allocator_core.pool.pool import Pool
from allocator_core.system import lifecycle
from allocator_core.system.host import PAGE, HostMemory, map_anonymous

_mremap = ctypes.CDLL(None, use_errno=True).mremap
_mremap.restype = ctypes.c_ssize_t
_mremap.argtypes = [ctypes.c_void_p, *[ctypes.c_size_t] * 2, ctypes.c_int, ctypes.c_void_p]
_MOVE_TO_FIXED_ADDRESS = 3

pools: weakref.WeakSet[Pool] = weakref.WeakSet()
"""Those whose arrays a fork must keep apart."""

_copies: dict[int, list[tuple[int, HostMemory]]] = {}  # by the thread that is forking


def _copy_shared_slabs() -> None:
    copies = _copies[threading.get_ident()] = []
    for pool in list(pools):
        with pool.lock:  # It keeps the slabs from going back to the plugin.
            for memory in pool.shared_memory_by_address():
                start = memory.host.address - memory.host.address % PAGE
                copy = map_anonymous(memory.host.address + memory.size - start)
                ctypes.memmove(copy.address, start, copy.size + -copy.size % PAGE)
                copies.append((start, copy))


def _discard_copies() -> None:
    for _, copy in _copies.pop(threading.get_ident(), []):
        copy.close()


def _adopt_copies() -> None:
    for start, copy in _copies.pop(threading.get_ident(), []):
        if _mremap(copy.address, copy.size, copy.size, _MOVE_TO_FIXED_ADDRESS, start) == -1:
            raise OSError(ctypes.get_errno(), "this child still shares arrays with its parent")


lifecycle.at_fork(before=_copy_shared_slabs, in_parent=_discard_copies, in_child=_adopt_copies)
