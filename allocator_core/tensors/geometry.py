"""Checks and arithmetic for shapes, byte strides and padding."""

import operator
import sys
from collections.abc import Sequence
from typing import Any, SupportsIndex, TypeAlias

import numpy as np

from allocator_core.system.arguments import whole_number

ShapeLike: TypeAlias = SupportsIndex | Sequence[SupportsIndex]
Extents: TypeAlias = tuple[int, ...]
Padding: TypeAlias = tuple[Extents, Extents]

NO_PADDING: Padding = ((0, 0), (0, 0))
_MAX_RANK = 64  # NumPy's limit


def extents(values: Any, name: str) -> Extents:
    """One non-negative int for each axis. A lone number stands for one axis."""
    if not (isinstance(values, (tuple, list, range)) or getattr(values, "ndim", None)):
        values = (values,)
    if len(values) > _MAX_RANK:
        raise ValueError(f"{name} has {len(values)} axes, and the most is {_MAX_RANK}")
    checked = []
    for axis, value in enumerate(values):
        if type(value) is not int:
            value = whole_number(value, f"{name} on axis {axis}")
        if value < 0:
            raise ValueError(f"{name} on axis {axis} is negative: {value}")
        if value > sys.maxsize:
            raise ValueError(f"{name} on axis {axis} is too large for this machine to address")
        checked.append(value)
    return tuple(checked)


def checked_padding(padding: Any, shape: Extents) -> Padding:
    """`padding` as `((top, bottom), (left, right))`."""
    try:
        (top, bottom), (left, right) = padding
    except (TypeError, ValueError):
        raise ValueError(
            f"padding must be ((top, bottom), (left, right)), not {padding!r}"
        ) from None
    amounts = [whole_number(amount, "padding") for amount in (top, bottom, left, right)]
    if min(amounts) < 0:
        raise ValueError(f"padding is negative: {padding!r}")
    if any(amounts) and len(shape) < 2:
        raise ValueError(f"padding lies on the two innermost axes, which shape {shape} lacks")
    return tuple(amounts[:2]), tuple(amounts[2:])


def packed_strides(shape: Extents, itemsize: int) -> tuple[Extents, int]:
    """The strides of C order, and the bytes in all."""
    strides = []
    step = itemsize
    for extent in reversed(shape):
        strides.append(step)
        step *= extent or 1
    check_addressable(shape, step)
    return tuple(reversed(strides)), 0 if 0 in shape else step


def checked_strides(given: Any, shape: Extents, dtype: np.dtype[Any]) -> Extents:
    """Byte strides under which every element is aligned and has bytes of its own."""
    strides = extents(given, "strides")
    if len(strides) != len(shape):
        raise ValueError(f"strides {strides} must have one entry for each axis of shape {shape}")
    reach = dtype.itemsize
    for axis in sorted(range(len(shape)), key=strides.__getitem__):
        if shape[axis] < 2:
            continue
        if strides[axis] % dtype.alignment:
            raise ValueError(
                f"the stride of axis {axis} is {strides[axis]}, which misaligns {dtype}: "
                f"strides are in bytes, and must be multiples of {dtype.alignment}"
            )
        if strides[axis] < reach and 0 not in shape:
            raise ValueError(
                f"the stride of axis {axis} is {strides[axis]}, so its steps overlap: "
                f"strides are in bytes, and each step covers {reach}"
            )
        reach += strides[axis] * (shape[axis] - 1)
    check_addressable(shape, reach)
    return strides


def check_addressable(shape: Extents, nbytes: int) -> None:
    if nbytes > sys.maxsize:
        raise ValueError(f"a tensor of shape {shape} is too large for this machine to address")


def span_of(shape: Extents, strides: Extents, itemsize: int) -> int:
    """Bytes from the start of the first element to the end of the last."""
    if 0 in shape:
        return 0
    return itemsize + sum(map(operator.mul, shape, strides)) - sum(strides)
