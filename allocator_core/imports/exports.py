"""Takes the memory of a caller's buffer object, DLPack producer or strided array."""

import array
import ctypes
import re
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from allocator_core.errors import MemoryImportError
from allocator_core.regions import dlpack

_Result = TypeVar("_Result")
_ON_HEAP = (bytes, bytearray, array.array)
_POINTERS = (ctypes._Pointer, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_wchar_p)
_FIELD_NAME = re.compile(r":[^:]*:")

has_buffer: Callable[[object], int] = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object)(
    ("PyObject_CheckBuffer", ctypes.pythonapi)
)


class Export:
    """Plain bytes in C order. While this exists, their owner can be neither resized nor closed.

    With no GIL, an `mmap` counts its exports under no lock, so hold the backend's.
    """

    def __init__(self, owner: Any) -> None:
        # NumPy has no format to give for some types, such as bfloat16, and counts no exports.
        source = owner if isinstance(owner, np.ndarray) else _view_of(owner)
        if fault := _fault_of(owner, source):
            raise MemoryImportError(f"cannot import this {type(owner).__name__}: {fault}.")
        self.base = _base_of(owner)
        self.is_numpys = isinstance(self.base, np.ndarray)  # NumPy allocated the memory
        self.is_on_heap = self.is_numpys or type(self.base) in _ON_HEAP  # so no file lies under it
        self.held: object = None  # whatever else keeps that memory
        self.sources = [source]
        if self.base is not owner and not self.is_numpys and has_buffer(self.base):
            # An array doesn't keep the object that it lies on from being closed.
            self.sources.append(_view_of(self.base))
        values = source if isinstance(source, np.ndarray) else np.frombuffer(source, np.uint8)
        self.address, self.read_only = values.__array_interface__["data"]
        self.size = values.nbytes


def _view_of(owner: Any) -> memoryview:
    return _ask(owner, lambda each: memoryview(each))


def _base_of(base: Any) -> Any:
    """The object under all the views."""
    while True:
        if isinstance(base, np.ndarray) and base.base is not None:
            base = base.base
        elif type(base) is memoryview and _ask(base, lambda view: view.obj) is not None:
            base = base.obj
        elif isinstance(getattr(base, "base", None), np.ndarray) and not has_buffer(base):
            base = base.base  # what `as_strided` puts between two arrays
        else:
            return base


def _fault_of(owner: object, source: NDArray[Any] | memoryview) -> str | None:
    layout: Any = source
    if isinstance(source, memoryview):
        has_objects = "O" in _FIELD_NAME.sub("", source.format)
    else:
        layout, has_objects = source.flags, source.dtype.hasobject
    if has_objects:
        return "it holds Python objects"
    if not source.ndim and isinstance(owner, _POINTERS):
        return "it is a pointer. Pass its address as an int, with source= and size="
    if layout.c_contiguous:
        return None
    if layout.f_contiguous:
        return "it is in Fortran order, not C-contiguous. Import its transpose, or copy it"
    return (
        "it is strided, not contiguous. Import it into a tensor with the same strides, "
        "import the array it is a view of, or copy it"
    )


def is_on_a_device(memory: Any) -> bool:
    """Whether it is a DLPack producer whose memory the host can't address."""
    if isinstance(memory, np.ndarray) or not hasattr(memory, "__dlpack_device__"):
        return False
    return _ask(memory, lambda each: each.__dlpack_device__()[0]) not in dlpack.HOST_DEVICE_TYPES


def array_of(producer: Any) -> NDArray[Any]:
    """An array on a DLPack producer's host memory, which it keeps alive."""
    return _ask(_unless_negated(producer), dlpack.array_from)


def device_array_of(producer: Any) -> dlpack.DeviceArray:
    return _ask(_unless_negated(producer), dlpack.device_array_from)


def _unless_negated(producer: Any) -> Any:
    """PyTorch negates some views lazily, and exports their memory without the sign."""
    if hasattr(producer, "is_neg") and producer.is_neg():
        raise MemoryImportError(
            "cannot import this tensor: its memory has the opposite signs. Call resolve_neg()."
        )
    return producer


def _ask(owner: Any, question: Callable[[Any], _Result]) -> _Result:
    try:
        return question(owner)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise MemoryImportError(
            f"cannot import this {type(owner).__name__}: "
            f"it gives no access to its memory ({error})."
        ) from error


def bytes_around(strided: Any, before: int, size: int) -> NDArray[np.uint8]:
    """The `size` bytes that start `before` an array's first element. No stride is negative."""
    start = strided.ctypes.data - before
    whole = strided
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    first, last = np.lib.array_utils.byte_bounds(whole)
    if start < first or start + size > last:
        raise MemoryImportError(
            "cannot import this array: the tensor's padding would lie outside its memory. "
            "Describe the tensor with strides= in place of padding=."
        )
    return np.asarray(dlpack.Addresses(strided, start, size, not strided.flags.writeable))
