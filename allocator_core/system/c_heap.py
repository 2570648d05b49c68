"""The C library's own heap."""

import ctypes

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # Only glibc has it, or needs it.


def trim() -> None:
    """Give its free pages to the kernel. glibc keeps any that lie below a live block."""
    if _malloc_trim is not None:
        _malloc_trim(ctypes.c_size_t(0))
