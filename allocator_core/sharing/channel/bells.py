# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
# cython: auto_pickle=False
"""How a channel's ends wait for each other: a short spin, then sleep on an eventfd.

A waiter says in the mailbox that it is listening, and then checks its goal. The other side reaches
the goal, and then checks for listeners. Each has a full fence between its two steps, so at least
one sees the other, and no wake-up is lost.
"""

from __future__ import annotations

import os
import select
from collections.abc import Callable
from typing import Any, TypeVar

import cython
from cython.cimports.allocator_core.system.polling import eventfd_read, eventfd_write
from cython.cimports.allocator_core.system.threads import sched_yield
from cython.cimports.allocator_core.system.waiting import fork_count
from cython.cimports.cpython.exc import PyErr_SetFromErrno
from cython.cimports.libc.stdint import uint64_t

from allocator_core.errors import SharingError
from allocator_core.sharing.sockets import Descriptor, poll
from allocator_core.system.cpython import HAS_NO_GIL

if not cython.compiled:  # the .pxd imports these
    from allocator_core.system.waiting import Lock, now, pause

    epoll_event: Any = None
    epoll_create1 = epoll_ctl = epoll_event
    EPOLL_CLOEXEC = EPOLL_CTL_ADD = EPOLL_CTL_DEL = EPOLLIN = 0

_SPIN_SECONDS = cython.declare(cython.double, 50e-6)
_YIELD_AFTER_SECONDS = cython.declare(cython.double, 5e-6)
_MOST_FAILED_SPINS = cython.declare(cython.int, 6)
_LOCK_PATIENCE_SECONDS = 0.1
_Result = TypeVar("_Result")


@cython.no_gc
@cython.cclass
class Bell:
    """An eventfd, which is readable from `ring` until `clear`. A finaliser may ring it."""

    def __init__(self, descriptor: Descriptor | None = None) -> None:
        self.descriptor = descriptor or Descriptor(os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK))
        self.number: int = self.descriptor.fileno()

    def ring(self) -> None:
        eventfd_write(self.number, 1)

    def clear(self) -> None:
        rings = cython.declare(uint64_t)
        eventfd_read(self.number, cython.address(rings))


@cython.no_gc
@cython.cclass
class Waiter:
    """Lets an end's threads, and its owner's `select`, wait until the end is ready.

    While any of them listens, the bell is readable whenever the end is ready.
    """

    def __init__(self) -> None:
        self.bell = Bell()
        self.polled = self.bell.number  # or an epoll of the bell and of sockets
        self.epoll: Descriptor | None = None
        self.lock = Lock()
        """Guards all that changes in the end. No finaliser of ours takes it."""
        self.forks = fork_count()
        self.listeners = self.spins_to_skip = self.failed_spins = 0
        self.is_closed = self.is_selected = False

    def is_ready(self) -> bool:
        """Whether `borrow` or `receive` needn't wait. Hold the lock."""
        return True

    def announce(self) -> int:
        """Tell the other side whether there are listeners, and fence. Hold the lock."""
        return 0

    def watch(self, descriptor: int) -> None:
        """Also end every wait while that descriptor is readable. Hold the lock."""
        if self.epoll is None:
            if (number := epoll_create1(EPOLL_CLOEXEC)) < 0:
                PyErr_SetFromErrno(OSError)
            self.epoll, self.polled = Descriptor(number), number
        event = cython.declare(epoll_event)
        event.events = EPOLLIN
        if epoll_ctl(self.polled, EPOLL_CTL_ADD, descriptor, cython.address(event)):
            PyErr_SetFromErrno(OSError)

    def unwatch(self, descriptor: int) -> None:
        epoll_ctl(self.polled, EPOLL_CTL_DEL, descriptor, cython.NULL)

    def is_inherited(self) -> bool:
        return bool(self.forks != fork_count())

    def require_open(self) -> int:
        if self.is_inherited():
            raise SharingError("this channel belongs to the parent process. Open it here by name.")
        if self.is_closed:
            raise SharingError("this channel is closed.")
        return 0

    def close(self) -> None:
        """End every wait. A finaliser may call this."""
        self.is_closed = True
        self.bell.ring()

    def wait(self, deadline: float) -> bool:
        """Return once the end may be ready, or False at the deadline. Raises if it is closed."""
        if now() >= deadline:
            return False
        if self._spin():
            return True
        self._listen(1)
        try:
            return self._sleep(deadline)
        finally:
            self._listen(-1)

    def _spin(self) -> bool:
        """Waking takes longer than a quick answer. Where none comes, try less and less often."""
        with self.lock:
            if self.spins_to_skip:
                self.spins_to_skip -= 1
                return False
            started, waited = now(), 0.0
            while waited < _SPIN_SECONDS:
                if self.is_ready():
                    self.failed_spins = 0
                    return True
                if waited > _YIELD_AFTER_SECONDS:
                    sched_yield()  # The other side may need this core.
                waited = now() - started
            self.spins_to_skip = (1 << self.failed_spins) - 1
            self.failed_spins = min(self.failed_spins + 1, _MOST_FAILED_SPINS)
        return False

    def _sleep(self, deadline: float) -> bool:
        started = now()
        while True:
            with self.lock:
                is_ready = self.is_ready()
                if not is_ready:
                    is_ready = self._update_bell()
            self.require_open()
            if is_ready or now() >= deadline:
                return is_ready
            until = deadline
            if HAS_NO_GIL:
                # A frame that this thread got and another dropped ends only when this one runs.
                until = min(deadline, now() + max(0.001, min((now() - started) / 4, 1.0)))
            if poll({self.polled: select.POLLIN}, until):
                self.require_open()
                return True

    def _listen(self, more: int) -> int:
        if not self.is_inherited():  # A signal handler may have forked during the wait.
            with self.lock:
                self.listeners += more
                self.announce()
                if more < 0:
                    self.refresh()
        return 0

    def fileno(self) -> int:
        self.require_open()
        with self.lock:
            if not self.is_selected:
                self.is_selected = True
                self._listen(1)
                self.refresh()
        return self.polled

    def refresh(self) -> int:
        """Call after a step that may have changed whether the end is ready."""
        if self.listeners:
            with self.lock:
                self._update_bell()
        return 0

    def try_with_lock(self, step: Callable[..., _Result], *arguments: object) -> _Result | None:
        """Call `step` under the lock, or return None if that stays taken.

        This is for the background thread, and for a caller with the backend's lock. A user's
        finaliser may be waiting for that one while its thread holds this one.
        """
        if self.is_inherited() or self.lock.is_mine():
            return None
        started = now()
        while not self.lock.try_enter():
            if now() - started > _LOCK_PATIENCE_SECONDS:
                return None
            pause(started, 0)
        try:
            return step(*arguments)
        finally:
            self.lock.leave()

    def _update_bell(self) -> bool:
        self.bell.clear()
        is_ready = self.is_closed or self.is_ready()
        if is_ready:
            self.bell.ring()
        return is_ready
