"""A planning problem in the form that the strategies work on."""

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]

# In place of a fixed offset.
FREE = -1


class Blocks:
    """One or more blocks of positive size, on the fewest steps that keep every overlap."""

    def __init__(
        self, lower: Integers, upper: Integers, size: Integers, alignment: Integers, fixed: Integers
    ) -> None:
        # Only the last start before each end matters: the live set is at its fullest there.
        starts = np.sort(lower)
        is_last = np.zeros(len(starts), bool)
        is_last[np.searchsorted(starts, upper) - 1] = True
        fullest = starts[is_last]
        self.lower: Integers = np.searchsorted(fullest, lower)
        self.upper: Integers = np.searchsorted(fullest, upper)
        self.size = size
        self.alignment = alignment
        self.fixed = fixed
        self.is_constrained = bool(alignment.max() > 1 or fixed.max() != FREE)
        self.steps = len(fullest)

        change = np.zeros(self.steps + 1, np.int64)
        np.add.at(change, self.lower, size)
        np.subtract.at(change, self.upper, size)
        self.live_bytes: Integers = change.cumsum()[:-1]
        self.lower_bound = int(max(self.live_bytes.max(), (fixed + size).max()))

    def extent(self, offsets: Integers) -> int:
        """The bytes that a plan with these offsets needs."""
        return int((offsets + self.size).max())


def inverse(order: Integers) -> Integers:
    """The position of each index in `order`."""
    positions = np.empty_like(order)
    positions[order] = np.arange(len(order))
    return positions
