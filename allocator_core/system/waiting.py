# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""The one way to wait, for a time, a condition or a lock.

Each wait spins for a moment, then sleeps, and lets Ctrl-C through. A fork waits too, for the
mutexes of mutex.pxd, and is counted, so that a child can tell which locks and objects it inherited.
"""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import cython
from cython.cimports.allocator_core.system import atomics
from cython.cimports.allocator_core.system.mutex import hold, let_go
from cython.cimports.allocator_core.system.threads import (
    FUTEX_WAIT_PRIVATE,
    FUTEX_WAKE_PRIVATE,
    SYS_futex,
    pthread_atfork,
    pthread_self,
    sched_yield,
    syscall,
)
from cython.cimports.cpython.exc import PyErr_CheckSignals
from cython.cimports.libc.math import INFINITY
from cython.cimports.posix.time import CLOCK_MONOTONIC, clock_gettime, timespec

if not cython.compiled:  # the .pxd has these
    _FREE, _HELD, _CONTENDED = range(3)
    _enrolled: Any = None  # heads the list of mutexes, and guards it

_SHORTEST_NAP, _LONGEST_NAP = 10e-6, 5e-3
_LONGEST_SLEEP = 86400.0
_forks = 0
# Declared, so that it outlasts the wiping of the module.
_is_finalizing = cython.declare(object, sys.is_finalizing)


def now() -> float:
    """As `time.monotonic`."""
    return nanoseconds() * 1e-9


def nanoseconds() -> int:
    time = cython.declare(timespec)
    clock_gettime(CLOCK_MONOTONIC, cython.address(time))
    return cython.cast(cython.longlong, time.tv_sec) * 1_000_000_000 + time.tv_nsec  # type: ignore[no-any-return]


def sleep_on(word: Any, expected: int, seconds: float) -> None:
    """Sleep while `word` holds `expected`. A signal or `wake_on` may end that early."""
    limit = cython.declare(timespec)
    seconds = max(0.0, min(seconds, _LONGEST_SLEEP))
    limit.tv_sec = cython.cast(cython.long, seconds)
    limit.tv_nsec = cython.cast(cython.long, (seconds - limit.tv_sec) * 1e9)
    syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, expected, cython.address(limit))


def wake_on(word: Any, threads: int) -> None:
    """Safe on any thread, a driver's too."""
    syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, threads)


def back_off(waited: float, spin_seconds: float) -> None:
    """One step of a wait that nobody will signal. A nap adds about 3% to the time so far."""
    if waited < spin_seconds:
        sched_yield()  # Whoever is awaited may need this core.
    else:
        unused = 0
        sleep_on(cython.address(unused), 0, max(_SHORTEST_NAP, min(waited / 32, _LONGEST_NAP)))


def pause(started: float, spin_seconds: float) -> int:
    """`back_off` for a caller that has the GIL. Raises what a signal handler raises."""
    with cython.nogil:
        back_off(now() - started, spin_seconds)
    return PyErr_CheckSignals()  # type: ignore[no-any-return]


def wait_until(
    condition: Callable[[], object], seconds: float = INFINITY, spin_seconds: float = 0
) -> bool:
    """Poll `condition`, and tell whether it came true in time."""
    started = now()
    while not condition():
        if now() - started >= seconds:
            return False
        pause(started, spin_seconds)
    return True


def deadline_after(timeout: float | None) -> float:
    """A time on the monotonic clock, which is infinite for no timeout."""
    if timeout is None:
        return INFINITY  # type: ignore[no-any-return]
    if not timeout >= 0:
        raise ValueError(f"timeout must be None or a number of seconds from 0, not {timeout!r}")
    # Added to a NumPy float32, the clock would be rounded to that.
    return now() + float(timeout)


