"""Has every C++ library that loads from now on use the same unwinder as the C++ runtime.

`Gst.init()` makes libunwind global, and it exports the names of libgcc's unwinder. A library that
takes them from there, while libstdc++ has libgcc's, crashes at its first exception.
"""

import contextlib
import ctypes
import mmap
import re
import sys
from collections.abc import Iterator

_NAMES = (
    "Backtrace DeleteException FindEnclosingFunction ForcedUnwind GetCFA GetDataRelBase GetGR "
    "GetIP GetIPInfo GetLanguageSpecificData GetRegionStart GetTextRelBase RaiseException Resume "
    "Resume_or_Rethrow SetGR SetIP"
)
_RTLD_DL_SYMENT = 1
_PROTECTIONS = {"r": mmap.PROT_READ, "w": mmap.PROT_WRITE, "x": mmap.PROT_EXEC}


class _Symbol(ctypes.Structure):
    """`Elf64_Sym`. With neither a section nor a value, it is undefined."""

    _fields_ = (
        ("name", ctypes.c_uint32),
        ("kind", ctypes.c_uint16),
        ("section", ctypes.c_uint16),
        ("value", ctypes.c_uint64),
        ("size", ctypes.c_uint64),
    )


class _Place(ctypes.Structure):
    """`Dl_info`."""

    _fields_ = (
        ("path", ctypes.c_char_p),
        ("base", ctypes.c_void_p),
        ("name", ctypes.c_void_p),
        ("address", ctypes.c_void_p),
    )


def keep_to_one() -> None:
    """Of two global unwinders the first wins. If libgcc comes too late, libunwind steps back."""
    with contextlib.suppress(OSError, AttributeError):  # no libgcc, or no glibc
        libgcc = ctypes.CDLL("libgcc_s.so.1", ctypes.RTLD_GLOBAL)
        process = ctypes.CDLL(None)
        usual = _address(libgcc, "GetRegionStart")
        if _address(process, "GetRegionStart") != usual and _runtime_is_bound_to(usual):
            for name in _NAMES.split():
                _hide_in_libunwind(process, name)


def _address(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(library[f"_Unwind_{name}"], ctypes.c_void_p).value or 0


def _mappings() -> Iterator[tuple[range, str, str]]:
    with open("/proc/self/maps", errors="replace") as maps:
        for line in maps.readlines():
            span, access, *_, path = line.split(maxsplit=5)
            yield range(*(int(end, 16) for end in span.split("-"))), access, path


def _runtime_is_bound_to(function: int) -> bool:
    """Whether the loader has written this address into libstdc++'s tables."""
    wanted = function.to_bytes(8, sys.byteorder)
    return any(
        wanted in ctypes.string_at(span.start, len(span))
        for span, access, path in _mappings()
        if "/libstdc++" in path and access in ("r--p", "rw-p")
    )


def _hide_in_libunwind(process: ctypes.CDLL, name: str) -> None:
    """The loader can't make a library local again, so the symbol becomes undefined in memory.

    The function stays, for whatever is bound to it already.
    """
    place, found = _Place(), ctypes.POINTER(_Symbol)()
    function = ctypes.c_void_p(_address(process, name))
    process.dladdr1(function, ctypes.byref(place), ctypes.byref(found), _RTLD_DL_SYMENT)
    if not found or b"/libunwind" not in place.path:
        return
    names = place.name - found.contents.name
    span, access, _ = next(m for m in _mappings() if ctypes.addressof(found.contents) in m[0])
    start, size = ctypes.c_void_p(span.start), ctypes.c_size_t(len(span))
    protection = sum(_PROTECTIONS.get(letter, 0) for letter in access)
    # `found` may be an alias, which differs only in what comes before `section`.
    skipped = _Symbol.section.offset
    alike = re.escape(bytes(found.contents)[skipped:])
    for match in re.finditer(alike, ctypes.string_at(span.start, len(span))):
        symbol = _Symbol.from_address(span.start + match.start() - skipped)
        is_it = ctypes.string_at(names + symbol.name) == f"_Unwind_{name}".encode()
        if is_it and process.mprotect(start, size, protection | mmap.PROT_WRITE) == 0:
            symbol.section = symbol.value = 0
            process.mprotect(start, size, protection)
