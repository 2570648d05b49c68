# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""The one background thread. It exists only while some chore has work ahead of it.

It is a plain C thread, so that code without the GIL can start it. It sleeps without the GIL, is
gone while the process forks, and ends before the interpreter does.
"""

import _thread
import functools
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeAlias

import cython
from cython.cimports.allocator_core.system import threads
from cython.cimports.allocator_core.system.interrupts import call_from_finaliser
from cython.cimports.allocator_core.system.mutex import hold, let_go
from cython.cimports.allocator_core.system.python_api import (
    Py_AddPendingCall,
    PyGC_Disable,
    PyGC_Enable,
    PyGILState_Check,
    PyTraceMalloc_Untrack,
)
from cython.cimports.cpython.ref import Py_DECREF, Py_INCREF
from cython.cimports.libc.math import INFINITY
from cython.cimports.libc.signal import SIGBUS, SIGSEGV
from cython.cimports.posix.signal import SIG_BLOCK, sigdelset, sigfillset, sigset_t
from cython.cimports.posix.unistd import getpid

from allocator_core.system import lifecycle
from allocator_core.system.unraisable import call_unraisably, report_unraisable

if not cython.compiled:  # the .pxd has these
    from allocator_core.system.waiting import enrol, now, sleep_on, wait_until, wake_on

    _schedule: Any = None

Chore: TypeAlias = Callable[[], float | None]
"""Returns the seconds until it has more to do, infinity until the next `wake_within`, or None if
it is done for good. It may be called sooner, and mustn't wait for a lock or a device."""

_PATIENCE_SECONDS = 2.0
# These crash if `tracemalloc` stops while a thread that Python didn't start waits for the GIL.
_avoids_tracemalloc = cython.declare(
    cython.bint, sys.version_info < (3, 12, 9) or (3, 13) <= sys.version_info < (3, 13, 2)
)

_chores: list[Chore] = []
_inherited: list[Chore] = []
_schedule.due = INFINITY
enrol(cython.address(_schedule.mutex))


def add(chore: Chore, seconds: float) -> None:
    """Safe in a finaliser. A forked child starts with no chores."""
    _chores.append(chore)
    wake_within(seconds)


def remove(chore: Chore) -> None:
    """Drop a chore, and wake the thread so that it ends if no other has work."""
    if _discard(chore) and is_running():
        wake_within(0)


def _discard(chore: Chore) -> bool:
    try:
        _chores.remove(chore)
    except ValueError:
        return False
    return True


def call_when(condition: Callable[[], object], action: Callable[[], object]) -> None:
    """Poll `condition`, then call `action`. If the process ends first, neither is ever dropped."""
    started = now()

    def poll() -> float | None:
        if not condition():
            return max(0.0002, min((now() - started) / 8, 1.0))
        call_unraisably(action)
        return None

    add(poll, 0.0002)


def wake_within(seconds: float) -> None:
    """Have the chores run within `seconds`."""
    _change(now() + seconds, 0)


def _change(due: float, holds: int) -> None:
    thread = cython.declare(threads.pthread_t)
    hold(cython.address(_schedule.mutex))
    is_news = due < _schedule.due or holds != 0
    _schedule.due = min(_schedule.due, due)
    # A child may inherit the pending call that ends another thread's fork.
    _schedule.holds = max(0, _schedule.holds + holds)
    _schedule.changes += 1
    starts = not _schedule.running and not _schedule.holds and _schedule.due < INFINITY
    _schedule.running = _schedule.running or starts
    let_go(cython.address(_schedule.mutex))
    if not starts:
        if is_news:
            wake_on(cython.address(_schedule.changes), 1)
        return
    if _is_tracing_unsafe() and PyGILState_Check():
        with cython.gil:
            if _start_python_thread():
                return
    if threads.pthread_create(cython.address(thread), cython.NULL, _serve, cython.NULL) == 0:
        threads.pthread_detach(thread)
    else:  # The next change tries again.
        hold(cython.address(_schedule.mutex))
        _schedule.running = False
        let_go(cython.address(_schedule.mutex))


def _is_tracing_unsafe() -> bool:
    return bool(_avoids_tracemalloc and PyTraceMalloc_Untrack(0, 0) != -2)  # -2 while it is off


