# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""Finds a block by its address, which is all that NumPy hands back.

A dict would box every address, and a header would touch pages that `np.zeros` leaves alone.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import cython
from cython.cimports.cpython.mem import PyMem_Free, PyMem_Malloc
from cython.cimports.cpython.object import PyObject
from cython.cimports.cpython.ref import Py_DECREF, Py_INCREF
from cython.cimports.libc.stdlib import calloc, free

if not cython.compiled:  # the .pxd imports these
    from allocator_core.pool.blocks import Block, Slab

    Pointer = Any
    Entry: Any = None


class BlockTable:
    """A chained hash table. Runs no Python code, so is atomic under the GIL."""

    if TYPE_CHECKING:
        buckets: Pointer
        mask: int
        count: int

    def __init__(self) -> None:
        if not self._resize(256):
            raise MemoryError

    def __dealloc__(self) -> None:
        free(self.buckets)

    def _bucket(self, data: Pointer) -> Pointer:
        # Only the high bits are scattered. Neighbours tend to be freed together, and so their
        # buckets share cache lines.
        address = cython.cast(cython.size_t, data)
        scattered = (address >> 16) * cython.cast(cython.size_t, 0x9E3779B97F4A7C15) >> 32
        return self.buckets + ((scattered + (address >> 7)) & self.mask)

    def _link_to(self, data: Pointer) -> Pointer:
        """What points at the entry for `data`, or else the end of its bucket."""
        link = self._bucket(data)
        while link[0] and link[0].data != data:
            link = cython.address(link[0].next_in_bucket)
        return link

    def _insert(self, entry: Pointer) -> None:
        bucket = self._bucket(entry.data)
        entry.next_in_bucket = bucket[0]
        bucket[0] = entry

    def _resize(self, size: int) -> bool:
        grown = cython.cast(
            cython.pointer[cython.pointer[Entry]], calloc(size, cython.sizeof(cython.p_void))
        )
        if not grown:
            return False
        old, old_size = self.buckets, self.mask + 1 if self.buckets else 0
        self.buckets, self.mask = grown, size - 1
        for index in range(old_size):
            while old[index]:
                entry = old[index]
                old[index] = entry.next_in_bucket
                self._insert(entry)
        free(old)
        return True

    def add(self, data: Pointer, block: Block) -> Pointer:
        """The new entry. NULL if the address is taken or there is no memory for it."""
        if self.count > self.mask >> 2:
            self._resize(2 * (self.mask + 1))  # If that fails, the chains just get longer.
        if self._link_to(data)[0]:
            return cython.NULL
        entry = cython.cast(cython.pointer[Entry], PyMem_Malloc(cython.sizeof(Entry)))
        if entry:
            Py_INCREF(block)
            entry.data, entry.block = data, cython.cast(cython.pointer[PyObject], block)
            entry.resident = 0
            self._insert(entry)
            self.count += 1
        return entry

    def find(self, data: Pointer) -> Pointer:
        """The entry at an address, or NULL."""
        return self._link_to(data)[0]

    def pop(self, entry: Pointer) -> Block:
        block: Block = cython.cast(Block, entry.block)
        Py_DECREF(block)
        self._link_to(entry.data)[0] = entry.next_in_bucket
        self.count -= 1
        PyMem_Free(entry)
        return block

    def slabs(self) -> set[Slab]:
        """The slabs that hold any of the blocks."""
        slabs = set()
        index = cython.declare(cython.size_t)
        for index in range(self.mask + 1):
            entry = self.buckets[index]
            while entry:
                slabs.add(cython.cast(Block, entry.block).slab)
                entry = entry.next_in_bucket
        return slabs
