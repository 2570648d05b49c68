"""The program behind `exact.py`: reads a problem as JSON, and prints each better plan as a line.

The solver finds a plan of a given size either at once or not for minutes, and a nearby size
or another order of the blocks goes the other way. So many short searches beat one long one.
"""

import itertools
import json
import random
import resource
import sys
import time
from collections.abc import Iterator

from omnimalloc import Allocation
from omnimalloc.allocators.supermalloc import DEFAULT_HEURISTICS, SupermallocAllocator

_MAX_MEMORY = 4 << 30
_TIMELINE = 1 << 20
# With fewer than two threads a heuristic, the solver never aims straight at its lower bound.
_THREADS = 2 * len(DEFAULT_HEURISTICS)


def _attempts() -> Iterator[tuple[float, float]]:
    """Pairs of how much of the gap to the lower bound to close, and the seconds to try for."""
    shares = random.Random(0)
    seconds = 0.25
    while True:
        yield 1.0, 4 * seconds
        for _ in range(6):
            yield from ((shares.uniform(0.05, 0.6), seconds) for _ in range(3))
            yield 1.0, seconds
        seconds *= 2


def _blocks(lifetimes: list[list[int]], attempt: int) -> list[Allocation]:
    """The solver orders blocks by duration, so retries stretch the steps, keeping every overlap."""
    stretch = random.Random(attempt)
    steps = sorted({step for lower, upper, _ in lifetimes for step in (lower, upper)})
    scale = _TIMELINE / (steps[-1] - steps[0])
    moved = {steps[0]: 0}
    for before, step in itertools.pairwise(steps):
        factor = stretch.uniform(0.5, 1.5) if attempt else 1
        moved[step] = moved[before] + max(1, round((step - before) * scale * factor))
    return [
        Allocation(index, size, moved[lower], moved[upper])
        for index, (lower, upper, size) in enumerate(lifetimes)
    ]


def better_plans(
    lifetimes: list[list[int]], lower_bound: int, best: int, deadline: float
) -> Iterator[list[int | None]]:
    for attempt, (share, seconds) in enumerate(_attempts()):
        remaining = deadline - time.monotonic()
        if best == lower_bound or remaining <= 0:
            return
        target = best - max(1, round((best - lower_bound) * share))
        blocks = _blocks(lifetimes, attempt)
        # The solver takes no target, but a lone block of that size makes it the lower bound.
        lone = Allocation(len(blocks), target, 2 * _TIMELINE, 2 * _TIMELINE + 1)
        # A search that runs into the deadline is stopped before it can report.
        solver = SupermallocAllocator(min(seconds, 0.8 * remaining), num_threads=_THREADS)
        result = solver.solve((*blocks, lone))
        if result.peak < best:
            best = result.peak
            offsets = {block.id: block.offset for block in result.allocations}
            yield [offsets[block.id] for block in blocks]
        if result.proved_optimal and result.peak > target:
            return


def main() -> None:
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    memory = min(_MAX_MEMORY, *(_MAX_MEMORY if n == resource.RLIM_INFINITY else n for n in limits))
    resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
    for offsets in better_plans(**json.load(sys.stdin)):
        print(json.dumps(offsets), flush=True)


if __name__ == "__main__":
    main()
