"""Checks the lifetimes that a caller gives, and puts them in a table."""

import itertools
import operator
import reprlib
from collections.abc import Iterable, Mapping, Set
from typing import SupportsIndex

import numpy as np

from allocator_core.planning.blocks import Integers

Lifetime = tuple[int, int, int]

MAX_BLOCKS = 1_000_000
# Any two values below this add up within 64 bits.
MAX_VALUE = 2**62


def checked_lifetime(lower: object, upper: object, size: object) -> Lifetime:
    """The three as plain integers, or an error that says which is wrong."""
    lower, upper, size = integer(lower, "lower"), integer(upper, "upper"), integer(size, "size")
    if upper <= lower:
        raise ValueError(
            f"upper ({upper}) must be above lower ({lower}): "
            "a block is live from step lower up to, but not including, step upper"
        )
    if size < 0:
        raise ValueError(f"size must not be negative, not {size}")
    return lower, upper, size


def integer(value: object, name: str) -> int:
    try:
        number = operator.index(value)  # type: ignore[arg-type]
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {reprlib.repr(value)}") from None
    if not -MAX_VALUE < number < MAX_VALUE:
        raise ValueError(f"{name} is out of range: its magnitude must be below 2**62")
    return number


def one_for_each(values: object, count: int, what: str) -> list[object]:
    """The entries of `what`, a list that goes with `count` blocks."""
    if not isinstance(values, Iterable) or isinstance(values, Mapping | Set):
        raise TypeError(f"{what} must list an entry for each block, not {reprlib.repr(values)}")
    entries = list(itertools.islice(values, count + 1))
    if len(entries) != count:
        amount = "few" if len(entries) < count else "many"
        raise ValueError(f"{what} has too {amount} entries for {count} blocks")
    return entries


def lifetime_table(lifetimes: Iterable[Iterable[SupportsIndex]], alignment: int) -> Integers:
    """A row for each block, with its size rounded up."""
    if not isinstance(lifetimes, Iterable):
        raise TypeError(f"lifetimes must hold (lower, upper, size), not {reprlib.repr(lifetimes)}")
    if isinstance(lifetimes, np.ndarray):
        lifetimes = lifetimes[: MAX_BLOCKS + 1].tolist()
    given = list(itertools.islice(lifetimes, MAX_BLOCKS + 1))
    if len(given) > MAX_BLOCKS:
        raise ValueError(f"a plan takes at most {MAX_BLOCKS:,} blocks")
    table = np.array([_row(*numbered) for numbered in enumerate(given)], np.int64).reshape(-1, 3)
    table[:, 2] += -table[:, 2] % alignment
    if sum(table[:, 2].tolist()) >= MAX_VALUE:
        raise ValueError("the sizes must add up to less than 2**62 bytes")
    return table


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
