"""Finds blocks that share bytes while both are live."""

import numpy as np

from allocator_core.planning.blocks import Integers


def find_collision(
    lower: Integers, upper: Integers, offsets: Integers, ends: Integers
) -> tuple[int, int] | None:
    """Two colliding blocks, if there are any. Blocks that only touch don't collide.

    This climbs a segment tree over the steps, in which a lifetime fills at most two nodes of each
    level. Two blocks are live together exactly if one starts within a node that the other fills.
    """
    starts = np.unique(lower)
    first, last = np.searchsorted(starts, lower), np.searchsorted(starts, upper)
    addresses, ranks = np.unique(np.concatenate((offsets, ends)), return_inverse=True)
    bottom, top = np.split(ranks, 2)
    # With the nodes' addresses laid end to end, one search serves a whole level.
    width, home = len(addresses), first
    while (unfinished := first < last).any():
        left, right = (np.flatnonzero(unfinished & (end & 1 == 1)) for end in (first, last))
        fillers = np.concatenate((left, right))
        bottoms = np.concatenate((first[left], last[right] - 1)) * width + bottom[fillers]
        order = bottoms.argsort()
        fillers, bottoms = fillers[order], bottoms[order]
        tops = bottoms + (top - bottom)[fillers]
        for place in np.flatnonzero(bottoms[1:] < tops[:-1])[:1]:
            return _pair(fillers[place], fillers[place + 1])
        # The fillers lie apart, so a block that meets any meets the last one below its top.
        below = np.searchsorted(bottoms, home * width + top) - 1
        blocks = np.flatnonzero(below >= 0)
        blocks = blocks[tops[below[blocks]] > (home * width + bottom)[blocks]]
        for block in blocks[fillers[below[blocks]] != blocks][:1]:
            return _pair(block, fillers[below[block]])
        first, last, home = (first + 1) >> 1, last >> 1, home >> 1
    return None


def _pair(one: int, other: int) -> tuple[int, int]:
    return int(min(one, other)), int(max(one, other))
