"""Arm NN's element types and layouts, and the NumPy types that store them."""

import enum
import functools
from typing import Any

import numpy as np
from numpy.typing import DTypeLike


class DataType(enum.Enum):
    """An element type, with Arm NN's names and values. NumPy accepts one as a dtype."""

    Float16 = 0
    Float32 = 1
    QAsymmU8 = 2
    Signed32 = 3
    Boolean = 4
    QSymmS16 = 5
    QSymmS8 = 6
    QAsymmS8 = 7
    BFloat16 = 8
    Signed64 = 9

    @property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy type of the stored elements."""
        return storage_dtype(_STORAGE[self])


class DataLayout(enum.Enum):
    """What the axes mean, outermost first: batch, channels, depth, height and width."""

    NCHW = 1
    NHWC = 2
    NDHWC = 3
    NCDHW = 4


_STORAGE = {
    DataType.Float16: "float16",
    DataType.Float32: "float32",
    DataType.QAsymmU8: "uint8",
    DataType.Signed32: "int32",
    DataType.Boolean: "bool",
    DataType.QSymmS16: "int16",
    DataType.QSymmS8: "int8",
    DataType.QAsymmS8: "int8",
    DataType.BFloat16: "bfloat16",
    DataType.Signed64: "int64",
}
# Plain int8 finds QAsymmS8, the later entry, which allows any zero point.
_STORED_AS = {name: data_type for data_type, name in _STORAGE.items()}


def storage_dtype(dtype: DataType | DTypeLike) -> np.dtype[Any]:
    """Turn anything that names an element type into a NumPy type that raw memory can hold."""
    if isinstance(dtype, DataType):
        return dtype.dtype
    if dtype is None:
        raise TypeError("dtype is None: give a DataType or a NumPy type, such as np.float32")
    if isinstance(dtype, str) and dtype == "bfloat16":
        import ml_dtypes  # Few programs need it, so the others don't pay for the import.

        dtype = ml_dtypes.bfloat16
    stored: np.dtype[Any] = np.dtype(dtype)
    if stored.hasobject:
        raise TypeError(f"a tensor can't hold {stored}: its elements point to other objects")
    if stored.itemsize == 0:
        raise TypeError(f"a tensor can't hold {stored}: its elements have no size")
    if stored.shape:
        raise TypeError(f"dtype {stored} has a shape of its own: add {stored.shape} to the shape")
    return stored


@functools.lru_cache  # NumPy works out `name` in Python, which takes microseconds.
def data_type_of(dtype: np.dtype[Any]) -> DataType | None:
    """Arm NN's type for elements stored as `dtype`, if it has one."""
    return _STORED_AS.get(dtype.name) if dtype.isnative else None
