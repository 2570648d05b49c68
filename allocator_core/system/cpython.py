"""What this package takes from CPython beyond its documented Python interface."""

import ctypes
import sys

try:
    # The wrappers in `signal` are Python code, which Ctrl-C can interrupt, and 30 times slower.
    import _signal  # type: ignore[import-not-found]

    get_signal_handler, set_signal_handler = _signal.getsignal, _signal.signal
    get_signal_handler(_signal.SIGINT)
    SIGNAL_COUNT = _signal.NSIG
except (ImportError, AttributeError, TypeError):
    import signal  # Only here, as a program may have a signal.py of its own.

    get_signal_handler, set_signal_handler = signal.getsignal, signal.signal
    SIGNAL_COUNT = signal.NSIG

HAS_NO_GIL = "t" in sys.abiflags

never_drop = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))
"""Add a reference that not even the interpreter's exit takes away."""
