"""Offset planning: the size of the plans, and the time to make them.

Files under `$ALLOCATOR_CORE_BENCH_DATA/plans/*/` join the generated graphs. One named
`NAME.CAPACITY.csv` is known to fit that many bytes, and is for `run.py plan:exact`.
"""

import os
import timeit
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import omnimalloc

from allocator_core import plan_offsets
from allocator_core.planning.lifetime_csv import read_blocks
from allocator_core.planning.lifetimes import Lifetime
from harness import Row, from_figures, from_samples


def arm_nn_size(lifetimes: list[Lifetime]) -> int:
    """What Arm NN's default, SingleAxisPriorityList, needs.

    From the largest down, a block joins the first bin that is idle throughout its life.
    A bin holds one block at a time, and is as large as its first.
    """
    steps = sorted({step for lower, upper, _ in lifetimes for step in (lower, upper)})
    bit = {step: 1 << index for index, step in enumerate(steps)}
    busy_steps: list[int] = []
    total = 0
    for lower, upper, size in sorted(lifetimes, key=lambda lifetime: -lifetime[2]):
        life = bit[upper] - bit[lower]
        idle = next((index for index, busy in enumerate(busy_steps) if not busy & life), None)
        if idle is None:
            busy_steps.append(life)
            total += size
        else:
            busy_steps[idle] |= life
    return total


def omnimalloc_size(lifetimes: list[Lifetime]) -> int:
    blocks = [
        omnimalloc.Allocation(i, size, lower, upper)
        for i, (lower, upper, size) in enumerate(lifetimes)
    ]
    return omnimalloc.allocate(omnimalloc.Pool(id=0, allocations=tuple(blocks))).size


def generated(count: int) -> dict[str, list[Lifetime]]:
    random = np.random.default_rng(0)
    step = np.arange(count)
    size = 64 * (2 ** random.uniform(0, 16, count)).astype(int)
    brief = step + 1 + random.geometric(0.2, count)
    shapes = {
        "inference": (step, brief),
        "training": (step, np.where(random.random(count) < 0.4, 2 * count - step, brief)),
        "all overlapping": (step, count + random.permutation(count)),
        "random spans": (step, step + random.integers(1, count, count)),
    }
    return {name: np.column_stack((*ends, size)).tolist() for name, ends in shapes.items()}


def greedy_rows(name: str, lifetimes: list[Lifetime]) -> Iterator[Row]:
    plan = plan_offsets(lifetimes)
    bound = plan.lower_bound
    yield from_figures(
        f"size over the lower bound, {name}",
        "Arm NN's default",
        plan.size / bound,
        arm_nn_size(lifetimes) / bound,
        tuned={"omnimalloc": omnimalloc_size(lifetimes) / bound},
        unit="x",
    )
    if len(lifetimes) >= 1000:
        sides = partial(plan_offsets, lifetimes), partial(omnimalloc_size, lifetimes)
        ours, theirs = zip(
            *([timeit.timeit(s, number=1) for s in sides] for _ in range(3)), strict=True
        )
        yield from_samples(f"time, {name}", "omnimalloc", ours, theirs)


def growth_rows() -> Iterator[Row]:
    small, large = generated(20_000), generated(200_000)
    for name in small:
        brief, long = (
            timeit.timeit(partial(plan_offsets, g[name]), number=1) for g in (small, large)
        )
        work = f"time, 200,000 blocks, {name}"
        yield from_figures(work, "10 times 20,000", long, 10 * brief, unit="s")


def files() -> Iterator[tuple[str, list[Lifetime], str]]:
    """Each one's name, its blocks, and the capacity in its name, if any."""
    folder = os.environ.get("ALLOCATOR_CORE_BENCH_DATA")
    for path in sorted(Path(folder).glob("plans/*/*.csv")) if folder else []:
        capacity = path.stem.partition(".")[2]
        lifetimes = list(read_blocks(path).lifetimes.values())
        yield f"{path.parent.name}/{path.stem}", lifetimes, capacity if capacity.isdigit() else ""


def exact_rows() -> Iterator[Row]:
    """Up to ten seconds a file, so `run` leaves these out."""
    for name, lifetimes, capacity in files():
        if capacity:
            size = plan_offsets(lifetimes, strategy="exact").size
            known = {"known to fit": int(capacity)}
            usual = omnimalloc_size(lifetimes)
            yield from_figures(f"exact size, {name}", "omnimalloc", size, usual, tuned=known)


PARTS = {"exact": exact_rows}


def run() -> Iterator[Row | str]:
    yield "Ours is the greedy strategy. Arm NN's is our rendering of it, and so isn't timed."
    for name, lifetimes in generated(3000).items():
        yield from greedy_rows(name, lifetimes)
    for name, lifetimes, capacity in files():
        if not capacity:
            yield from greedy_rows(name, lifetimes)
    yield from growth_rows()
