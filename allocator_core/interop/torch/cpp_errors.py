"""PyTorch's C++ exceptions, made through the names that its libraries export and the C++ ABI.

An allocator has no other way to fail: PyTorch would launch kernels on a null address.
"""

import ctypes
from typing import Any

import torch

from allocator_core.errors import BackendUnavailableError

_STRING = "NSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEE"
# Each name spells out its arguments' types, so a name that is found can be called.
_NAMES = {
    "allocate": "__cxa_allocate_exception",
    "throw": "__cxa_throw",
    "make_string": f"_Z{_STRING}C1EPKcRKS3_",
    "end_string": f"_Z{_STRING}D1Ev",
    # c10::Error::Error(std::string message, std::shared_ptr<...> backtrace, const void *caller)
    "make_error": f"_ZN3c105ErrorC1E{_STRING}ESt10shared_ptrIKNS_9LazyValueIS6_EEEPKv",
    "error": "_ZTIN3c105ErrorE",
    "out_of_memory": "_ZTIN3c1016OutOfMemoryErrorE",
}
_ROOM = 1024  # for a c10::Error, which takes 120 bytes


class CppErrors:
    def __init__(self) -> None:
        library = ctypes.CDLL(torch._C.__file__)  # A search from here finds its dependencies too.
        try:
            self._found = {job: library[name] for job, name in _NAMES.items()}
        except AttributeError as error:
            raise BackendUnavailableError(
                f"this build of PyTorch can't be told that memory has run out ({error}). "
                "Use mem_pool."
            ) from None
        self._found["allocate"].restype = ctypes.c_void_p

    def make(self, message: str, is_exhaustion: bool) -> tuple[int, ...]:
        """`__cxa_throw` and its arguments. An `OutOfMemoryError` adds nothing to an `Error`."""
        found, text, no_backtrace = self._found, (ctypes.c_size_t * 8)(), (ctypes.c_size_t * 2)()
        error = found["allocate"](ctypes.c_size_t(_ROOM))
        found["make_string"](text, message.encode(errors="replace"), no_backtrace)
        found["make_error"](ctypes.c_void_p(error), text, no_backtrace, None)
        found["end_string"](text)
        # The destructor is the first virtual function of every std::exception.
        destructor = ctypes.POINTER(ctypes.c_size_t).from_address(error)[0]
        kind = found["out_of_memory" if is_exhaustion else "error"]
        return _address(found["throw"]), error, _address(kind), destructor


def _address(symbol: Any) -> int:
    return ctypes.cast(symbol, ctypes.c_void_p).value or 0
