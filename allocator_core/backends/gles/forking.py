"""Keeps a forked child away from the driver, whose connection to the device is the parent's."""

import ctypes

from allocator_core.errors import BackendUnavailableError
from allocator_core.system import lifecycle

_libc = ctypes.CDLL(None)
_started_in: int | None = None


def is_forked() -> bool:
    return _started_in not in (None, lifecycle.fork_count())


def refuse_if_forked() -> None:
    if is_forked():
        raise BackendUnavailableError(
            "OpenGL ES was started before this process was forked, and doesn't survive a fork. "
            "Start the process with multiprocessing's 'spawn' method."
        )


def start_driver() -> None:
    """Call before the first call to EGL."""
    global _started_in
    refuse_if_forked()
    _started_in = lifecycle.fork_count()


def _skip_inherited_exit_handlers() -> None:
    """NVIDIA's would shut the connection down, and the parent would abort.

    Handlers run last to first, so the child ends with `_exit` once Python and its own are done.
    """
    if is_forked() and hasattr(_libc, "on_exit"):
        _libc.on_exit(_libc["_exit"], None)
        _libc["__cxa_atexit"](_libc.fflush, None, None)


lifecycle.at_fork(in_child=_skip_inherited_exit_handlers)
