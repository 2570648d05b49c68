# cython: annotation_typing=False, boundscheck=False, wraparound=False, initializedcheck=False
"""Fills the address space from the bottom up, in about n log n steps whatever the input's shape.

The skyline is the top of what has been placed, as ledges along the time axis. The lowest ledge
takes the most urgent block that lies within it, or else rises to its lower neighbour. Blocks with
fixed offsets hang above it: it fills the room under one, and then rises to that block's top.
"""

import numpy as np

from allocator_core.planning.blocks import FREE, Blocks, Integers, inverse

NEVER = 2**63 - 1
# No order of the tree suits a search by rank and by size at once, so that search is cut short.
_MOST_VISITS = 512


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

    def __init__(self, lower: Integers, upper: Integers, rank: Integers, size: Integers) -> None:
        self.leaves = 1 << max(len(lower) - 1, 0).bit_length()
        trees = np.full((4, 2 * self.leaves), [[-1], [NEVER], [NEVER], [NEVER]], np.int64)
        trees[:, self.leaves : self.leaves + len(lower)] = lower, upper, rank, size
        self.latest_lower, self.earliest_upper, self.first_rank, self.least_size = trees
        self.visits_left = 0
        for node in range(self.leaves - 1, 0, -1):
            self._sum_up(node)

    def _sum_up(self, node: int) -> None:
        left = 2 * node
        self.latest_lower[node] = max(self.latest_lower[left], self.latest_lower[left + 1])
        self.earliest_upper[node] = min(self.earliest_upper[left], self.earliest_upper[left + 1])
        self.first_rank[node] = min(self.first_rank[left], self.first_rank[left + 1])
        self.least_size[node] = min(self.least_size[left], self.least_size[left + 1])

    def remove(self, leaf: int) -> None:
        node = self.leaves + leaf
        self.latest_lower[node] = -1
        self.earliest_upper[node] = self.first_rank[node] = self.least_size[node] = NEVER
        while node > 1:
            node >>= 1
            self._sum_up(node)

    def first_within(self, start: int, end: int) -> int:
        """The least rank of a block within steps `[start, end)`, or `NEVER`."""
        self.visits_left = NEVER
        return self.search(start, end, NEVER, 1, NEVER)

    def search(self, start: int, end: int, room: int, node: int, best: int) -> int:
        """The same under `node` and below `best`, for at most `room` bytes and `visits_left`."""
        rank: int = self.first_rank[node]
        if rank >= best or self.latest_lower[node] < start or self.earliest_upper[node] > end:
            return best
        if self.least_size[node] > room or self.visits_left == 0:
            return best
        if node >= self.leaves:
            return rank
        self.visits_left -= 1
        child = 2 * node + (self.first_rank[2 * node + 1] < self.first_rank[2 * node])
        return self.search(start, end, room, child ^ 1, self.search(start, end, room, child, best))


class _Obstacles:
    """The blocks with fixed offsets that the skyline has yet to pass, ranked from the lowest up."""

    def __init__(self, lower: Integers, upper: Integers, bottom: Integers, size: Integers) -> None:
        order = np.argsort(bottom, kind="stable")
        lower, upper, bottom, size = lower[order], upper[order], bottom[order], size[order]
        self.lower, self.upper, self.bottom, self.top = lower, upper, bottom, bottom + size
        ranks = _z_order(lower, upper)
        # With its ends swapped, a block lies within a span exactly if it overlaps that span.
        self.tree = _Waiting(upper[ranks], lower[ranks], ranks, size[ranks])
        self.leaf_of = inverse(ranks)

    def lowest_over(self, start: int, end: int, floor: int) -> int:
        """The first in steps `[start, end)` that reaches above `floor`, which must never fall."""
        while True:
            rank = self.tree.first_within(start + 1, end - 1)
            if rank == NEVER or self.top[rank] > floor:
                return rank
            self.tree.remove(self.leaf_of[rank])

    def ceiling(self, start: int, end: int, floor: int) -> int:
        rank = self.lowest_over(start, end, floor)
        bottom: int = NEVER if rank == NEVER else self.bottom[rank]
        return bottom


