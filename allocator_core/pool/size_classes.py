# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""Size classes, and lists of blocks by class.

There is one class per unit up to 64, then 32 per doubling, so rounding wastes under 3.2%.
"""

from typing import TYPE_CHECKING, Any

import cython
from cython.cimports.allocator_core.system.bits import leading_zeros, trailing_zeros

if not cython.compiled:  # the .pxd has these
    Pointer = Any
    CLASS_COUNT = _FEW = 0

_HARMLESS_SLAB = cython.declare(cython.Py_ssize_t, 16 << 20)
_IDLE_SLAB_RATIO = cython.declare(cython.Py_ssize_t, 20)


def floor_class(units: int) -> int:
    """The largest class that fits in `units`. The least that holds n is floor_class(n - 1) + 1."""
    if units < 64:
        return units
    dropped_bits: int = 58 - leading_zeros(units)
    return (dropped_bits << 5) + (units >> dropped_bits)


def round_to_class(size: int, unit: int) -> int:
    """The largest size of the class that `size` is in."""
    step = unit
    while step << 6 < size:
        step <<= 1
    return (size + step - 1) & -step


def _bit(index: int) -> int:
    one = 1
    return one << index


class ClassSet:
    """A two-level bitmap of size classes, searched in constant time."""

    def __init__(self) -> None:
        self.summary = 0
        self.words = [0] * 32

    def add(self, size_class: int) -> None:
        self.words[size_class >> 6] |= _bit(size_class & 63)
        self.summary |= _bit(size_class >> 6)

    def discard(self, size_class: int) -> None:
        self.words[size_class >> 6] &= ~_bit(size_class & 63)
        if not self.words[size_class >> 6]:
            self.summary &= ~_bit(size_class >> 6)

    def first_from(self, size_class: int) -> int:
        """The least member that is at least `size_class`, or -1."""
        index = size_class >> 6
        word = self.words[index] >> (size_class & 63)
        if not word:
            word = self.summary >> (index + 1)
            if not word:
                return -1
            index += 1 + trailing_zeros(word)
            size_class = index << 6
            word = self.words[index]
        size_class += trailing_zeros(word)
        return size_class

    def last_up_to(self, size_class: int) -> int:
        """The greatest member that is at most `size_class`, or -1."""
        if size_class < 0:
            return -1
        index = size_class >> 6
        word = self.words[index] << (63 - (size_class & 63))
        if not word:
            word = self.summary & (_bit(index) - 1)
            if not word:
                return -1
            index = 63 - leading_zeros(word)
            size_class = (index << 6) + 63
            word = self.words[index]
        size_class -= leading_zeros(word)
        return size_class


class FreeList:
    """Blocks by the largest class that fits in them, newest first."""

    if TYPE_CHECKING:
        heads: Pointer

    def __init__(self, unit: int) -> None:
        self.shift = unit.bit_length() - 1
        self.filled = ClassSet()

    def add(self, block: Pointer) -> None:
        block.size_class = floor_class(block.capacity >> self.shift)
        block.previous, block.following = cython.NULL, self.heads[block.size_class]
        self.heads[block.size_class] = block
        if block.following:
            block.following.previous = block
        else:
            self.filled.add(block.size_class)

    def remove(self, block: Pointer) -> None:
        if block.following:
            block.following.previous = block.previous
        if block.previous:
            block.previous.following = block.following
        else:
            self.heads[block.size_class] = block.following
            if not block.following:
                self.filled.discard(block.size_class)

    def find(self, size: int, alignment: int, thorough: bool, anywhere: bool) -> Pointer:
        """The best fit among a few blocks of each class, or among all.

        Only `anywhere` lets a request into a slab that it would hold hostage.
        """
        is_welcome = cython.declare(cython.bint)
        size_class = self.filled.first_from(floor_class(size >> self.shift))
        while size_class >= 0:
            block, tried = self.heads[size_class], 0
            while block and (thorough or tried < _FEW):
                padding = -block.address & (alignment - 1)
                slab = block.slab
                # Alone in a slab that only goes back whole, a block must fill more of it.
                is_welcome = size >= slab.least_block and (
                    slab.live > 0
                    or slab.purgeable
                    or slab.size <= max(_HARMLESS_SLAB, _IDLE_SLAB_RATIO * size)
                )
                if (
                    padding + size <= block.capacity
                    and (anywhere or is_welcome)
                    and (slab.divisible or not padding)
                ):
                    return block
                block, tried = block.following, tried + 1
            size_class = self.filled.first_from(size_class + 1)
        return cython.NULL

    def largest(self) -> Pointer:
        size_class = self.filled.last_up_to(CLASS_COUNT - 1)
        return self.heads[size_class] if size_class >= 0 else cython.NULL

    def next_smaller(self, block: Pointer) -> Pointer:
        if block.following:
            return block.following
        size_class = self.filled.last_up_to(block.size_class - 1)
        return self.heads[size_class] if size_class >= 0 else cython.NULL
