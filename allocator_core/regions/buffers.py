"""The buffer protocol of regions and tensors, and the two requests that it can't serve rightly.

Both are for a writable buffer with no format. `np.ndarray(buffer=...)` asks for any contiguous one,
and releases it at once. `torch.asarray` asks for a plain one, and reads it as float32.
"""

import copy
import functools
import inspect
import sys
import threading
import warnings
import weakref
from typing import Any

_WRITABLE, _ANY_CONTIGUOUS = 0x1, 0x98
_ENDS_ITS_VIEW = (
    "np.ndarray(buffer=...) ends its view at once, and without one the host and the device don't "
    "see each other's writes to this memory. Pass np.asarray(tensor) in place of the tensor."
)
_LOSES_ITS_TYPE = (
    "once PyTorch is imported, a tensor gives no writable buffer without its type, as "
    "torch.asarray would read that as float32. Use torch.from_dlpack(tensor), or for its bytes, "
    "as in readinto and torch.frombuffer, pass memoryview(tensor) or tensor.region."
)

_kept: dict[int, tuple[object, dict[int, object]]] = {}
failures = threading.local()
"""Its `last` is the exporter, the caller and the exception of this thread's request that failed."""


def array_for_bytes(exporter: Any, flags: int) -> Any:
    """The view that fills in a buffer for a consumer that asks for no format."""
    last = getattr(failures, "last", None)
    if last is not None and not flags & _WRITABLE and last[:2] == (id(exporter), _caller()):
        raise last[2]  # Both libraries ask again, for a read-only buffer.
    if flags == _WRITABLE and hasattr(exporter, "dtype") and "torch" in sys.modules:
        warnings.warn(_LOSES_ITS_TYPE, stacklevel=2)  # The consumer raises words of its own.
        raise BufferError(_LOSES_ITS_TYPE)
    array = exporter.__array__()
    if flags == _WRITABLE | _ANY_CONTIGUOUS:
        address, pin = array.ctypes.data, array.base._without_view()
        if pin is None:
            del array  # The traceback would keep its view open.
            raise BufferError(_ENDS_ITS_VIEW)
        _keep_with(exporter, address, pin)
    return array


def note_failure(exporter: Any, error: BaseException, flags: int) -> None:
    """A read-only request for bytes is a consumer's last try, so its failure isn't repeated."""
    caller = _caller() if flags & _WRITABLE else None
    # A copy, as the traceback would keep the caller's variables.
    failures.last = id(exporter), caller, copy.copy(error)


def repeat_failure(exporter: Any) -> Any:
    """For `__array_struct__`, which NumPy tries next when it has swallowed a buffer's exception.

    Neither Ctrl-C nor a kernel's failure would come a second time.
    """
    last, failures.last = getattr(failures, "last", None), None
    if last is not None and last[0] == id(exporter):
        raise last[2]
    raise AttributeError("__array_struct__")


def _caller() -> tuple[int, int]:
    """The program's call that led to this module's, which tells a second try from a new request."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals is globals():
        frame = frame.f_back
    return (0, 0) if frame is None else (id(frame.f_code), frame.f_lasti)


def _keep_with(exporter: Any, address: int, pin: object) -> None:
    """`np.ndarray(buffer=...)` keeps only the exporter, so that must keep the memory."""
    key = id(exporter)
    if key not in _kept:
        _kept.setdefault(key, (weakref.ref(exporter, functools.partial(_kept.pop, key)), {}))
    _kept[key][1][address] = pin
