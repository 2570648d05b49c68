"""What this package takes from CPython beyond its documented Python interface."""

import _signal  # type: ignore[import-not-found]
import ctypes
import gc
import sys
from collections.abc import Callable

# The wrappers in `signal` are Python code, which Ctrl-C can interrupt, and take 30 times as long.
get_signal_handler, set_signal_handler = _signal.getsignal, _signal.signal
SIGNAL_COUNT = _signal.NSIG

never_drop = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))
"""Add a reference that not even the interpreter's exit takes away."""

IS_FREE_THREADED = "t" in sys.abiflags
# An array, its memoryview, that one's buffer, the array beneath, its pin, the region, and two more.
_LONGEST_CHAIN = 8


def collect_until(is_done: Callable[[], object]) -> bool:
    """Run the finalisers that are due, and tell whether that made `is_done` true.

    With no GIL, an object that one thread made and another dropped waits for the first to run. If
    that is blocked, a collection finalises it, and leaves what it held waiting in the same way.
    """
    for _ in range(_LONGEST_CHAIN if IS_FREE_THREADED else 1):
        gc.collect()
        if is_done():
            return True
    return False
