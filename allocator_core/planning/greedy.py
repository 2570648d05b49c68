"""The default strategy: fill the skyline in several orders, then mend the best of them."""

from collections.abc import Iterator

import numpy as np

from allocator_core.planning.blocks import Blocks, Integers, inverse
from allocator_core.planning.skyline import Skyline

# Mending is bounded by work, not by the clock, so that an input always gives the same plan.
_MENDING_ROUNDS = 100
_MENDING_PLACEMENTS = 200_000
_NEGLIGIBLE_EXCESS = 1e-4


def greedy_offsets(blocks: Blocks) -> Integers:
    skyline = Skyline(blocks)
    tried = []
    for order in _orders(blocks):
        offsets = skyline.fill(order)
        if blocks.extent(offsets) == blocks.lower_bound:
            return offsets
        tried.append((order, offsets))
    order, offsets = min(tried, key=lambda attempt: blocks.extent(attempt[1]))

    best = offsets
    random = np.random.default_rng(0)
    for _ in range(min(_MENDING_ROUNDS, _MENDING_PLACEMENTS // len(order))):
        if blocks.extent(best) - blocks.lower_bound <= blocks.lower_bound * _NEGLIGIBLE_EXCESS:
            break
        # The blocks that stick out furthest move up the queue.
        too_high = offsets + blocks.size > (blocks.lower_bound + blocks.extent(best)) // 2
        ranks = inverse(order).astype(np.float64)
        ranks[too_high] = ranks[too_high] * random.random(too_high.sum()) - 0.5
        order = np.argsort(ranks, kind="stable")
        offsets = skyline.fill(order)
        best = min(best, offsets, key=blocks.extent)
    return best


def _orders(blocks: Blocks) -> Iterator[Integers]:
    """Each order suits another shape of graph. `lexsort` takes its main key last."""
    size, length = blocks.size, blocks.upper - blocks.lower
    yield np.argsort(-length.astype(np.float64) * size, kind="stable")
    yield np.lexsort((-size, -length))
    pressure = _most_live_bytes(blocks)
    yield np.lexsort((-size, -pressure))
    yield np.lexsort((-size, -length, -pressure))
    yield np.lexsort((-length, -size))
    yield np.lexsort((-blocks.upper, blocks.lower))
    yield np.lexsort((blocks.lower, -blocks.upper))
    if blocks.alignment.max() > 1:
        # Strict alignments first, and of those the blocks that end on one, leave the fewest holes.
        yield np.lexsort((-size, -length, -size % blocks.alignment, -blocks.alignment))
        yield np.lexsort((-size, -blocks.alignment, -length))


def _most_live_bytes(blocks: Blocks) -> Integers:
    """The peak of the live bytes over each block's lifetime."""
    length = blocks.upper - blocks.lower
    peaks = np.empty_like(length)
    window_peak, width = blocks.live_bytes, 1
    while width <= length.max():
        # Two windows of this width, one from each end, cover these lifetimes.
        covered = (width <= length) & (length < 2 * width)
        first, last = blocks.lower[covered], blocks.upper[covered] - width
        peaks[covered] = np.maximum(window_peak[first], window_peak[last])
        window_peak = np.maximum(window_peak[:-width], window_peak[width:])
        width *= 2
    return peaks
