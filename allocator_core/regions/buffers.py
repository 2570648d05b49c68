# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
# cython: auto_pickle=False
"""The buffer protocol of regions and tensors. The ndarray of a view fills in the buffer."""

from __future__ import annotations

import copy
import functools
import threading
import weakref
from typing import TYPE_CHECKING, Any

import cython
from cython.cimports.cpython.buffer import PyBUF_ANY_CONTIGUOUS, PyBUF_WRITABLE, PyObject_GetBuffer

_kept: dict[int, tuple[object, dict[int, object]]] = {}
_failures = threading.local()


def export_buffer(exporter: Any, buffer: Any, flags: int) -> int:
    try:
        array = exporter.__array__()
    except BaseException as error:
        # A copy, as the traceback would keep the caller's variables.
        _failures.last = id(exporter), copy.copy(error)
        raise
    _failures.last = None
    if flags == PyBUF_ANY_CONTIGUOUS | PyBUF_WRITABLE:
        _keep_with(exporter, array)
    return PyObject_GetBuffer(array, buffer, flags)  # type: ignore[no-any-return]


def repeat_failure(exporter: Any) -> Any:
    """For `__array_struct__`, which NumPy tries next when it has swallowed a buffer's exception.

    Neither Ctrl-C nor a kernel's failure would come a second time.
    """
    last, _failures.last = getattr(_failures, "last", None), None
    if last is not None and last[0] == id(exporter):
        raise last[1]
    raise AttributeError("__array_struct__")


def _keep_with(exporter: Any, array: Any) -> None:
    """`np.ndarray(buffer=...)` asks so. It releases the buffer at once, and keeps the exporter."""
    key = id(exporter)
    if key not in _kept:
        _kept.setdefault(key, (weakref.ref(exporter, functools.partial(_kept.pop, key)), {}))
    _kept[key][1][array.ctypes.data] = array.base._without_view()


class BufferExporter:
    """Gives a class with `__array__` the buffer protocol, which before Python 3.12 only C can."""

    @cython.annotation_typing(True)  # type: ignore[untyped-decorator]
    def __getbuffer__(self, buffer: cython.pointer[cython.Py_buffer], flags: cython.int):  # type: ignore
        export_buffer(self, buffer, flags)

    @cython.annotation_typing(True)  # type: ignore[untyped-decorator]
    def __releasebuffer__(self, buffer: cython.pointer[cython.Py_buffer]):  # type: ignore
        """Without this slot, `np.frombuffer` wouldn't hold on to the buffer."""

    @property
    def __array_struct__(self) -> Any:
        return repeat_failure(self)

    if TYPE_CHECKING:

        def __buffer__(self, flags: int) -> memoryview: ...
        def _bytes(self) -> Any: ...
