"""Keeps a writer's leftover arrays from changing a frame that it publishes, with no copy.

Nothing can make an array's slices read-only, so their addresses are mapped copy-on-write for a
while. The shared mapping is parked, as a sealed memfd can't be mapped for writing a second time.
"""

import ctypes
import mmap
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from allocator_core.system import host

_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000
# MAYMOVE, FIXED and DONTUNMAP. The last leaves no gap in which another thread could map or crash.
_MOVE_PAGES = 1 | 2 | 4
_libc = ctypes.CDLL(None, use_errno=True)
_ADDRESS, _SIZE, _INT = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_libc.mremap.argtypes = _ADDRESS, _SIZE, _SIZE, _INT, _ADDRESS
_libc.mmap.argtypes = _ADDRESS, _SIZE, _INT, _INT, _INT, ctypes.c_long
_libc.mremap.restype = _libc.mmap.restype = ctypes.c_ssize_t


class Diversion:
    """For one memfd, whose mapping `stored` keeps in place."""

    def __init__(self, stored: NDArray[Any], descriptor: int) -> None:
        self._stored, self._descriptor = stored, descriptor
        self._address: int = stored.__array_interface__["data"][0]
        self._size = stored.size + -stored.size % host.PAGE
        # Huge pages move whole only to an aligned place. Dropping the `mmap` unmaps what is there.
        self._room = mmap.mmap(-1, self._size + host.HUGE_PAGE, mmap.MAP_PRIVATE, mmap.PROT_READ)
        start = np.frombuffer(self._room, np.uint8).__array_interface__["data"][0]
        self._parking: int = start + -start % host.HUGE_PAGE
        self._is_parked = False

    def begin(self) -> bool:
        """Tell whether the kernel could divert the addresses. Before Linux 5.13 it can't."""
        self.end()
        if not self._move(self._address, self._parking):
            return False
        # Both places are shared mappings now, so `end` is right wherever Ctrl-C comes.
        self._is_parked = True
        flags = mmap.MAP_PRIVATE | _MAP_FIXED | _MAP_NORESERVE
        protection = mmap.PROT_READ | mmap.PROT_WRITE
        if _libc.mmap(self._address, self._size, protection, flags, self._descriptor, 0) == -1:
            self.end()
        return self._is_parked

    def end(self) -> None:
        if self._is_parked and not self._move(self._parking, self._address):
            code = ctypes.get_errno()
            raise OSError(code, os.strerror(code))
        self._is_parked = False

    def _move(self, source: int, target: int) -> bool:
        return bool(_libc.mremap(source, self._size, self._size, _MOVE_PAGES, target) != -1)
