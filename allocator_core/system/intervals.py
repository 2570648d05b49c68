# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""Finds which of many ranges, that may overlap each other, reach into another."""

from typing import Any

import cython
from cython.cimports.allocator_core.system.bits import leading_zeros, trailing_zeros


@cython.no_gc
@cython.cclass
class Interval:
    """Half-open, and shorter than 2 ** 60. It must not change while it is a member."""

    def __init__(self, start: int = 0, stop: int = 0) -> None:
        self.start, self.stop = start, stop


class Intervals:
    """Sorted by start, in tiers of like length, so that one long member slows no search.

    Nothing starts the collector between reading a list and changing it.
    """

    def __init__(self) -> None:
        self.tiers: list[Any] = [None] * 30  # those in tier n are shorter than 4 << 2 * n
        self.filled = self.count = 0  # a bit for each tier with members, and how many in all

    def __len__(self) -> int:
        return self.count

    def add(self, member: Interval) -> None:
        tier = _tier(member)
        if self.tiers[tier] is None:
            members: list[Interval] = []
            self.tiers[tier] = self.tiers[tier] or members
        members = self.tiers[tier]
        members.insert(_count_before(members, member.start + 1), member)
        self.filled |= 1 << tier
        self.count += 1

    def remove(self, member: Interval) -> None:
        tier = _tier(member)
        members = self.tiers[tier]
        index = _count_before(members, member.start)
        while members[index] is not member:
            index += 1
        del members[index]
        if not members:
            self.filled &= ~(1 << tier)
        self.count -= 1

    def overlapping(self, start: int, stop: int) -> list[Any]:
        """An empty range overlaps nothing."""
        found: list[Any] = []
        left = self.filled
        while left:
            tier = trailing_zeros(left)
            left &= left - 1
            members, bound = self.tiers[tier], 4
            bound <<= 2 * tier
            for index in range(_count_before(members, stop) - 1, -1, -1):
                member = members[index]
                if member.start + bound <= start:
                    break
                if max(start, member.start) < min(stop, member.stop):
                    found.append(member)
        return found


def _tier(member: Interval) -> int:
    return (63 - leading_zeros((member.stop - member.start) | 1)) >> 1  # type: ignore[no-any-return]


def _count_before(members: list[Interval], position: int) -> int:
    """`bisect` would box each position."""
    low, high = 0, len(members)
    while low < high:
        middle = (low + high) >> 1
        if cython.cast(Interval, members[middle]).start < position:
            low = middle + 1
        else:
            high = middle
    return low
