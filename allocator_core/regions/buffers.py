"""The buffer protocol of regions and tensors, and the two consumers that it can't serve rightly.

`np.ndarray(buffer=...)` releases its buffer at once, and `torch.asarray` reads any as float32.
Their requests look just like pyopencl's and `readinto`'s, so only the caller tells them apart.
"""

import ctypes
import functools
import os
import sys
import threading
import warnings
import weakref
from typing import Any

_WRITABLE, _ANY_CONTIGUOUS = 0x1, 0x98
_MOST_FRAMES = 64
_libc = ctypes.CDLL(None)

_kept: dict[int, tuple[object, dict[int, object]]] = {}
failures = threading.local()
"""Its `last` is the exporter and the exception of this thread's last request, if that failed."""


def array_for_bytes(exporter: Any, flags: int) -> Any:
    """The view that fills in a buffer for a consumer that asks for no format."""
    if hasattr(exporter, "dtype") and "torch" in sys.modules:
        _refuse_pytorch()
    array = exporter.__array__()
    if flags & ~_WRITABLE != _ANY_CONTIGUOUS:
        return array
    if (consumer := _consumer()) and "_multiarray_umath" not in consumer:
        return array  # Others hold their buffer, and a pin would keep the memory past `free`.
    if (pin := array.base._without_view()) is None:
        del array  # The traceback would keep its view open.
        raise BufferError(
            "np.ndarray(buffer=...) ends its view at once, and without one the host and the "
            "device don't see each other's writes to this memory. Pass buffer=np.asarray(...)."
        )
    if flags & _WRITABLE:  # NumPy asks for that first.
        _keep_with(exporter, array.ctypes.data, pin)
    return array


def repeat_failure(exporter: Any) -> Any:
    """For `__array_struct__`, which NumPy tries next when it has swallowed a buffer's exception.

    Neither Ctrl-C nor a kernel's failure would come a second time.
    """
    last, failures.last = getattr(failures, "last", None), None
    if last is not None and last[0] == id(exporter):
        raise last[1]
    raise AttributeError("__array_struct__")


def _refuse_pytorch() -> None:
    if "libtorch" in _consumer():
        reason = (
            "PyTorch would take this tensor as raw bytes, with neither its type nor its shape. "
            "Use torch.from_dlpack(tensor), or torch.frombuffer(tensor.region, ...) for its bytes."
        )
        warnings.warn(reason, stacklevel=3)  # PyTorch raises words of its own in place of ours.
        raise BufferError(reason)


def _keep_with(exporter: Any, address: int, pin: object) -> None:
    """`np.ndarray(buffer=...)` keeps only the exporter, so that must keep the memory."""
    key = id(exporter)
    if key not in _kept:
        _kept.setdefault(key, (weakref.ref(exporter, functools.partial(_kept.pop, key)), {}))
    _kept[key][1][address] = pin


def _consumer() -> str:
    """The files of the native code that asked for this buffer. Empty where there is no telling."""
    if not hasattr(_libc, "backtrace"):
        return ""
    frames = (ctypes.c_void_p * _MOST_FRAMES)()
    files = list(map(_file_at, frames[: _libc.backtrace(frames, _MOST_FRAMES)]))
    ours = [file.startswith(os.path.dirname(__file__)) for file in files]
    if True not in ours or False not in ours[ours.index(True) :]:
        return ""
    # The first may be `PyObject_GetBuffer`, unless the compiler has made a jump of its call.
    return " ".join(map(os.path.basename, files[ours.index(False, ours.index(True)) :][:2]))


@functools.lru_cache(1024)
def _file_at(address: int) -> str:
    names = (ctypes.c_char_p * 4)()  # `Dl_info`, whose first field is the file's name
    return os.fsdecode(names[0] or b"") if _libc.dladdr(ctypes.c_void_p(address), names) else ""
