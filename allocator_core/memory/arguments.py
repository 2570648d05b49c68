"""Checks on the numbers that callers pass."""

import operator
from typing import Any

MAX_ALIGNMENT = 1 << 30


def byte_count(value: Any, name: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number of bytes, not {value!r}")
    count = operator.index(value)
    if count < 0:
        raise ValueError(f"{name} can't be negative, and is {count}")
    return count


def checked_alignment(value: Any) -> int:
    alignment = byte_count(value, "alignment")
    if alignment & (alignment - 1) or alignment > MAX_ALIGNMENT:
        raise ValueError(f"alignment must be 0 or a power of two up to 1 GiB, not {alignment}")
    return alignment
