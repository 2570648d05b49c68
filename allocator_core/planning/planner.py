"""Gives blocks with known lifetimes their offsets in one allocation."""

import dataclasses
import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import SupportsIndex

import numpy as np

from allocator_core.planning import DEFAULT_TIME_LIMIT
from allocator_core.planning.blocks import FREE, Blocks, Integers
from allocator_core.planning.collisions import find_collision
from allocator_core.planning.constraints import Constraints
from allocator_core.planning.exact import exact_offsets, require_solver
from allocator_core.planning.greedy import greedy_offsets
from allocator_core.planning.lifetimes import (
    Lifetime,
    checked_lifetime,
    integer,
    lifetime_table,
    one_for_each,
)

Strategy = str | Callable[[list[Lifetime]], Iterable[SupportsIndex]]

_MAX_TIME_LIMIT = 86_400


@dataclasses.dataclass(frozen=True)
class Plan:
    """Where each block lies. No two blocks share a byte while both are live."""

    offsets: list[int] = dataclasses.field(repr=False)
    """One for each lifetime, in their order."""
    size: int
    """The bytes that the allocation needs."""
    lower_bound: int
    """The most bytes live in one step, or the top of a fixed block. No plan is smaller."""


def plan_offsets(
    lifetimes: Iterable[Iterable[SupportsIndex]],
    alignment: SupportsIndex = 1,
    strategy: Strategy = "greedy",
    *,
    time_limit: float = DEFAULT_TIME_LIMIT,
    alignments: Iterable[SupportsIndex | None] | None = None,
    fixed_offsets: Iterable[SupportsIndex | None] | None = None,
    names: Sequence[str] | None = None,
) -> Plan:
    """Plan blocks given as `(lower, upper, size)`: `size` bytes, live over steps `[lower, upper)`.

    Sizes are rounded up to `alignment`, a power of two, and offsets are multiples of it.
    `strategy` is `"greedy"`, `"exact"`, which searches for at most `time_limit` seconds, or a
    callable that takes the lifetimes, with sizes rounded, and returns an offset for each.
    `alignments` and `fixed_offsets` have an entry for each block, or None: what its offset must be
    a multiple of, and what it must equal. Errors call the blocks by their `names`, if given.
    Every plan is checked, and an invalid one raises `ValueError`.
    """
    alignment = integer(alignment, "alignment")
    if alignment < 1 or alignment & (alignment - 1):
        raise ValueError(f"alignment must be a power of two, not {alignment}")
    check_strategy(strategy, time_limit)
    table = lifetime_table(lifetimes, alignment)
    if strategy == "exact":
        require_solver(len(table))
    if names is not None and len(names) != len(table):
        raise ValueError(f"names has {len(names)} entries for {len(table)} blocks")
    name = "block {}".format if names is None else names.__getitem__
    constraints = Constraints(table[:, 2], alignment, alignments, fixed_offsets, name)
    offsets, is_fixed = np.maximum(constraints.fixed, 0), constraints.fixed != FREE
    # An empty block needs no room and collides with nothing.
    occupied = np.flatnonzero(table[:, 2])
    if overlap := _overlap(table, offsets, occupied[is_fixed[occupied]], name):
        raise ValueError(f"two fixed offsets collide: {overlap}")

    lower_bound = int(offsets.max(initial=0))
    if callable(strategy):
        proposed = strategy([(lower, upper, size) for lower, upper, size in table.tolist()])
        entries = one_for_each(proposed, len(table), "the strategy's list of offsets")
        offsets = np.array([integer(each, "a strategy's offset") for each in entries], np.int64)
    if len(occupied):
        lower, upper, size = table[occupied].T
        # Sums of rounded sizes keep the common alignment without any help.
        own = np.where(constraints.alignment == alignment, 1, constraints.alignment)
        blocks = Blocks(lower, upper, size, own[occupied], constraints.fixed[occupied])
        if strategy == "greedy":
            offsets[occupied] = greedy_offsets(blocks)
        elif strategy == "exact":
            offsets[occupied] = exact_offsets(blocks, table[occupied, :2], time_limit)
        lower_bound = max(lower_bound, blocks.lower_bound)
    constraints.check(offsets)
    if overlap := _overlap(table, offsets, occupied, name):
        raise ValueError(f"the strategy's plan is invalid: {overlap}")
    return Plan(offsets.tolist(), int((offsets + table[:, 2]).max(initial=0)), lower_bound)


class Planner:
    """`plan_offsets` with its options chosen, as a memory group takes it."""

    def __init__(self, alignment: int, strategy: Strategy, time_limit: float) -> None:
        check_strategy(strategy, time_limit)
        self._alignment = alignment
        self._strategy = strategy
        self._time_limit = time_limit

    def checked_steps(self, lower: object, upper: object) -> tuple[int, int]:
        return checked_lifetime(lower, upper, 0)[:2]

    def plan(self, lifetimes: list[Lifetime]) -> Plan:
        return plan_offsets(lifetimes, self._alignment, self._strategy, time_limit=self._time_limit)


def check_strategy(strategy: Strategy, time_limit: float) -> None:
    if not callable(strategy) and strategy not in ("greedy", "exact"):
        error = ValueError if isinstance(strategy, str) else TypeError
        raise error(f"strategy must be 'greedy', 'exact' or a callable, not {strategy!r}")
    if not isinstance(time_limit, numbers.Real):
        raise TypeError(f"the time limit must be a number of seconds, not {time_limit!r}")
    if not 0 < float(time_limit) <= _MAX_TIME_LIMIT:
        raise ValueError(
            f"the time limit must be above 0 and at most {_MAX_TIME_LIMIT:,} s, not {time_limit}"
        )


def _overlap(
    table: Integers, offsets: Integers, among: Integers, name: Callable[[int], str]
) -> str | None:
    """Says which two of these blocks collide, if any do."""
    lower, upper, size = table[among].T
    collision = find_collision(lower, upper, offsets[among], offsets[among] + size)
    return collision and " overlaps ".join(
        f"{name(i)} (steps {table[i, 0]} to {table[i, 1]}, "
        f"bytes {offsets[i]} to {offsets[i] + table[i, 2]})"
        for i in among[list(collision)]
    )
