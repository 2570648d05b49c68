# cython: annotation_typing=False, boundscheck=False, wraparound=False, initializedcheck=False
"""Fills the address space from the bottom up, in about n log n steps whatever the input's shape.

The skyline is the top of what has been placed, as ledges along the time axis. The lowest ledge
takes the most urgent block that lies within it, or else rises to its lower neighbour.
"""

import numpy as np

from allocator_core.planning.blocks import Blocks, Integers, inverse

NEVER = 2**63 - 1


def _z_order(lower: Integers, upper: Integers) -> Integers:
    """An order in which neighbours have similar lifetimes, at both ends."""
    return np.argsort(_spread(lower) << 1 | _spread(upper), kind="stable")


def _spread(steps: Integers) -> Integers:
    """With a zero put before each of the low 32 bits."""
    for width in (16, 8, 4, 2, 1):
        steps = (steps | steps << width) & (2**64 - 1) // ((1 << width) + 1)
    return steps


class _Waiting:
    """The unplaced blocks, as the leaves of a tree whose nodes sum up what is below them."""

    def __init__(self, lower: Integers, upper: Integers, rank: Integers) -> None:
        self.leaves = 1 << (len(lower) - 1).bit_length()
        trees = np.full((3, 2 * self.leaves), [[-1], [NEVER], [NEVER]], np.int64)
        trees[:, self.leaves : self.leaves + len(lower)] = lower, upper, rank
        self.latest_lower, self.earliest_upper, self.first_rank = trees
        for node in range(self.leaves - 1, 0, -1):
            self._sum_up(node)

    def _sum_up(self, node: int) -> None:
        left = 2 * node
        self.latest_lower[node] = max(self.latest_lower[left], self.latest_lower[left + 1])
        self.earliest_upper[node] = min(self.earliest_upper[left], self.earliest_upper[left + 1])
        self.first_rank[node] = min(self.first_rank[left], self.first_rank[left + 1])

    def remove(self, leaf: int) -> None:
        node = self.leaves + leaf
        self.latest_lower[node] = -1
        self.earliest_upper[node] = self.first_rank[node] = NEVER
        while node > 1:
            node >>= 1
            self._sum_up(node)

    def first_within(
        self,
        start: int,
        end: int,
        node: int,
        best: int,
    ) -> int:
        """The least rank under `node` of a block within `[start, end)`, if it is below `best`."""
        rank: int = self.first_rank[node]
        if rank >= best or self.latest_lower[node] < start or self.earliest_upper[node] > end:
            return best
        if node >= self.leaves:
            return rank
        child = 2 * node + (self.first_rank[2 * node + 1] < self.first_rank[2 * node])
        return self.first_within(start, end, child ^ 1, self.first_within(start, end, child, best))


class _Ledges:
    """Adjoining spans of steps, each known by its first step. Neighbours differ in height."""

    def __init__(self, steps: int) -> None:
        # The walls at steps 0 and `steps + 1` are higher than any ledge.
        self.leaves = 1 << (steps + 1).bit_length()
        self.end = np.zeros(steps + 2, np.int64)
        self.previous = np.zeros(steps + 2, np.int64)
        self.least_height = np.full(2 * self.leaves, NEVER, np.int64)
        self._link(0, 1)
        self._link(1, steps + 1)
        self._set_height(1, 0)

    def height(self, start: int) -> int:
        height: int = self.least_height[self.leaves + start]
        return height

    def lowest(self) -> int:
        node = 1
        while node < self.leaves:
            node = 2 * node + (self.least_height[2 * node + 1] < self.least_height[2 * node])
        return node - self.leaves

    def split(self, start: int, step: int) -> None:
        if start < step < self.end[start]:
            self._link(step, self.end[start])
            self._link(start, step)
            self._set_height(step, self.height(start))

    def lift(self, start: int, height: int) -> None:
        following = self.end[start]
        if self.height(following) == height:
            self._link(start, self.end[following])
            self._set_height(following, NEVER)
        if self.height(self.previous[start]) == height:
            self._link(self.previous[start], self.end[start])
            height = NEVER
        self._set_height(start, height)

    def _link(self, start: int, following: int) -> None:
        self.end[start] = following
        self.previous[following] = start

    def _set_height(self, start: int, height: int) -> None:
        node = self.leaves + start
        while node and self.least_height[node] != height:
            self.least_height[node] = height
            height = min(height, self.least_height[node ^ 1])
            node >>= 1


class Skyline:
    """Places the same blocks in as many orders as are asked for."""

    def __init__(self, blocks: Blocks) -> None:
        self._blocks = blocks
        self._block_at_leaf = _z_order(blocks.lower, blocks.upper)
        self._leaf_of_block = inverse(self._block_at_leaf)

    def fill(self, order: Integers) -> Integers:
        """Each block's offset, where `order` lists the blocks from the most urgent down."""
        ranks, leaves = inverse(order), self._block_at_leaf
        # Step 0 is the left wall.
        lower, upper = self._blocks.lower + 1, self._blocks.upper + 1
        waiting = _Waiting(lower[leaves], upper[leaves], ranks[leaves])
        ledges = _Ledges(self._blocks.steps)
        leaf_of = self._leaf_of_block[order]
        lowers = lower[order]
        uppers = upper[order]
        sizes = self._blocks.size[order]
        offsets = np.empty_like(order)
        while waiting.first_rank[1] != NEVER:
            start = ledges.lowest()
            end = ledges.end[start]
            rank = waiting.first_within(start, end, 1, NEVER)
            if rank == NEVER:
                ledges.lift(start, min(ledges.height(ledges.previous[start]), ledges.height(end)))
                continue
            waiting.remove(leaf_of[rank])
            offsets[rank] = ledges.height(start)
            ledges.split(start, uppers[rank])
            ledges.split(start, lowers[rank])
            ledges.lift(lowers[rank], offsets[rank] + sizes[rank])
        return np.asarray(offsets, np.int64)[ranks]
