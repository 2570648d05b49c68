# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""Finds a block by its address, which is all that NumPy hands back.

A dict would box every address, and a header would touch pages that `np.zeros` leaves alone.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import cython
from cython.cimports.cpython.object import PyObject
from cython.cimports.cpython.ref import Py_DECREF, Py_INCREF
from cython.cimports.libc.stdlib import calloc, free

if not cython.compiled:  # the .pxd imports these
    from allocator_core.memory.blocks import Block, Slab

    Entry: Any = None


class BlockTable:
    """Open addressing, at most half full. Runs no Python code, so is atomic under the GIL."""

    if TYPE_CHECKING:
        entries: Any
        mask: int
        count: int
        shift: int

    def __init__(self) -> None:
        if not self._resize(8):
            raise MemoryError

    def __dealloc__(self) -> None:
        free(self.entries)

    def _home(self, address: int) -> int:
        # Fibonacci hashing: large blocks differ only in their high bits.
        mixed: int = address * cython.cast(cython.size_t, 0x9E3779B97F4A7C15)
        return mixed >> self.shift

    def _slot(self, address: int) -> int:
        """Where `address` is, or else the empty slot where it belongs."""
        index = self._home(address)
        while self.entries[index].address and self.entries[index].address != address:
            index = (index + 1) & self.mask
        return index

    def _resize(self, bits: int) -> bool:
        size = cython.cast(cython.size_t, 1) << bits
        grown = cython.cast(cython.pointer[Entry], calloc(size, cython.sizeof(Entry)))
        if not grown:
            return False
        old, old_size = self.entries, self.mask + 1 if self.entries else 0
        self.entries, self.mask, self.shift = grown, size - 1, 64 - bits
        for index in range(old_size):
            if old[index].address:
                grown[self._slot(old[index].address)] = old[index]
        free(old)
        return True

    def add(self, address: int, block: Block) -> bool:
        """False if the address is taken or the table can't grow."""
        if self.count > self.mask >> 1 and not self._resize(65 - self.shift):
            return False
        index = self._slot(address)
        if self.entries[index].address:
            return False
        Py_INCREF(block)
        self.entries[index].address = address
        self.entries[index].block = cython.cast(cython.pointer[PyObject], block)
        self.count += 1
        return True

    def find(self, address: int) -> Any:
        """A borrowed pointer to the block at `address`, or NULL."""
        index = self._slot(address)
        return self.entries[index].block if self.entries[index].address else cython.NULL

    def pop(self, address: int) -> Block:
        """Remove the block at `address`, which must be there."""
        hole = self._slot(address)
        block: Block = cython.cast(Block, self.entries[hole].block)
        Py_DECREF(block)
        self.count -= 1
        # Later entries move up, so that no search ends early at the hole.
        index = (hole + 1) & self.mask
        while self.entries[index].address:
            displacement = (index - self._home(self.entries[index].address)) & self.mask
            if displacement >= (index - hole) & self.mask:
                self.entries[hole] = self.entries[index]
                hole = index
            index = (index + 1) & self.mask
        self.entries[hole].address = 0
        return block

    def slabs(self) -> set[Slab]:
        """The slabs that hold any of the blocks."""
        slabs = set()
        index = cython.declare(cython.size_t)
        for index in range(self.mask + 1):
            if self.entries[index].address:
                slabs.add(cython.cast(Block, self.entries[index].block).slab)
        return slabs