def _round_up(offset: int, alignment: int) -> int:
    return offset if alignment == 1 else offset + -offset % alignment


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

    def lower_neighbour(self, start: int) -> int:
        return min(self.height(self.previous[start]), self.height(self.end[start]))

    def lift_part(self, start: int, lower: int, upper: int, height: int) -> None:
        """Lift what lies in steps `[lower, upper)` of one ledge."""
        self.split(start, upper)
        self.split(start, lower)
        self.lift(max(start, lower), height)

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
        free = np.flatnonzero(blocks.fixed == FREE)
        self._block_at_leaf = free[_z_order(blocks.lower[free], blocks.upper[free])]
        self._leaf_of_block = np.zeros_like(blocks.size)
        self._leaf_of_block[self._block_at_leaf] = np.arange(len(free))

    def fill(self, order: Integers) -> Integers:
        """Each block's offset, where `order` lists the blocks from the most urgent down."""
        blocks, ranks, leaves = self._blocks, inverse(order), self._block_at_leaf
        # Step 0 is the left wall.
        lower, upper = blocks.lower + 1, blocks.upper + 1
        waiting = _Waiting(lower[leaves], upper[leaves], ranks[leaves], blocks.size[leaves])
        fixed = blocks.fixed != FREE
        obstacles = _Obstacles(lower[fixed], upper[fixed], blocks.fixed[fixed], blocks.size[fixed])
        ledges = _Ledges(blocks.steps)
        leaf_of = self._leaf_of_block[order]
        lowers = lower[order]
        uppers = upper[order]
        sizes = blocks.size[order]
        alignments = blocks.alignment[order]
        offsets = blocks.fixed[order]
        while waiting.first_rank[1] != NEVER:
            start = ledges.lowest()
            end, floor = ledges.end[start], ledges.height(start)
            rank = waiting.first_within(start, end)
            if rank == NEVER:
                ledges.lift(start, ledges.lower_neighbour(start))
                continue
            top = _round_up(floor, alignments[rank]) + sizes[rank]
            if top > obstacles.ceiling(lowers[rank], uppers[rank], floor):
                obstacle = obstacles.lowest_over(start, end, floor)
                ceiling = obstacles.bottom[obstacle]
                rank = _filler(waiting, start, end, floor, ceiling, sizes, alignments)
                if rank == NEVER:
                    _rise_under(ledges, start, obstacles, obstacle)
                    continue
            waiting.remove(leaf_of[rank])
            offsets[rank] = _round_up(floor, alignments[rank])
            ledges.lift_part(start, lowers[rank], uppers[rank], offsets[rank] + sizes[rank])
        return np.asarray(offsets, np.int64)[ranks]


def _filler(
    waiting: _Waiting,
    start: int,
    end: int,
    floor: int,
    ceiling: int,
    sizes: Integers,
    alignments: Integers,
) -> int:
    """The rank of a block that fits between a ledge and the ceiling over it, or `NEVER`."""
    waiting.visits_left = _MOST_VISITS
    room = ceiling - floor
    while True:
        rank = waiting.search(start, end, room, 1, NEVER)
        if rank == NEVER or _round_up(floor, alignments[rank]) + sizes[rank] <= ceiling:
            return rank
        room = sizes[rank] - 1


def _rise_under(ledges: _Ledges, start: int, obstacles: _Obstacles, rank: int) -> None:
    """Nothing fits here. Joined with a neighbour the ledge may take more, if that leaves room."""
    neighbour = ledges.lower_neighbour(start)
    if neighbour < obstacles.bottom[rank]:
        ledges.lift(start, neighbour)
    else:
        ledges.lift_part(start, obstacles.lower[rank], obstacles.upper[rank], obstacles.top[rank])
