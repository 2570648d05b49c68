# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""Holds a caller's buffer object or DLPack producer in place."""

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
from allocator_core.regions import dlpack

if not cython.compiled:  # the .pxd imports these
    from numpy.typing import NDArray

    from allocator_core.system.arrays import array_on, make_read_only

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

    def take(self, owner: object, flags: int) -> int:
        # With no GIL, an `mmap` may count its exports under no lock of its own.
        with cython.critical_section(owner):
            PyObject_GetBuffer(owner, cython.address(self.view), flags)
        return 0

    def release(self) -> None:
        """End it ahead of its finaliser, which with no GIL may be left to an idle thread."""
        self._release_view()
        if self.beneath is not None:
            self.beneath._release_view()

    def __dealloc__(self) -> None:
        self._release_view()

    def _release_view(self) -> None:
        if cython.cast(cython.p_void, self.view.obj):
            owner = self.view.obj
            with cython.critical_section(owner):
                PyBuffer_Release(cython.address(self.view))


def export_of(owner: Any) -> Export:
    """Raises `MemoryImportError` unless the owner is plain bytes in C order."""
    export = Export.__new__(Export)
    is_array = isinstance(owner, _ARRAY)
    try:
        # NumPy has no format to give for some types, such as bfloat16.
        flags = PyBUF_STRIDES if is_array else PyBUF_STRIDES | PyBUF_FORMAT
        export.take(owner, flags)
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
            export.beneath.take(base, PyBUF_STRIDES)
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
            fault = (
                "it is strided, not contiguous. Import it into a tensor with the same strides, "
                "import the array it is a view of, or copy it"
            )
    raise MemoryImportError(f"cannot import this {type(owner).__name__}: {fault}.")


def is_on_a_device(memory: Any) -> bool:
    """Whether it is a DLPack producer whose memory the host can't address."""
    if not hasattr(memory, "__dlpack_device__"):
        return False
    try:
        return memory.__dlpack_device__()[0] not in dlpack.HOST_DEVICE_TYPES
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise _no_export(memory, error) from error


def array_of(producer: Any) -> NDArray[Any]:
    """An array on a DLPack producer's host memory, which it keeps alive."""
    try:
        return dlpack.array_from(producer)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise _no_export(producer, error) from error


def device_array_of(producer: Any) -> dlpack.DeviceArray:
    try:
        return dlpack.device_array_from(producer)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise _no_export(producer, error) from error


def _no_export(producer: Any, error: Exception) -> MemoryImportError:
    return MemoryImportError(
        f"cannot import this {type(producer).__name__}: it gives no access to its memory ({error})."
    )


def bytes_around(strided: Any, before: int, size: int) -> NDArray[np.uint8]:
    """The `size` bytes that start `before` an array's first element. No stride is negative."""
    start = strided.ctypes.data - before
    whole = strided
    while isinstance(whole.base, _ARRAY):
        whole = whole.base
    first, last = np.lib.array_utils.byte_bounds(whole)
    if start < first or start + size > last:
        raise MemoryImportError(
            "cannot import this array: the tensor's padding would lie outside its memory. "
            "Describe the tensor with strides= in place of padding=."
        )
    flat = array_on(strided, start, size, None)
    if not strided.flags.writeable:
        make_read_only(flat)
    return flat
