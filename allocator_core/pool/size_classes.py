# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""Size classes: one per unit up to 64, then 32 per doubling, so rounding wastes under 3.2%."""

from cython.cimports.allocator_core.system.bits import leading_zeros, trailing_zeros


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
