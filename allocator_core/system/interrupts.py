# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""Puts off Ctrl-C, and any other signal handler, for a step that mustn't be cut in half.

Blocking the signal wouldn't do: the kernel would give it to another thread, and Python would still
run the handler on the main one.
"""

import functools
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import cython
from cython.cimports.allocator_core.system.python_api import Py_AddPendingCall, PyEval_GetFrame
from cython.cimports.cpython.exc import PyErr_CheckSignals, PyErr_Fetch, PyErr_Restore
from cython.cimports.cpython.object import PyObject
from cython.cimports.cpython.ref import Py_DECREF, Py_INCREF
from cython.cimports.posix.unistd import getpid

from allocator_core.system.cpython import SIGNAL_COUNT, get_signal_handler, set_signal_handler
from allocator_core.system.unraisable import report_unraisable

if not cython.compiled:  # the .pxd imports these
    from allocator_core.system.waiting import now

    pthread_self = int
    sigaction: Any = None
    sigaction_t: Any = None

_PATIENCE_SECONDS = 1.0
# Declared, so that they outlast the wiping of the module.
_is_finalizing = cython.declare(object, sys.is_finalizing)
_partial = cython.declare(object, functools.partial)


class Deferral:
    """Handlers run when the outermost block ends. It costs a few microseconds, so no hot path may.

    Entering never raises, since the step may be clean-up. A signal that comes over a second after a
    deferred one goes through, so that a step that hangs can still be stopped.
    """

    def __init__(self) -> None:
        self.main_thread = threading.main_thread().ident or 0
        self.depth = 0
        self.first_signal_at = 0.0
        self.handlers: dict[int, Any] = {}
        self.pending: dict[int, bool] = {}
        self.raised: BaseException | None = None  # by a handler that ran before the block

    def adopt_thread(self) -> None:
        """For the main thread, which in a child is the one that forked."""
        if self.main_thread != pthread_self():
            self.main_thread, self.depth, self.raised = pthread_self(), 0, None
            self.pending.clear()
            self._restore()

    def __call__(self, number: int, frame: object) -> None:
        self._note_arrival()
        if now() - self.first_signal_at < _PATIENCE_SECONDS:
            self.pending[number] = True  # Its frame would keep locals alive that the step drops.
        else:
            self.pending.pop(number, None)
            self.handlers[number](number, frame)

    def _note_arrival(self) -> None:
        if not self.pending and self.raised is None:
            self.first_signal_at = now()

    def hold(self, interrupt: BaseException) -> int:
        """Raise it when the outermost block ends."""
        self._note_arrival()
        self.raised = _graver(self.raised, interrupt)
        return 0

    def enter(self) -> int:
        if pthread_self() != self.main_thread:
            return 0
        self.depth += 1
        if self.depth > 1:
            return 0
        for _ in range(SIGNAL_COUNT):  # Each step runs the handlers that are due.
            try:
                PyErr_CheckSignals()  # First, as one of them may install another.
                for number in range(1, SIGNAL_COUNT):
                    handler = get_signal_handler(number)
                    if callable(handler) and handler is not self:
                        self.handlers[number] = handler
                        _set_handler(number, self)
                break
            except BaseException as interrupt:
                self.hold(interrupt)
        return 0

    def leave(self) -> int:
        if pthread_self() != self.main_thread or not self.depth:
            return 0
        self.depth -= 1
        return 0 if self.depth else self._restore()

    def _restore(self) -> int:
        """Setting a handler also runs those that are due, so any step here may raise.

        A finaliser may also come in at any step, and finish the job in a block of its own.
        """
        interrupt, self.raised = self.raised, None
        while self.handlers or self.pending:
            try:
                for number, handler in self.handlers.copy().items():
                    if get_signal_handler(number) is self:
                        _set_handler(number, handler)
                    self.handlers.pop(number, None)
                for number in self.pending.copy():
                    handler = get_signal_handler(number)
                    if self.pending.pop(number, False) and callable(handler):
                        frame = PyEval_GetFrame()  # `sys._getframe` is unsafe in a finaliser.
                        handler(number, cython.cast(object, frame) if frame else None)
            except BaseException as error:
                interrupt = _graver(interrupt, error)
        if interrupt is not None:
            raise interrupt
        return 0

    def __enter__(self) -> None:
        self.enter()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.leave()


def _graver(first: BaseException | None, second: BaseException) -> BaseException:
    """An exit goes before a timer's exception, which the program is likely to catch."""
    if first is None or (isinstance(first, Exception) and not isinstance(second, Exception)):
        return second
    return first


