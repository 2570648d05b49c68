# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""Finds a block by its address, which is all that a C library hands back.

A header in front of the block would touch pages that `calloc` leaves alone.
"""

from typing import TYPE_CHECKING, Any

import cython
from cython.cimports.libc.stdlib import calloc, free

if not cython.compiled:  # the .pxd has these
    Pointer = Any
    Block: Any = None
    _FEWEST_BUCKETS = 0


class AddressTable:
    """A hash table, chained through the blocks. A block stays listed while it waits in a bin."""

    if TYPE_CHECKING:
        buckets: Pointer
        mask: int
        count: int
        newest: Pointer  # the last that was handed out, which is usually the next to come back

    def __init__(self) -> None:
        if not self._resize(_FEWEST_BUCKETS):
            raise MemoryError

    def __dealloc__(self) -> None:
        free(self.buckets)

    def _bucket(self, address: int) -> Pointer:
        # Only the high bits are scattered. Neighbours tend to be freed together, and so their
        # buckets share cache lines.
        scattered = (address >> 16) * cython.cast(cython.size_t, 0x9E3779B97F4A7C15) >> 32
        return self.buckets + ((scattered + (address >> 6)) & self.mask)

    def _resize(self, size: int) -> bool:
        """If this fails, the chains just get longer."""
        buckets = cython.cast(
            cython.pointer[cython.pointer[Block]], calloc(size, cython.sizeof(cython.p_void))
        )
        if not buckets:
            return False
        old, old_size = self.buckets, self.mask + 1 if self.buckets else 0
        self.buckets, self.mask = buckets, size - 1
        for index in range(old_size):
            while old[index]:
                block = old[index]
                old[index] = block.next_in_bucket
                self._insert(block)
        free(old)
        return True

    def _insert(self, block: Pointer) -> None:
        bucket = self._bucket(block.address)
        block.next_in_bucket = bucket[0]
        bucket[0] = block

    def add(self, block: Pointer) -> None:
        if self.count > self.mask >> 1:
            self._resize(2 * (self.mask + 1))
        self._insert(block)
        self.count += 1
        block.listed = True

    def remove(self, block: Pointer) -> None:
        link = self._bucket(block.address)
        while link[0] != block:
            link = cython.address(link[0].next_in_bucket)
        link[0] = block.next_in_bucket
        self.count -= 1
        block.listed = False
        if self.newest == block:
            self.newest = cython.NULL
        if self.count < self.mask >> 8 and self.mask >> 4 >= _FEWEST_BUCKETS:
            self._resize((self.mask + 1) >> 4)

    def find(self, address: int) -> Pointer:
        block = self._bucket(address)[0]
        while block and block.address != address:
            block = block.next_in_bucket
        return block
