"""Plans under constraints, by stacking the blocks one at a time.

Each block goes to the lowest offset that it may take above those stacked before it. Stacking a
valid plan's blocks in the order of their offsets moves none up, so some order gives a best plan.
"""

import time

import numpy as np

from allocator_core.planning.blocks import FREE, Blocks, Integers


class Stacker:
    """Both searches keep the best plan so far in `best`, and stop at the deadline."""

    def __init__(self, blocks: Blocks, start: Integers, deadline: float) -> None:
        self.best = start
        self._best_extent = blocks.extent(start)
        self._blocks = blocks
        self._deadline = deadline
        self._free = np.flatnonzero(blocks.fixed == FREE)
        fixed = np.flatnonzero(blocks.fixed != FREE)
        fixed = fixed[np.argsort(blocks.fixed[fixed])]
        self._fixed_lower, self._fixed_upper = blocks.lower[fixed], blocks.upper[fixed]
        self._fixed_bottom = blocks.fixed[fixed]
        self._fixed_top = self._fixed_bottom + blocks.size[fixed]

    def follow(self, sketch: Integers) -> None:
        """Stack in the order of these offsets, which needn't obey the constraints."""
        blocks = self._blocks
        heights, offsets = np.zeros(blocks.steps, np.int64), blocks.fixed.copy()
        for block in self._free[np.argsort(sketch[self._free], kind="stable")]:
            if self._is_over():
                return
            offsets[block] = self._lowest_offset(block, heights)
            heights[self._steps(block)] = offsets[block] + blocks.size[block]
        self._offer(offsets)

    def try_every_order(self) -> None:
        """Branch and bound. It recurses once for each free block."""
        heights = np.zeros(self._blocks.steps, np.int64)
        waiting_bytes = heights.copy()
        for block in self._free.tolist():
            waiting_bytes[self._steps(block)] += self._blocks.size[block]
        self._extend(self._blocks.fixed.copy(), heights, waiting_bytes, (0, -1))

    def _extend(
        self, offsets: Integers, heights: Integers, waiting_bytes: Integers, last: tuple[int, int]
    ) -> None:
        waiting = np.flatnonzero(offsets == FREE).tolist()
        if not waiting:
            self._offer(offsets)
        for offset, block in sorted((self._lowest_offset(each, heights), each) for each in waiting):
            # Orders whose offsets never fall are enough, and nothing later lies below `offset`.
            if (offset, block) < last:
                continue
            bound = (np.maximum(heights, offset) + waiting_bytes).max()
            if bound >= self._best_extent or self._is_over():
                return
            steps, size = self._steps(block), self._blocks.size[block]
            placed, raised, left = offsets.copy(), heights.copy(), waiting_bytes.copy()
            placed[block], raised[steps] = offset, offset + size
            left[steps] -= size
            self._extend(placed, raised, left, (offset, block))

    def _lowest_offset(self, block: int, heights: Integers) -> int:
        steps = self._steps(block)
        size, alignment = int(self._blocks.size[block]), int(self._blocks.alignment[block])
        offset = int(heights[steps].max())
        offset += -offset % alignment
        is_in_the_way = (self._fixed_lower < steps.stop) & (steps.start < self._fixed_upper)
        for fixed in np.flatnonzero(is_in_the_way & (self._fixed_top > offset)):
            if offset + size <= self._fixed_bottom[fixed]:
                break
            offset = max(offset, int(self._fixed_top[fixed]))
            offset += -offset % alignment
        return offset

    def _steps(self, block: int) -> slice:
        return slice(self._blocks.lower[block], self._blocks.upper[block])

    def _offer(self, offsets: Integers) -> None:
        if (extent := self._blocks.extent(offsets)) < self._best_extent:
            self.best, self._best_extent = offsets, extent

    def _is_over(self) -> bool:
        return self._best_extent == self._blocks.lower_bound or time.monotonic() > self._deadline