def _set_handler(number: int, handler: object) -> int:
    """Change Python's handler, and keep the kernel's, which another library may have set."""
    action = cython.declare(sigaction_t)
    sigaction(number, cython.NULL, cython.address(action))
    set_signal_handler(number, handler)
    sigaction(number, cython.address(action), cython.NULL)
    return 0


def call_from_finaliser(step: Callable[[], object]) -> object:
    """Call `step` where nothing can be raised, as in a finaliser or a C library's callback.

    Ctrl-C or an exit is raised later, in the program's own code, and any other exception goes to
    `sys.unraisablehook`. The result is then None. An exception in flight stays as it was.
    """
    in_flight, result = cython.declare(cython.pointer[PyObject][3]), None
    PyErr_Fetch(in_flight, in_flight + 1, in_flight + 2)
    try:
        result = step()
    except Exception as error:
        report_unraisable(error)
    except BaseException as interrupt:
        raise_later(interrupt)
    finally:
        PyErr_Restore(in_flight[0], in_flight[1], in_flight[2])
    return result


def call_whole(step: Callable[..., object], *arguments: object) -> Any:
    """`call_from_finaliser` for a step with Python code, which Ctrl-C would skip or cut short."""
    return _call_whole(step, arguments)


def _call_whole(step: Callable[..., object], arguments: tuple[object, ...]) -> Any:
    if _is_finalizing():
        return call_from_finaliser(_partial(step, *arguments))
    return call_from_finaliser(_partial(_call_deferring, step, arguments))


def _call_deferring(step: Callable[..., object], arguments: tuple[object, ...]) -> object:
    _deferral.enter()
    try:
        return step(*arguments)
    finally:
        try:
            _deferral.leave()
        except BaseException as interrupt:
            raise_later(interrupt)


class Finaliser:
    """Decorates a `__del__`, so that it goes through `call_whole`."""

    def __init__(self, method: Callable[..., object]) -> None:
        self.method = method

    def __get__(self, instance: object, owner: object) -> Any:
        return self if instance is None else _partial(self, instance)

    def __call__(self, *arguments: object) -> Any:
        return _call_whole(self.method, arguments)


class WhenDropped(weakref.finalize):  # type: ignore[type-arg]
    """Its function goes through `call_whole`, and isn't called at exit."""

    __slots__ = ()
    __call__ = Finaliser(weakref.finalize.__call__)

    def __init__(self, subject: object, function: Callable[..., object], *arguments: Any) -> None:
        super().__init__(subject, function, *arguments)
        self.atexit = False


def raise_later(interrupt: BaseException) -> None:
    """Deliver the Ctrl-C or the exit that a signal handler raised in a finaliser or a callback."""
    delivery = interrupt, getpid()
    Py_INCREF(delivery)
    Py_AddPendingCall(_raise, cython.cast(cython.p_void, delivery))


def _raise(delivery: Any) -> int:
    interrupt, process = cython.cast(tuple, delivery)
    Py_DECREF(cython.cast(object, delivery))
    if process != getpid():  # A forked child inherits the pending calls.
        return 0
    if _deferral.depth:
        return _deferral.hold(interrupt)
    raise interrupt


def _adopt_thread(unused: Any) -> int:
    _deferral.adopt_thread()
    return 0


uninterrupted = _deferral = Deferral()
"""Use it as `with uninterrupted:`."""

# Under gevent, `threading` names a greenlet. Pending calls run on the real main thread.
Py_AddPendingCall(_adopt_thread, cython.NULL)
