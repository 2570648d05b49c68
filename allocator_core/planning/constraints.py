"""Where each block may lie: on a multiple of its own alignment, or at a fixed offset."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from allocator_core.planning.blocks import FREE, Integers
from allocator_core.planning.lifetimes import MAX_VALUE, integer, one_for_each


class Constraints:
    """An alignment and a fixed offset, or `FREE`, for every block."""

    def __init__(
        self,
        sizes: Integers,
        common_alignment: int,
        alignments: object,
        fixed_offsets: object,
        name: Callable[[int], str],
    ) -> None:
        self._name = name
        self.alignment = np.full(len(sizes), common_alignment, np.int64)
        self.fixed = np.full(len(sizes), FREE, np.int64)
        if alignments is None and fixed_offsets is None:
            return
        most_bytes = sum(sizes.tolist())
        for index, own in _given(alignments, len(sizes), "alignments", least=1):
            both = math.lcm(own, common_alignment)
            most_bytes += both
            self.alignment[index] = min(both, MAX_VALUE)
        for index, offset in _given(fixed_offsets, len(sizes), "fixed_offsets", least=0):
            self.fixed[index] = offset
        if most_bytes + int(self.fixed.max(initial=0)) >= MAX_VALUE:
            raise ValueError("the sizes, alignments and offsets must stay below 2**62 bytes in all")
        self._check_alignment(np.maximum(self.fixed, 0), "the fixed offset")

    def check(self, offsets: Integers) -> None:
        """Raise unless a strategy's offsets obey."""
        for index in np.flatnonzero(offsets < 0)[:1]:
            raise self._fault("the strategy's offset", offsets, index, "negative")
        for index in np.flatnonzero((self.fixed != FREE) & (self.fixed != offsets))[:1]:
            fault = f"not its fixed offset, {self.fixed[index]}"
            raise self._fault("the strategy's offset", offsets, index, fault)
        self._check_alignment(offsets, "the strategy's offset")

    def _check_alignment(self, offsets: Integers, whose: str) -> None:
        for index in np.flatnonzero(offsets % self.alignment)[:1]:
            raise self._fault(whose, offsets, index, f"not a multiple of {self.alignment[index]}")

    def _fault(self, whose: str, offsets: Integers, index: Any, fault: str) -> ValueError:
        return ValueError(f"{whose} {offsets[index]} for {self._name(index)} is {fault}")


def _given(values: object, count: int, what: str, least: int) -> list[tuple[int, int]]:
    """The entries that aren't None, each with its index."""
    if values is None:
        return []
    entries = one_for_each(values, count, what)
    given = [
        (i, integer(each, f"{what}[{i}]")) for i, each in enumerate(entries) if each is not None
    ]
    for index, number in given:
        if number < least:
            raise ValueError(f"{what}[{index}] must be at least {least}, not {number}")
    return given
