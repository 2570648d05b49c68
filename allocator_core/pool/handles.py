"""Says what a plugin returned, when it isn't the kind of handle that its source needs."""

import numbers
import os
import sys

from allocator_core.contract import Handle, MemorySource

_NEEDS = {
    MemorySource.Malloc: "an address (int) or a writable contiguous buffer",
    MemorySource.Gralloc: "a pyopencl.Buffer",
}
_DESCRIPTOR = "a file descriptor (int)"
# No heap or mapping of Python's lies this low, and descriptors stay below it.
_LOWEST_ADDRESS = 1 << 22
_FAILURES = None, -1, (1 << 64) - 1


def _is_int(handle: Handle) -> bool:
    return isinstance(handle, int) and not isinstance(handle, bool)


def is_address(handle: Handle) -> bool:
    return _is_int(handle) and _LOWEST_ADDRESS <= handle < (1 << 64) - 1


def is_descriptor(handle: Handle) -> bool:
    return _is_int(handle) and 0 <= handle < _LOWEST_ADDRESS


def is_open_descriptor(handle: Handle) -> bool:
    return is_descriptor(handle) and _is_open(handle)


def is_pointer(handle: Handle) -> bool:
    """A ctypes pointer passes for a buffer: that of its own eight bytes."""
    ctypes = sys.modules.get("ctypes")
    return ctypes is not None and isinstance(
        handle, (ctypes.c_void_p, ctypes.c_char_p, ctypes.c_wchar_p, ctypes._Pointer)
    )


def mismatch(handle: Handle, source: MemorySource, detail: object = None) -> str:
    """What came, what `source` needs, and the likely cure. It follows "returned"."""
    what, cure = _identify(handle, source)
    why = f" ({detail})" if detail and what.startswith("a buffer") else ""
    needs = _NEEDS.get(source, _DESCRIPTOR)
    return f"{what}, where its source, {source.name}, needs {needs}{why}{cure and '. '}{cure}"


def _identify(handle: Handle, source: MemorySource) -> tuple[str, str]:
    kind = type(handle).__name__

    def belongs_to(other: MemorySource) -> str:
        return "" if other == source else f"For that, declare MemorySource.{other.name}"

    if handle is None or _is_int(handle):
        if handle in _FAILURES or (handle == 0 and source == MemorySource.Malloc):
            return f"{handle}, a null or a failed call's result", "Raise MemoryError instead"
        if is_address(handle):
            return f"the address {handle:#x}", belongs_to(MemorySource.Malloc)
        if _is_open(handle):
            return f"the file descriptor {handle}", belongs_to(MemorySource.DmaBuf)
        return f"{handle}, an impossible address and no open descriptor", ""
    if is_pointer(handle):
        cure = "Return ctypes.cast(pointer, ctypes.c_void_p).value"
        return f"a ctypes {kind}", belongs_to(MemorySource.Malloc) or cure
    if isinstance(handle, numbers.Integral) and not isinstance(handle, bool):
        return f"a NumPy {kind}", "Convert it with int()"
    if hasattr(handle, "int_ptr"):
        return f"a pyopencl.{kind}", belongs_to(MemorySource.Gralloc)
    if hasattr(handle, "fileno"):
        return f"a {kind}", belongs_to(MemorySource.DmaBuf) or "Return os.dup(file.fileno())"
    try:
        memoryview(handle).release()
    except (TypeError, ValueError, BufferError):
        return f"a {kind}", ""
    return f"a buffer ({kind})", belongs_to(MemorySource.Malloc)


def _is_open(number: int) -> bool:
    try:
        os.fstat(number)
    except (OSError, OverflowError):
        return False
    return True