def _start_python_thread() -> bool:
    """The waker may be in a step that no finaliser may interrupt, so the collector is held off."""
    was_collecting = PyGC_Disable()
    start = functools.partial(_thread.start_new_thread, _serve_from_python, ())
    started = call_from_finaliser(start)
    if was_collecting:
        PyGC_Enable()
    return started is not None


def _serve_from_python() -> None:
    with cython.nogil:
        _serve(cython.address(_schedule))


def _serve(has_thread_state: Any) -> Any:
    signals = cython.declare(sigset_t)
    sigfillset(cython.address(signals))
    # Blocked, a fault would end the process without a word from `faulthandler`.
    sigdelset(cython.address(signals), SIGSEGV)
    sigdelset(cython.address(signals), SIGBUS)
    threads.pthread_sigmask(SIG_BLOCK, cython.address(signals), cython.NULL)
    thread_id = threads.syscall(threads.SYS_gettid)
    while True:
        hold(cython.address(_schedule.mutex))
        changes, left = _schedule.changes, _schedule.due - now()
        ends = _schedule.holds != 0 or left == INFINITY
        _schedule.running, _schedule.thread_id = not ends, thread_id
        if not ends and left <= 0:
            _schedule.due = INFINITY
        let_go(cython.address(_schedule.mutex))
        if ends:
            return cython.NULL
        if left > 0:
            sleep_on(cython.address(_schedule.changes), changes, left)
        elif not has_thread_state and _is_tracing_unsafe():
            wake_within(0.1)
        else:
            with cython.gil:
                _run_chores()


def _run_chores() -> None:
    soonest = INFINITY
    for chore in _chores[:]:
        try:
            answer = chore()
        except BaseException as error:  # A plugin's `sys.exit` mustn't strand the other chores.
            report_unraisable(error)
            answer = None
        if answer is None:
            _discard(chore)
        else:
            delay = answer
            soonest = min(soonest, delay)
    wake_within(soonest)


def is_running() -> bool:
    """Whether the kernel still counts the thread."""
    hold(cython.address(_schedule.mutex))
    running, thread_id = _schedule.running, _schedule.thread_id
    let_go(cython.address(_schedule.mutex))
    return bool(
        running or (thread_id and threads.syscall(threads.SYS_tgkill, getpid(), thread_id, 0) == 0)
    )


def _stop() -> None:
    """End the thread. The wait is bounded, as a finaliser there may need a lock that we hold."""
    _change(INFINITY, 1)
    hold(cython.address(_schedule.mutex))
    thread_id = _schedule.thread_id
    let_go(cython.address(_schedule.mutex))
    if thread_id != threads.syscall(threads.SYS_gettid):
        wait_until(lambda: not is_running(), _PATIENCE_SECONDS, 0.001)


def _resume_in_parent() -> None:
    """Python counts the threads for its warning after the last hook, so the restart comes later."""
    # Python 3.11 doesn't warn, and would never start a traced frame while the call renews itself.
    if sys.version_info < (3, 12):
        _change(INFINITY, -1)
        return
    frame = sys._getframe()  # that of `lifecycle._run`, as this function is compiled
    frame = frame.f_back or frame
    caller = frame, frame.f_lasti
    Py_INCREF(caller)
    # Only the main thread runs pending calls. A fork on any other gets the warning anyway.
    if threading.current_thread() is not threading.main_thread() or Py_AddPendingCall(
        _resume_after_fork, cython.cast(cython.p_void, caller)
    ):
        Py_DECREF(caller)
        _change(INFINITY, -1)


def _resume_after_fork(caller: Any) -> int:
    forking, instruction = cython.cast(tuple, caller)
    frame = sys._getframe().f_back
    while frame is not None and frame is not forking:
        frame = frame.f_back
    is_in_a_hook = frame is not None and frame.f_lasti == instruction
    if not is_in_a_hook or Py_AddPendingCall(_resume_after_fork, caller):
        Py_DECREF(cython.cast(object, caller))
        _change(INFINITY, -1)
    return 0


def _forget_parent() -> None:
    _inherited.extend(_chores)
    del _chores[:]
    _schedule.due, _schedule.running = INFINITY, False
    _schedule.holds = _schedule.thread_id = 0


lifecycle.at_fork(before=_stop, in_parent=_resume_in_parent, in_child=_forget_parent)
lifecycle.at_exit(_stop)
