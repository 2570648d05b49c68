"""Gives blocks with known lifetimes their offsets in one allocation."""

import array
import dataclasses
import itertools
import numbers
import operator
import reprlib
from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any, SupportsIndex

import numpy as np

from allocator_core.planning import DEFAULT_TIME_LIMIT
from allocator_core.planning.blocks import Blocks, Integers
from allocator_core.planning.collisions import find_collision
from allocator_core.planning.exact import exact_offsets, require_solver
from allocator_core.planning.greedy import greedy_offsets

Lifetime = tuple[int, int, int]
Strategy = str | Callable[[list[Lifetime]], Iterable[SupportsIndex]]

MAX_BLOCKS = 1_000_000
_MAX_TIME_LIMIT = 86_400
# Any two values below this add up within 64 bits.
_MAX_VALUE = 2**62


@dataclasses.dataclass(frozen=True)
class Plan:
    """Where each block lies. No two blocks share a byte while both are live."""

    offsets: list[int] = dataclasses.field(repr=False)
    """One for each lifetime, in their order."""
    size: int
    """The bytes that the allocation needs."""
    lower_bound: int
    """The most bytes that are live in one step. No plan is smaller."""


def plan_offsets(
    lifetimes: Iterable[Iterable[SupportsIndex]],
    alignment: SupportsIndex = 1,
    strategy: Strategy = "greedy",
    *,
    time_limit: float = DEFAULT_TIME_LIMIT,
) -> Plan:
    """Plan blocks given as `(lower, upper, size)`: `size` bytes, live over steps `[lower, upper)`.

    Sizes are rounded up to `alignment`, a power of two, and offsets are multiples of it.
    `strategy` is `"greedy"`, `"exact"`, which searches for at most `time_limit` seconds, or a
    callable that takes the lifetimes, with sizes rounded, and returns an offset for each.
    Every plan is checked, and an invalid one raises `ValueError`.
    """
    alignment = _integer(alignment, "alignment")
    if alignment < 1 or alignment & (alignment - 1):
        raise ValueError(f"alignment must be a power of two, not {alignment}")
    check_strategy(strategy, time_limit)
    table = _table(lifetimes, alignment)
    if strategy == "exact":
        require_solver(len(table))

    offsets = np.zeros(len(table), np.int64)
    if callable(strategy):
        proposed = strategy([(lower, upper, size) for lower, upper, size in table.tolist()])
        offsets = _proposed_offsets(proposed, len(table), alignment)
    # An empty block needs no room and collides with nothing.
    occupied = np.flatnonzero(table[:, 2])
    lower_bound = 0
    if len(occupied):
        blocks = Blocks(*table[occupied].T)
        if strategy == "greedy":
            offsets[occupied] = greedy_offsets(blocks)
        elif strategy == "exact":
            offsets[occupied] = exact_offsets(blocks, table[occupied, :2], time_limit)
        if collision := find_collision(blocks, offsets[occupied]):
            first, second = (
                f"block {i} (steps {table[i, 0]} to {table[i, 1]}, "
                f"bytes {offsets[i]} to {offsets[i] + table[i, 2]})"
                for i in occupied[list(collision)]
            )
            raise ValueError(f"the strategy's plan is invalid: {first} overlaps {second}")
        lower_bound = blocks.lower_bound
    size = int((offsets + table[:, 2]).max(initial=0))
    return Plan(offsets.tolist(), size, lower_bound)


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


def checked_lifetime(lower: object, upper: object, size: object) -> Lifetime:
    """The three as plain integers, or an error that says which is wrong."""
    lower, upper, size = _integer(lower, "lower"), _integer(upper, "upper"), _integer(size, "size")
    if upper <= lower:
        raise ValueError(
            f"upper ({upper}) must be above lower ({lower}): "
            "a block is live from step lower up to, but not including, step upper"
        )
    if size < 0:
        raise ValueError(f"size must not be negative, not {size}")
    return lower, upper, size


def _integer(value: object, name: str) -> int:
    try:
        number = operator.index(value)  # type: ignore[arg-type]
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {reprlib.repr(value)}") from None
    if not -_MAX_VALUE < number < _MAX_VALUE:
        raise ValueError(f"{name} is out of range: its magnitude must be below 2**62")
    return number


def _table(lifetimes: Iterable[Iterable[SupportsIndex]], alignment: int) -> Integers:
    """A row for each block, with its size rounded up."""
    if not isinstance(lifetimes, Iterable):
        raise TypeError(f"lifetimes must hold (lower, upper, size), not {reprlib.repr(lifetimes)}")
    if isinstance(lifetimes, np.ndarray):
        lifetimes = lifetimes[: MAX_BLOCKS + 1].tolist()
    given = list(itertools.islice(lifetimes, MAX_BLOCKS + 1))
    if len(given) > MAX_BLOCKS:
        raise ValueError(f"a plan takes at most {MAX_BLOCKS:,} blocks")
    table = _sound_table(given)
    if table is None:
        table = np.array([_row(*numbered) for numbered in enumerate(given)], np.int64).reshape(
            -1, 3
        )
    table[:, 2] += -table[:, 2] % alignment
    if sum(table[:, 2].tolist()) >= _MAX_VALUE:
        raise ValueError("the sizes must add up to less than 2**62 bytes")
    return table


def _sound_table(lifetimes: list[Any]) -> Integers | None:
    """The quick way to a table, for input with no fault to name."""
    try:
        if set(map(len, lifetimes)) != {3}:
            return None
        values = array.array("q", list(itertools.chain.from_iterable(lifetimes)))
    except (TypeError, OverflowError):
        return None
    table = np.array(values, np.int64).reshape(-1, 3)
    lower, upper, size = table.T
    in_range = table.min() > -_MAX_VALUE and table.max() < _MAX_VALUE
    return table if in_range and (lower < upper).all() and size.min() >= 0 else None


def _row(index: int, lifetime: Iterable[object]) -> Lifetime:
    try:
        lower, upper, size = lifetime
    except (TypeError, ValueError) as error:
        raise type(error)(
            f"lifetimes[{index}] must be (lower, upper, size), not {reprlib.repr(lifetime)}"
        ) from None
    try:
        return checked_lifetime(lower, upper, size)
    except (TypeError, ValueError) as error:
        raise type(error)(f"lifetimes[{index}]: {error}") from None


def _proposed_offsets(proposed: object, count: int, alignment: int) -> Integers:
    if not isinstance(proposed, Iterable) or isinstance(proposed, Mapping | Set):
        raise TypeError(f"a strategy must return a list of offsets, not {reprlib.repr(proposed)}")
    offsets = [
        _integer(offset, "each offset from the strategy")
        for offset in itertools.islice(proposed, count + 1)
    ]
    if len(offsets) != count:
        amount = "few" if len(offsets) < count else "many"
        raise ValueError(f"the strategy returned too {amount} offsets for {count} blocks")
    for index, offset in enumerate(offsets):
        if offset < 0 or offset % alignment:
            fault = "negative" if offset < 0 else f"not a multiple of {alignment}"
            raise ValueError(f"the strategy's offset {offset} for block {index} is {fault}")
    return np.array(offsets, np.int64)
