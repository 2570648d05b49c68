# cython: annotation_typing=False, boundscheck=False, wraparound=False, initializedcheck=False
"""Finds blocks that share bytes while both are live, in n log n steps."""

import numpy as np

from allocator_core.planning.blocks import Integers


def find_collision(
    lower: Integers, upper: Integers, offsets: Integers, ends: Integers
) -> tuple[int, int] | None:
    """Two colliding blocks, if there are any. Blocks that only touch don't collide."""
    block = _first_intruder(lower, upper, offsets, ends)
    if block is None:
        return None
    collides = (offsets < ends[block]) & (offsets[block] < ends)
    collides &= (lower < upper[block]) & (lower[block] < upper)
    collides[block] = False
    other = int(collides.argmax())
    return min(block, other), max(block, other)


def _first_intruder(
    lower: Integers, upper: Integers, offsets: Integers, ends: Integers
) -> int | None:
    """Sweep through time, counting the live blocks' edges by address in two Fenwick trees."""
    count = len(offsets)
    addresses, places = np.unique(np.concatenate((offsets, ends)), return_inverse=True)
    bottom = places[:count] + 1
    top = places[count:] + 1
    bottoms = np.zeros(len(addresses) + 1, np.int64)
    tops = np.zeros(len(addresses) + 1, np.int64)
    # Within a step, blocks leave before others arrive.
    events = np.concatenate((upper, lower)).argsort(kind="stable")
    for index in range(2 * count):
        arrives = events[index] >= count
        block = events[index] - count if arrives else events[index]
        if arrives and _count_up_to(bottoms, top[block] - 1) > _count_up_to(tops, bottom[block]):
            return int(block)
        _add(bottoms, bottom[block], 1 if arrives else -1)
        _add(tops, top[block], 1 if arrives else -1)
    return None


def _add(tree: Integers, place: int, change: int) -> None:
    while place < len(tree):
        tree[place] += change
        place += place & -place


def _count_up_to(tree: Integers, place: int) -> int:
    total = 0
    while place:
        total += tree[place]
        place &= place - 1
    return total
