# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""Lays ndarrays over memory through NumPy's C API, which takes a quarter of `np.ndarray`'s time."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import cython
import numpy as np
from cython.cimports.allocator_core.system import numpy_api
from cython.cimports.cpython.object import PyTypeObject
from cython.cimports.cpython.ref import Py_INCREF

if TYPE_CHECKING:
    from numpy.typing import NDArray
numpy_api.PyArray_ImportNumPyAPI()
_BYTE = np.dtype(np.uint8)


def array_on(base: object, address: int, size: int, info: Any) -> NDArray[Any]:
    """A writable array that keeps `base` alive: bytes, or as a `TensorInfo` that fits says."""
    return _lay_out(cython.address(numpy_api.PyArray_Type), base, address, size, info)  # type: ignore[no-any-return]


@cython.locals(address=cython.Py_ssize_t, size=cython.Py_ssize_t)  # type: ignore[untyped-decorator]
def subclass_on(kind: Any, base: object, address: int, size: int, info: Any, /) -> NDArray[Any]:
    """`array_on`, for a subclass of ndarray."""
    return _lay_out(cython.cast(cython.p_void, kind), base, address, size, info)  # type: ignore[no-any-return]


@cython.cfunc  # type: ignore[untyped-decorator]
@cython.locals(kind=cython.p_void, address=cython.Py_ssize_t, size=cython.Py_ssize_t)  # type: ignore[untyped-decorator]
@cython.locals(rank=cython.int, axis=cython.int, offset=cython.Py_ssize_t)  # type: ignore[untyped-decorator]
@cython.locals(extents=tuple, steps=tuple)  # type: ignore[untyped-decorator]
def _lay_out(kind: Any, base: object, address: int, size: int, info: Any) -> NDArray[Any]:
    shape = cython.declare(cython.Py_ssize_t[64])
    strides = cython.declare(cython.Py_ssize_t[64])
    if info is None:
        dtype, rank, offset = _BYTE, 1, 0
        shape[0], strides[0] = size, 1
    else:
        dtype, extents, steps, offset = info.dtype, info.shape, info.strides, info.offset
        rank = min(len(extents), 64)
        for axis in range(rank):
            shape[axis], strides[axis] = extents[axis], steps[axis]
    Py_INCREF(dtype)
    array: NDArray[Any] = numpy_api.PyArray_NewFromDescr(
        cython.cast(cython.pointer[PyTypeObject], kind),
        cython.cast(cython.p_void, dtype),
        rank,
        shape,
        strides,
        cython.cast(cython.p_void, address + offset),
        numpy_api.NPY_ARRAY_WRITEABLE,
        cython.NULL,
    )
    if base is not None:
        Py_INCREF(base)
        numpy_api.PyArray_SetBaseObject(cython.cast(cython.p_void, array), base)
    return array


def make_read_only(array: NDArray[Any]) -> None:
    numpy_api.PyArray_CLEARFLAGS(cython.cast(cython.p_void, array), numpy_api.NPY_ARRAY_WRITEABLE)
