"""Integer codes that stand for real values: `value = (code - zero_point) * scale`."""

import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from allocator_core.system.arguments import whole_number
from allocator_core.tensors.data_types import DataType
from allocator_core.tensors.geometry import Extents

Scale: TypeAlias = float | tuple[float, ...]

_SYMMETRIC = (DataType.QSymmS8, DataType.QSymmS16)
_QUANTISABLE = (*_SYMMETRIC, DataType.QAsymmU8, DataType.QAsymmS8, DataType.Signed32)
_PIECE = 1 << 15
# Adding a whole half would carry 0.49999997 up to 1.
_JUST_UNDER_HALF = np.nextafter(np.float32(0.5), np.float32(0)).view(np.uint32)
_SIGN_BIT = np.uint32(1 << 31)


def checked_quantisation(
    shape: Extents, data_type: DataType | None, scale: Any, zero_point: Any, axis: Any
) -> tuple[Scale | None, int, int | None]:
    """The scale, rounded to float32, the zero point, and the axis counted from the outermost."""
    zero_point = whole_number(zero_point, "zero_point")
    if scale is None:
        if zero_point or axis is not None:
            raise ValueError("zero_point and scale_axis need a scale")
        return None, 0, None
    if data_type is None or data_type not in _QUANTISABLE:
        names = ", ".join(member.name for member in _QUANTISABLE)
        raise ValueError(f"a scale needs one of the types {names}")
    if zero_point and data_type in _SYMMETRIC:
        raise ValueError(f"{data_type.name} is symmetric: zero_point must be 0, not {zero_point}")
    codes = np.iinfo(data_type.dtype)
    if not codes.min <= zero_point <= codes.max:
        raise ValueError(
            f"zero_point {zero_point} is outside {data_type.name}'s {codes.min} to {codes.max}"
        )
    scales = _checked_scales(scale)
    if axis is None:
        if scales.size != 1:
            raise ValueError(f"{scales.size} scales need scale_axis=, the axis that they run along")
        return scales.item(), zero_point, None
    axis = np.lib.array_utils.normalize_axis_index(
        whole_number(axis, "scale_axis"), len(shape), "scale_axis"
    )
    if scales.size != shape[axis]:
        raise ValueError(f"axis {axis} needs {shape[axis]} scales, not {scales.size}")
    return tuple(scales.ravel().tolist()), zero_point, axis


def _checked_scales(scale: Any) -> NDArray[np.float32]:
    given = np.asarray(scale)
    if given.dtype.kind not in "fiu" or given.ndim > 1:
        raise TypeError(f"scale must be a number or a flat sequence of numbers, not {scale!r}")
    with np.errstate(over="ignore", under="ignore"):
        scales = given.astype(np.float32)
    usable = np.isfinite(scales) & (scales > 0)
    if not usable.all():
        raise ValueError(f"a scale must be positive and finite in float32, not {given[~usable][0]}")
    return scales


def quantise(
    values: NDArray[Any], dtype: np.dtype[Any], scale: Scale, zero_point: int, axis: int | None
) -> NDArray[Any]:
    """Divide in float32, round half away from zero, add the zero point and clamp."""
    codes = np.empty(values.shape, dtype)
    limits = np.iinfo(dtype)
    # float32 can't count to the ends of int32.
    exact = np.float64 if dtype.itemsize > 2 else np.float32
    lowest, highest = exact(limits.min), exact(limits.max)
    # Working on pieces that fit the cache is faster, and needs no full-size floats.
    with np.errstate(all="ignore"):
        for piece, scales, piece_codes in np.nditer(
            [values, _along(scale, axis, values.ndim), codes],
            ["external_loop", "buffered", "zerosize_ok"],
            [["readonly"], ["readonly"], ["writeonly"]],
            [np.float32, np.float32, dtype],
            casting="unsafe",
            buffersize=_PIECE,
        ):
            steps = piece / scales
            if math.isnan(steps.min()):
                index = tuple(np.argwhere(np.isnan(values))[0].tolist())
                raise ValueError(f"the value at {index} is NaN, which has no quantised code")
            # `np.copysign` would take as long as all the other steps together.
            steps += (steps.view(np.uint32) & _SIGN_BIT | _JUST_UNDER_HALF).view(np.float32)
            steps = np.trunc(steps, out=steps).astype(exact, copy=False)
            steps += zero_point
            piece_codes[...] = steps.clip(lowest, highest, out=steps)
    return codes


def dequantise(
    codes: NDArray[Any], scale: Scale, zero_point: int, axis: int | None
) -> NDArray[np.float32]:
    """The float32 values that `codes` stand for."""
    values = np.empty(codes.shape, np.float32)
    np.subtract(codes, zero_point, out=values, dtype=np.promote_types(codes.dtype, np.float32))
    values *= _along(scale, axis, codes.ndim)
    return values


def _along(scale: Scale, axis: int | None, rank: int) -> NDArray[np.float32]:
    """The scales, shaped to broadcast over a tensor."""
    scales = np.asarray(scale, np.float32)
    return scales if axis is None else scales.reshape((len(scales),) + (1,) * (rank - axis - 1))
