"""Decides which values may be written into a tensor, before any of them is."""

import functools
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from allocator_core.regions import dlpack
from allocator_core.tensors.info import TensorInfo
from allocator_core.tensors.quantisation import quantise

_is_float = np.frompyfunc(lambda value: isinstance(value, (float, np.floating)), 1, 1)


def storable(values: ArrayLike, info: TensorInfo) -> NDArray[Any]:
    """`values` as an array that can be assigned to the tensor's elements with no further change."""
    array = _as_array(values)
    if array.shape != info.shape:
        raise ValueError(f"cannot copy shape {array.shape} into a tensor of shape {info.shape}")
    # Only a subclass can be masked, and the look costs an import of numpy.ma.
    if array is not values and isinstance(values, np.ndarray) and np.ma.is_masked(values):
        raise ValueError("a tensor has no mask: give masked elements a value with .filled()")
    if info.scale is not None:
        if array.dtype.type is info.dtype.type:
            return array
        if _kind(array.dtype) != "f":
            raise TypeError(
                f"a quantised tensor takes floats as real values or {info.dtype} as codes, "
                f"and {array.dtype} could be either: convert it with .astype()"
            )
        return quantise(array, info.dtype, info.scale, info.zero_point, info.scale_axis)
    untyped = type(values) in (list, tuple, range, int, float)
    if untyped and _kind(array.dtype) in "biuf" and _kind(info.dtype) in "biufc":
        return _exactly(values, array, info.dtype)
    if not _is_lossless(array.dtype, info.dtype):
        advice = ", or give the TensorInfo a scale" if _could_quantise(array, info) else ""
        raise TypeError(
            f"a tensor of {info.dtype} can't hold every {array.dtype} value: "
            f"convert the array with .astype() first{advice}"
        )
    return array


def has_same_codes(first: TensorInfo, second: TensorInfo) -> bool:
    names = "dtype", "scale", "zero_point", "scale_axis"
    return all(getattr(first, name) == getattr(second, name) for name in names)


def _as_array(values: ArrayLike) -> NDArray[Any]:
    try:
        return np.asarray(values)
    except TypeError:
        # PyTorch gives NumPy none of its types that NumPy lacks, such as bfloat16.
        if not hasattr(values, "__dlpack_device__"):
            raise
        if values.__dlpack_device__()[0] not in dlpack.HOST_DEVICE_TYPES:
            raise
        return dlpack.array_from(values)


def _kind(dtype: np.dtype[Any]) -> str:
    """NumPy's letter for the kind of type, under which `ml_dtypes`' floats pass for raw bytes."""
    return "f" if dtype.type.__name__.startswith(("bfloat16", "float8_")) else dtype.kind


def _could_quantise(array: NDArray[Any], info: TensorInfo) -> bool:
    return (
        _kind(array.dtype) == "f" and info.data_type is not None and info.data_type.name[0] == "Q"
    )


@functools.lru_cache
def _is_lossless(source: np.dtype[Any], target: np.dtype[Any]) -> bool:
    kinds = _kind(source), _kind(target)
    # NumPy calls these casts safe, though they round: an integer needs a wider float.
    if kinds[0] in "iu" and kinds[1] in "fc":
        width = target.itemsize // 2 if kinds[1] == "c" else target.itemsize
        return source.itemsize < width
    if kinds == ("f", "f") and source.itemsize == 1:  # Few enough values to try them all.
        every = np.arange(256, dtype=np.uint8).view(source)
        with np.errstate(all="ignore"):
            kept = every.astype(np.float64).astype(target).astype(np.float64)
            return np.array_equal(every.astype(np.float64), kept, equal_nan=True)
    # Its other safe casts turn numbers into text, overflow dates and match fields by position.
    alike = set(kinds) <= set("biufc") or kinds in (("S", "S"), ("U", "U"))
    return bool(np.can_cast(source, target, "safe" if alike else "equiv"))


def _exactly(values: ArrayLike, array: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Python's numbers have no width, so they are judged by value. A float may be rounded."""
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
    # As objects, since a large int among floats was already rounded in `array`.
    given, kept = np.array(values, object), converted.astype(object)
    changed = (given != kept) & ((given == given) | (kept == kept))
    if _kind(dtype) in "fc" and changed.any():
        # 0.1 is already the nearest float to what was written, so the nearest is what is meant.
        changed &= ~(np.asarray(_is_float(given), bool) & np.isfinite(converted))
    if changed.any():
        raise ValueError(
            f"a tensor of {dtype} can't hold {given[changed][0]} exactly: "
            f"to accept the change, pass an array of {dtype}"
        )
    return converted
