"""What this package takes from CPython beyond its documented Python interface."""

import _signal  # type: ignore[import-not-found]
import ctypes

# The wrappers in `signal` are Python code, which Ctrl-C can interrupt, and take 30 times as long.
get_signal_handler, set_signal_handler = _signal.getsignal, _signal.signal
SIGNAL_COUNT = _signal.NSIG

never_drop = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))
"""Add a reference that not even the interpreter's exit takes away."""
