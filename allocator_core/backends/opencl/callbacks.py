# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
# cython: freethreading_compatible=False
"""Hears from the driver that a command has ended or that a buffer is gone.

The callbacks run on the driver's threads, perhaps while the process exits, so they are C alone.
"""

from typing import Any

import cython
import pyopencl as cl
from cython.cimports.allocator_core.system import atomics
from cython.cimports.allocator_core.system.threads import sched_yield
from cython.cimports.allocator_core.system.waiting import now
from cython.cimports.cpython.exc import PyErr_CheckSignals
from cython.cimports.libc.stdlib import free, malloc

if not cython.compiled:  # the .pxd has these
    from allocator_core.backends.opencl.pyopencl_internals import address_in_loader
    from allocator_core.system.waiting import sleep_on, wake_on

    GetEventInfo = SetEventCallback = SetDestructorCallback = Any

_EXECUTION_STATUS = cl.event_info.COMMAND_EXECUTION_STATUS
# A signal wakes nobody if it went to another thread, and some drivers don't call back on failure.
_SIGNAL_CHECK_SECONDS = 0.02
_completions = 0


_get_event_info = cython.cast(GetEventInfo, address_in_loader("clGetEventInfo"))
_set_event_callback = cython.cast(SetEventCallback, address_in_loader("clSetEventCallback"))
_set_destructor_callback = cython.cast(
    SetDestructorCallback, address_in_loader("clSetMemObjectDestructorCallback")
)


def _is_running(event: int) -> bool:
    status = cython.declare(cython.int, 0)
    size = cython.sizeof(status)
    _get_event_info(event, _EXECUTION_STATUS, size, cython.address(status), cython.NULL)
    return bool(status > 0)


def poll_event(event: int, seconds: float) -> int:
    """Spin without the GIL, and tell whether the event ended in time. Lets Ctrl-C through."""
    deadline = now() + seconds
    while True:
        with cython.nogil:
            next_check = min(deadline, now() + _SIGNAL_CHECK_SECONDS)
            running = _is_running(event)
            while running and now() < next_check:
                sched_yield()  # The driver's own threads may need this core.
                running = _is_running(event)
        if not running or next_check == deadline:
            return not running
        PyErr_CheckSignals()


def sleep_until_ended(event: int) -> int:
    """For the main thread: nothing interrupts a wait inside the driver."""
    _set_event_callback(event, 0, _on_complete, cython.NULL)
    while True:
        seen = atomics.load(cython.address(_completions), atomics.ACQUIRE)
        if not _is_running(event):
            return 0
        PyErr_CheckSignals()
        with cython.nogil:
            sleep_on(cython.address(_completions), seen, _SIGNAL_CHECK_SECONDS)


def _on_complete(event: int, status: int, unused: Any) -> None:
    atomics.add(cython.address(_completions), 1, atomics.RELEASE)
    wake_on(cython.address(_completions), 1)


class DestructorWatch:
    """Tells when the driver is done with a root buffer's host memory.

    Only a root's callback can be trusted: PoCL and NVIDIA call a sub-buffer's while it is in use.
    """

    def __init__(self, root: cl.Buffer) -> None:
        handle = cython.cast(cython.size_t, root.int_ptr)
        # This object and the callback share a count, which the later of them frees.
        self.holders = cython.cast(cython.p_int, malloc(cython.sizeof(cython.int)))
        if not self.holders:
            raise MemoryError
        self.holders[0] = 2
        if _set_destructor_callback(handle, _let_go, self.holders):
            self.holders[0] = 1

    def has_fired(self) -> bool:
        return bool(atomics.load(self.holders, atomics.ACQUIRE) == 1)

    def __dealloc__(self) -> None:
        if self.holders:
            _let_go(0, self.holders)


def _let_go(buffer: int, holders: Any) -> None:
    if not atomics.add(cython.cast(cython.p_int, holders), -1, atomics.ACQUIRE_RELEASE):
        free(holders)
