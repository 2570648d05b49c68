"""Checks a launch's global and local sizes."""

import math
import operator
from typing import Any

_MOST_ITEMS = 1 << 48


def work_sizes(global_size: Any, local_size: Any) -> tuple[tuple[int, ...], tuple[int, ...] | None]:
    """Both sizes as tuples of one to three counts, the local one dividing the global one."""
    if local_size is None and type(global_size) is int and 0 <= global_size <= _MOST_ITEMS:
        return (global_size,), None
    items = _counts(global_size, "global_size")
    if local_size is None:
        return items, None
    group = _counts(local_size, "local_size")
    if len(group) != len(items) or not all(group) or any(map(operator.mod, items, group)):
        raise ValueError(f"local_size {group} must divide global_size {items} on every axis")
    return items, group


def _counts(size: Any, name: str) -> tuple[int, ...]:
    try:
        counts = tuple(map(operator.index, size if isinstance(size, (tuple, list)) else (size,)))
    except TypeError:
        raise TypeError(f"{name} must be a whole number or a tuple of them, not {size!r}") from None
    total = math.prod(filter(None, counts))
    if not 1 <= len(counts) <= 3 or min(counts) < 0 or total > _MOST_ITEMS:
        raise ValueError(
            f"{name} must be one to three counts, of 2**48 items at most, not {size!r}"
        )
    return counts
