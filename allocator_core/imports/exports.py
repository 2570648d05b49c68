# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""Holds a caller's buffer object in place."""

from __future__ import annotations

import array
import ctypes
import re
from typing import TYPE_CHECKING, Any

import cython
import numpy as np
from cython.cimports.cpython.buffer import (
    PyBUF_FORMAT,
    PyBUF_STRIDES,
    PyBuffer_IsContiguous,
    PyBuffer_Release,
    PyObject_CheckBuffer,
    PyObject_GetBuffer,
)

from allocator_core.errors import MemoryImportError

_ARRAY = np.ndarray
_ON_HEAP = (bytes, bytearray, array.array)
_POINTERS = (ctypes._Pointer, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_wchar_p)
_FIELD_NAME = re.compile(rb":[^:]*:")


@cython.no_gc
@cython.freelist(8)
@cython.cclass
class Export:
    """While this exists, its owner can be neither resized nor closed."""

    if TYPE_CHECKING:
        view: Any
        beneath: Export | None
        base: Any  # the object under all the views
        is_numpys: bool  # NumPy allocated the memory
        is_on_heap: bool  # so no file lies under it

    def __dealloc__(self) -> None:
        PyBuffer_Release(cython.address(self.view))


def export_of(owner: Any) -> Export:
    """Raises `MemoryImportError` unless the owner is plain bytes in C order."""
    export = Export.__new__(Export)
    is_array = isinstance(owner, _ARRAY)
    try:
        # NumPy has no format to give for some types, such as bfloat16.
        flags = PyBUF_STRIDES if is_array else PyBUF_STRIDES | PyBUF_FORMAT
        PyObject_GetBuffer(owner, cython.address(export.view), flags)
        base = owner
        while True:
            if isinstance(base, _ARRAY) and base.base is not None:
                base = base.base
            elif type(base) is memoryview and base.obj is not None:
                base = base.obj
            elif not PyObject_CheckBuffer(base) and isinstance(getattr(base, "base", None), _ARRAY):
                base = base.base  # what `as_strided` puts between two arrays
            else:
                break
        export.base = base
        export.is_numpys = isinstance(base, _ARRAY)
        export.is_on_heap = export.is_numpys or type(base) in _ON_HEAP
        if base is not owner and not export.is_numpys and PyObject_CheckBuffer(base):
            # An array doesn't keep the object that it lies on from being closed.
            export.beneath = Export.__new__(Export)
            PyObject_GetBuffer(base, cython.address(export.beneath.view), PyBUF_STRIDES)
    except (BufferError, ValueError) as error:
        fault = f"it gives no access to its memory ({error})"
    else:
        if is_array:
            has_objects = owner.dtype.hasobject
        else:
            layout = b""
            if export.view.format != cython.NULL:
                layout = export.view.format
            has_objects = b"O" in layout and b"O" in _FIELD_NAME.sub(b"", layout)
        if has_objects:
            fault = "it holds Python objects"
        elif not export.view.ndim and isinstance(owner, _POINTERS):
            fault = "it is a pointer. Pass its address as an int, with source= and size="
        elif PyBuffer_IsContiguous(cython.address(export.view), ord("C")):
            return export
        elif PyBuffer_IsContiguous(cython.address(export.view), ord("F")):
            fault = "it is in Fortran order, not C-contiguous. Import its transpose, or copy it"
        else:
            fault = "it is strided, not contiguous. Import the array it is a view of, or copy it"
    raise MemoryImportError(f"cannot import this {type(owner).__name__}: {fault}.")
