"""Checks on the numbers that callers pass."""

import operator
from typing import Any

MAX_ALIGNMENT = 1 << 30


def whole_number(value: Any, name: str) -> int:
    """`value` as an int. A bool or a float is a slip, even where it equals one."""
    # NumPy's bool has the same name, and this module mustn't load NumPy.
    if type(value).__name__ != "bool":
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise TypeError(f"{name} must be an integer, not {value!r}")


def byte_count(value: Any, name: str) -> int:
    count = value if type(value) is int else whole_number(value, name)
    if count < 0:
        raise ValueError(f"{name} can't be negative, and is {count}")
    return count


def checked_alignment(value: Any) -> int:
    alignment = byte_count(value, "alignment")
    if alignment & (alignment - 1) or alignment > MAX_ALIGNMENT:
        raise ValueError(f"alignment must be 0 or a power of two up to 1 GiB, not {alignment}")
    return alignment
