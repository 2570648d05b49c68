"""The loads and runs in progress, so that a refused allocation or the exit can stop them.

A C++ exception could carry a refusal out, but some kernels allocate in parallel loops, where one
crashes the runtime. So a run gets that allocation from libc, and stops after its current node.
"""

import threading
from collections.abc import Callable
from types import TracebackType

import onnxruntime

from allocator_core.errors import OutOfMemoryError, PluginError
from allocator_core.system import background, lifecycle
from allocator_core.system.interrupts import call_from_finaliser
from allocator_core.system.waiting import wait_until

# Parallel loops ask only for scratch space. Anything larger is a tensor, which the limit must stop.
_LARGEST_OVERDRAFT = 64 << 20
_EXIT_PATIENCE_SECONDS = 30.0
_POLL_SECONDS = 0.01

_calls: set["Call"] = set()
_exiting_thread: int | None = None


class Refusals:
    """Hears of one backend's failed allocations."""

    def __init__(self, allocator_name: str) -> None:
        self._allocator_name = allocator_name

    def __call__(self, size: int, error: Exception) -> bool:
        """Stop the call that asked. Tell whether it gets the memory from libc meanwhile."""
        calls = [call for call in _calls.copy() if call.refusals is self]
        # Nothing says for which call one of the runtime's own threads is working.
        stopped = [call for call in calls if call.thread == threading.get_ident()] or calls
        for call in stopped:
            call.stop(self._explained(error))
        return size <= _LARGEST_OVERDRAFT and any(call.options is not None for call in stopped)

    def _explained(self, error: Exception) -> Exception:
        if isinstance(error, MemoryError | OverflowError):
            return OutOfMemoryError(str(error) or "no memory is left")
        failure = PluginError(f"ONNX Runtime got no memory from {self._allocator_name!r}: {error}")
        failure.__cause__ = error
        return failure


class Call:
    """A run with `options`, or else a load. As a `with` block, it raises what stopped it."""

    def __init__(
        self,
        refusals: Refusals,
        options: onnxruntime.RunOptions | None,
        is_async: bool = False,
        at_end: Callable[[], object] | None = None,
    ) -> None:
        self.refusals, self.options, self._at_end = refusals, options, at_end
        self.thread = None if is_async else threading.get_ident()
        self._reason: BaseException | None = None
        _calls.add(self)
        if _exiting_thread not in (None, threading.get_ident()):
            self.end()
            raise SystemExit

    def follow(self, original: onnxruntime.RunOptions) -> None:
        """For a run on a copy of `original`: pass its `terminate` on."""

        def poll() -> float | None:
            if original.terminate and self.options is not None:
                self.options.terminate = True
            return _POLL_SECONDS if self in _calls else None

        background.add(poll, _POLL_SECONDS)

    def stop(self, reason: BaseException) -> None:
        self._reason = self._reason or reason
        if self.options is not None:
            self.options.terminate = True
            if self not in _calls:  # The call has ended meanwhile.
                self.options.terminate = False

    def end(self) -> BaseException | None:
        """Return the error that stopped this call, if any."""
        _calls.discard(self)
        reason, self._reason = self._reason, None
        if reason is not None and self.options is not None:
            self.options.terminate = False
        if self._at_end is not None and _exiting_thread is None:
            call_from_finaliser(self._at_end)  # An asynchronous run must still call back.
        return reason

    def __enter__(self) -> onnxruntime.RunOptions:
        return self.options

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        reason = self.end()
        if reason is not None and (error is None or isinstance(error, Exception)):
            try:
                raise reason from reason.__cause__
            finally:
                del reason  # A cycle through its traceback would keep the session's memory.


def _end_other_threads_calls() -> None:
    """Python kills a thread that asks for the GIL from now on, and in C++ code that aborts."""
    global _exiting_thread
    _exiting_thread = threading.get_ident()
    others = [call for call in _calls.copy() if call.thread != _exiting_thread]
    for call in others:
        call.stop(SystemExit())  # `SystemExit` ends a thread without a word.
    wait_until(lambda: _calls.isdisjoint(others), _EXIT_PATIENCE_SECONDS)


def _forget_other_threads_calls() -> None:
    _calls.difference_update([call for call in _calls if call.thread != threading.get_ident()])


lifecycle.at_exit(_end_other_threads_calls)
lifecycle.at_fork(in_child=_forget_other_threads_calls)
