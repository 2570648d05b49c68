"""Has the C++ libraries that this package calls use the same unwinder as the C++ runtime.

`Gst.init()` makes libunwind global, and it exports the names of libgcc's unwinder. A library that
takes them from there, while libstdc++ has libgcc's, crashes at its first exception.
"""

import contextlib
import ctypes
import os
import sys
import warnings
from collections.abc import Iterable, Sequence
from importlib.machinery import PathFinder

_PYOPENCL, _ONNXRUNTIME = "pyopencl._cl", "onnxruntime.capi.onnxruntime_pybind11_state"

fault: str | None = None
"""Why a library that loads now can't be given the right unwinder, if that is so."""


def keep_to_one() -> None:
    """Of two global unwinders the first wins, so make libgcc global before GStreamer starts.

    If that is too late, the libraries that we call are loaded with `RTLD_DEEPBIND`.
    """
    global fault
    with contextlib.suppress(OSError, AttributeError):  # no libgcc, or no glibc
        libgcc = ctypes.CDLL("libgcc_s.so.1", ctypes.RTLD_GLOBAL)
        name = "_Unwind_GetRegionStart"
        if _is_overridden(libgcc, name) and _runtime_has(_address(libgcc, name)):
            sys.meta_path.insert(0, _Preloader)
            # `RTLD_DEEPBIND` would mix two heaps. An executable may have a stub for `malloc`.
            if _is_overridden(ctypes.CDLL("libc.so.6"), "malloc_usable_size"):
                fault = (
                    "GStreamer has brought a second C++ unwinder into a process with a preloaded "
                    "malloc. Import allocator_core before Gst.init()."
                )


def preload(libraries: Iterable[str]) -> None:
    """If libunwind is ahead, load each library so that its own dependencies come first."""
    if _Preloader in sys.meta_path and fault is None:
        for library in libraries:
            with contextlib.suppress(OSError):  # Whoever loads it for use reports that.
                ctypes.CDLL(library, os.RTLD_DEEPBIND)


class _Preloader:
    """An import hook that finds nothing, since a program may import these packages before we do."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: object = None) -> None:
        if name in (_PYOPENCL, _ONNXRUNTIME) and (spec := PathFinder.find_spec(name, path)):
            if fault is not None:
                warnings.warn(f"{name} may crash: {fault}", RuntimeWarning, stacklevel=2)
            preload([str(spec.origin)])
            if name == _PYOPENCL:
                from allocator_core.system import icd  # It would slow the package's import.

                # Mesa's throws as it loads. PoCL's never does, and another build may replace it.
                preload(driver for driver in icd.drivers() if not icd.is_pocl(driver))


def _address(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(library[name], ctypes.c_void_p).value or 0


def _is_overridden(library: ctypes.CDLL, name: str) -> bool:
    return _address(ctypes.CDLL(None), name) != _address(library, name)


def _runtime_has(function: int) -> bool:
    """Whether the loader has bound libstdc++ to this address. This only reads its tables."""
    wanted = function.to_bytes(8, sys.byteorder)
    with open("/proc/self/maps", errors="replace") as maps:
        lines = maps.readlines()
    for line in lines:
        span, access, *_, path = line.split(maxsplit=5)
        if "/libstdc++" in path and access in ("r--p", "rw-p"):
            start, stop = (int(end, 16) for end in span.split("-"))
            if wanted in ctypes.string_at(start, stop - start):
                return True
    return False
