"""Has the C++ libraries that this package calls use the same unwinder as the C++ runtime.

`Gst.init()` makes libunwind global, and it exports the names of libgcc's unwinder. A library that
takes them from there, while libstdc++ has libgcc's, crashes at its first exception.
"""

import contextlib
import ctypes
import itertools
import os
import struct
import sys
from collections.abc import Iterable, Sequence
from importlib.machinery import PathFinder

_PYOPENCL, _ONNXRUNTIME = "pyopencl._cl", "onnxruntime.capi.onnxruntime_pybind11_state"
_LIBGCC = "libgcc_s.so.1"
_ET_DYN, _READ_WRITE = 3, 6
_PT_LOAD, _PT_DYNAMIC, _PT_GNU_STACK = 1, 2, 0x6474E551
_DT_NEEDED, _DT_STRTAB, _DT_SYMTAB = 1, 5, 6

_loads = itertools.count(1)


def keep_to_one() -> None:
    """Of two global unwinders the first wins, so make libgcc global before GStreamer starts.

    If that is too late, the libraries that we call are loaded with `RTLD_DEEPBIND`.
    """
    with contextlib.suppress(OSError, AttributeError):  # no libgcc, or no glibc
        libgcc, name = ctypes.CDLL(_LIBGCC, ctypes.RTLD_GLOBAL), "_Unwind_GetRegionStart"
        own = _address(libgcc, name)
        if _address(ctypes.CDLL(None), name) != own and _runtime_has(own):
            sys.meta_path.insert(0, _Preloader)


def preload(libraries: Iterable[str]) -> None:
    """If libunwind is ahead, load each library so that it gets libgcc's unwinder.

    `RTLD_DEEPBIND` alone would also pass over a preloaded `malloc`, and mix two heaps. So what is
    opened is a list of dependencies, with the program and the process's `malloc` at its head.
    """
    if _Preloader not in sys.meta_path:
        return
    from allocator_core.system import memfd  # It would slow the package's import.

    loader = ctypes.CDLL("libdl.so.2")  # A sanitizer's own `dlopen` refuses the flag.
    head, place = [b""], (ctypes.c_char_p * 4)()  # `Dl_info`, which starts with the file's name
    # Not `malloc` itself, for which the program may have a stub.
    loader.dladdr(ctypes.CDLL(None).malloc_usable_size, place)
    with contextlib.suppress(OSError):  # That file is the program.
        ctypes.CDLL(os.fsdecode(name := place[0] or b""), os.RTLD_NOLOAD)
        head.append(name)
    for library in libraries:
        with open(memfd.empty_memfd(), "wb", buffering=0) as file:
            file.write(_library_that_needs([*head, _LIBGCC.encode(), os.fsencode(library)]))
            # The loader knows a library by its path, and descriptors' numbers come again.
            path = f"/proc/self/fd/{'./' * next(_loads)}{file.fileno()}"
            # If it fails, whoever loads the library for use reports that.
            loader.dlopen(path.encode(), os.RTLD_NOW | os.RTLD_DEEPBIND)


def _library_that_needs(names: list[bytes]) -> bytes:
    """A 64-bit ELF shared object with no code and no symbols. The name "" means the program."""
    with open("/proc/self/exe", "rb") as program:
        identity, machine, flags = struct.unpack("=16s2xH28xI", program.read(52))
    page = os.sysconf("SC_PAGE_SIZE")
    dynamic = 64 + 3 * 56  # after the file's header and three segments' headers
    symbols = dynamic + 16 * (len(names) + 3)
    strings, text, entries = symbols + 24, b"", []
    for name in names:
        entries += [_DT_NEEDED, len(text)]
        text += name + b"\0"
    entries += [_DT_STRTAB, strings, _DT_SYMTAB, symbols, 0, 0]
    data = struct.pack("=16sHHI8xQ8xI3H6x", identity, _ET_DYN, machine, 1, 64, flags, 64, 56, 3)
    for kind, start, size in (
        (_PT_LOAD, 0, strings + len(text)),
        (_PT_DYNAMIC, dynamic, symbols - dynamic),
        (_PT_GNU_STACK, 0, 0),  # Without it, the loader would make every stack executable.
    ):
        data += struct.pack("=2I6Q", kind, _READ_WRITE, start, start, start, size, size, page)
    return data + struct.pack(f"={len(entries)}Q24x", *entries) + text


class _Preloader:
    """An import hook that finds nothing, since a program may import these packages before we do."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: object = None) -> None:
        if name in (_PYOPENCL, _ONNXRUNTIME) and (spec := PathFinder.find_spec(name, path)):
            preload([str(spec.origin)])
            if name == _PYOPENCL:
                from allocator_core.system import icd  # It would slow the package's import.

                # Mesa's throws as it loads. PoCL's never does, and another build may replace it.
                preload(driver for driver in icd.drivers() if not icd.is_pocl(driver))


def _address(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(library[name], ctypes.c_void_p).value or 0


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