class Lock:
    """A futex. Taking a Python lock can start the collector, and so run any code.

    Compiled code calls `enter` and `leave`, which take a tenth of the time of a `with`.
    """

    if TYPE_CHECKING:
        state: int
        owner: int
        depth: int

    def is_mine(self) -> bool:
        owner = atomics.load(cython.address(self.owner), atomics.RELAXED)
        return owner == pthread_self()  # type: ignore[no-any-return]

    def try_enter(self) -> bool:
        if not self.is_mine():
            if not atomics.replace(cython.address(self.state), _FREE, _HELD):
                return False
            atomics.store(cython.address(self.owner), pthread_self(), atomics.RELAXED)
        self.depth += 1
        return True

    def enter(self) -> int:
        """Ctrl-C interrupts the wait, and the lock is then not held."""
        if not self.try_enter():
            while not self._wait():
                PyErr_CheckSignals()
        return 0

    def enter_regardless(self) -> None:
        """`enter` for clean-up, which Ctrl-C mustn't skip."""
        if not self.try_enter():
            while not self._wait():
                pass

    def _wait(self) -> bool:
        state = cython.address(self.state)
        found = cython.declare(cython.longlong)
        with cython.nogil:
            # A signal that came just before the sleep wouldn't end it.
            if atomics.load(state, atomics.RELAXED) == _CONTENDED:
                sleep_on(state, _CONTENDED, 0.05)
            found = atomics.exchange(state, _CONTENDED, atomics.ACQUIRE)
        # Late in the exit, the holder is a daemon thread that will never run again.
        if found != _FREE and not _is_finalizing():
            return False
        atomics.store(cython.address(self.owner), pthread_self(), atomics.RELAXED)
        self.depth = 1
        return True

    def leave(self) -> None:
        self.depth -= 1
        if not self.depth:
            atomics.store(cython.address(self.owner), 0, atomics.RELAXED)
            if atomics.exchange(cython.address(self.state), _FREE, atomics.RELEASE) == _CONTENDED:
                wake_on(cython.address(self.state), 1)

    def call_if_free(self, function: Callable[[], object]) -> bool:
        """Call `function` under the lock. False if any thread has that already, even this one."""
        if self.is_mine() or not self.try_enter():
            return False
        try:
            function()
        finally:
            self.leave()
        return True

    def call_without(self, function: Callable[[], object]) -> object:
        """Let go while `function` runs, however often this thread has entered."""
        depth, self.depth = self.depth, 1
        self.leave()
        try:
            return function()
        finally:
            self.enter_regardless()
            self.depth = depth

    def renew(self) -> None:
        """In a forked child, any other thread that held it is gone."""
        if not self.is_mine():
            self.state = self.owner = self.depth = 0

    def __enter__(self) -> None:
        self.enter()

    @property
    def __exit__(self) -> "Exit":
        """`with` asks for this before it enters."""
        exit_: Exit = cython.declare(Exit, Exit.__new__(Exit))
        exit_.lock, exit_.depth = self, self.depth if self.is_mine() else 0
        exit_.thread = pthread_self()
        return exit_


@cython.no_gc
@cython.freelist(8)
@cython.cclass
class Exit:
    """Python 3.14 drops it uncalled if Ctrl-C comes between a `with`'s entry and its block."""

    if TYPE_CHECKING:
        lock: Lock | None
        depth: int  # before the entry
        thread: int  # A forked child drops those of the other threads.

    def __call__(self, kind: object, error: object, traceback: object) -> None:
        lock, self.lock = self.lock, None
        if lock is not None:
            lock.leave()

    def __dealloc__(self) -> None:
        lock = self.lock
        if lock is None or self.thread != pthread_self():
            return
        if lock.is_mine() and lock.depth > self.depth:
            lock.leave()


def fork_count() -> int:
    """Rises in each forked child, before any Python code runs there, finalisers included.

    An object that noted another value was inherited.
    """
    return _forks


def enrol(mutex: Any) -> None:
    """Have every fork wait for `mutex`, so that the child finds what it guards in one piece."""
    head = cython.address(_enrolled)
    hold(head)
    mutex.previous, mutex.following = head, head.following
    if head.following:
        head.following.previous = mutex
    head.following = mutex
    let_go(head)


def unenrol(mutex: Any) -> None:
    hold(cython.address(_enrolled))
    mutex.previous.following = mutex.following
    if mutex.following:
        mutex.following.previous = mutex.previous
    let_go(cython.address(_enrolled))


def _hold_mutexes() -> None:
    mutex = cython.address(_enrolled)
    while mutex:
        hold(mutex)
        mutex = mutex.following


def _release_mutexes() -> None:
    mutex = _enrolled.following
    while mutex:
        let_go(mutex)
        mutex = mutex.following
    let_go(cython.address(_enrolled))


def _count_fork() -> None:
    global _forks
    _forks += 1
    _release_mutexes()


# Python's hooks won't do for these. Other libraries' hooks may allocate after ours, and a child
# finalises what the other threads held before it runs any hook.
pthread_atfork(_hold_mutexes, _release_mutexes, _count_fork)
