"""Keeps a writer's leftover arrays from changing a frame that it publishes, with no copy.

Nothing can make an array's slices read-only, so their addresses are mapped copy-on-write for a
while. The shared mapping is parked, as a sealed memfd can't be mapped for writing a second time.
"""

import mmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from allocator_core.system import host

# MAYMOVE, FIXED and DONTUNMAP. The last leaves no gap in which another thread could map or crash.
_MOVE_PAGES = 1 | 2 | 4


class Diversion:
    """For one memfd, whose mapping `stored` keeps in place."""

    def __init__(self, stored: NDArray[Any], descriptor: int) -> None:
        self._stored, self._descriptor = stored, descriptor
        self._address: int = stored.ctypes.data
        self._size = stored.size + -stored.size % host.PAGE
        # Huge pages move whole only to an aligned place. Dropping the `mmap` unmaps what is there.
        self._room = mmap.mmap(-1, self._size + host.HUGE_PAGE, mmap.MAP_PRIVATE, mmap.PROT_READ)
        start = np.frombuffer(self._room, np.uint8).ctypes.data
        self._parking: int = start + -start % host.HUGE_PAGE
        self._is_parked = False

    def begin(self) -> bool:
        """Tell whether the kernel could divert the addresses. Before Linux 5.13 it can't."""
        self.end()
        if self._move(self._address, self._parking) == -1:
            return False
        # Both places are shared mappings now, so `end` is right wherever Ctrl-C comes.
        self._is_parked = True
        flags = mmap.MAP_PRIVATE | host.MAP_FIXED | host.MAP_NORESERVE
        access = mmap.PROT_READ | mmap.PROT_WRITE
        if host.libc.mmap(self._address, self._size, access, flags, self._descriptor, 0) == -1:
            self.end()
        return self._is_parked

    def end(self) -> None:
        if self._is_parked:
            host.checked(self._move(self._parking, self._address))
        self._is_parked = False

    def _move(self, source: int, target: int) -> int:
        return int(host.libc.mremap(source, self._size, self._size, _MOVE_PAGES, target))
