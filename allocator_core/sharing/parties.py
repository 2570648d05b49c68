# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""How a channel's ends wait for each other: a short spin, then sleep on an eventfd.

A waiter sets its `state` and checks its goal. The other side reaches the goal and checks `state`.
Each has a full fence between the two, so at least one sees the other, and no wake-up is lost.
"""

from __future__ import annotations

import os
import select
import threading
from typing import Any

import cython
from cython.cimports.allocator_core.sharing.layout import ASLEEP, AWAKE, NEXT, WATCHED
from cython.cimports.allocator_core.system.atomics import (
    ACQUIRE,
    RELEASE,
    SEQUENTIAL,
    fence,
    load,
    store,
)
from cython.cimports.allocator_core.system.polling import (
    POLLIN,
    POLLRDHUP,
    eventfd_read,
    eventfd_write,
    pollfd,
)
from cython.cimports.allocator_core.system.threads import sched_getcpu, sched_yield
from cython.cimports.cpython.exc import PyErr_CheckSignals
from cython.cimports.libc.stdint import uint64_t

from allocator_core.contract import MemorySource
from allocator_core.errors import SharingError
from allocator_core.imports import foreign
from allocator_core.regions.storage import Memory
from allocator_core.sharing import deferred, seals
from allocator_core.system import lifecycle

if not cython.compiled:  # the .pxd imports these
    from allocator_core.system.lifecycle import fork_count
    from allocator_core.system.waiting import Lock, now, poll_until

    NO_GIL = False
    lock_end: Any = None
    notice_any_fork: Any = None
    unlock_end: Any = None

SPIN_SECONDS = 50e-6
WAKING_SECONDS = 100e-6  # what an idle core may take to start
_DAY_SECONDS = cython.declare(cython.double, 86400.0)
_last_module = lifecycle.last_module


@cython.no_gc
@cython.cclass
class Party:
    """The writer's or a reader's shared page, and the eventfd that wakes it. Owns both."""

    def __init__(self, memory: Memory, wakeup: int) -> None:
        self.memory = memory
        self.page = cython.cast("Presence *", cython.cast(cython.size_t, memory.host.address))
        self.descriptor = memory.handle
        self.wakeup = wakeup

    def wake(self) -> bool:
        """Call after a fence. Tell whether the party was asleep."""
        if load(cython.address(self.page.state), ACQUIRE) == AWAKE:
            return False
        eventfd_write(self.wakeup, 1)
        return True

    def ran_on(self, core: int) -> bool:
        return load(cython.address(self.page.core), ACQUIRE) == core  # type: ignore[no-any-return]

    def __dealloc__(self) -> None:
        if self.memory is not None and _last_module.intact:
            os.close(self.wakeup)
            self.memory.release()


@cython.no_gc
@cython.cclass
class Waiter:
    """What the writer and a reader have in common: waiting for the other side.

    Whatever changes in an end, and in its publisher, buffers or subscriber, is used between
    `lock_end` and `unlock_end`. They take a re-entrant lock where there is no GIL, and otherwise
    leave it to that. So the holder runs no Python code, which rules out raising our errors and
    dropping a last reference, and it waits for nothing. A finaliser may therefore wait for it.
    """

    def __init__(self, own: Party) -> None:
        self.own, self.lock, self.forks = own, Lock(), fork_count()
        self.turn = threading.Lock()  # there is one eventfd, so one thread sleeps on it at a time
        self.patience = _DAY_SECONDS  # of a thread that waits for its turn
        self.link: Any = None  # a socket that hangs up when the other side is gone
        self.link_descriptor = -1
        self.watched_count = self.spins_to_skip = self.failed_spins = 0
        self.watched = self.sleeping = self.link_broken = self.closed = self.inherited = False
        self.was_woken = False
        self.spin_seconds = SPIN_SECONDS

    def notice_fork(self) -> None:
        self.forks = fork_count()
        self.inherited = self.closed = True
        self.lock.renew()

    def ready(self, goal: int, count: int) -> bool:
        """Hold the lock."""
        return True

    def look(self, goal: int, count: int) -> bool:
        """`ready`, for a caller without the lock."""
        lock_end(self)
        is_ready = self.ready(goal, count)
        unlock_end(self)
        return is_ready

    def has_peer_on(self, core: int) -> bool:
        """Hold the lock."""
        return False

    def is_closed(self) -> bool:
        lock_end(self)
        is_closed = self.closed
        unlock_end(self)
        return is_closed

    def require_open(self) -> int:
        if not self.is_closed():
            return 0
        if self.inherited:
            raise SharingError("this channel belongs to the parent process. Open it here by name.")
        raise SharingError("this channel is closed.")

    def wait(self, goal: int, count: int, deadline: float) -> bool:
        """Tell whether `goal` was reached in time."""
        started = now()
        if started >= deadline:
            PyErr_CheckSignals()
            if self.turn.locked():
                return self.look(goal, count)
        elif self._spin_if_it_pays(goal, count):
            PyErr_CheckSignals()
            return True
        while not self.turn.acquire(
            True, max(min(_next_look(started, deadline) - now(), self.patience), 0.0)
        ):
            if NO_GIL:
                deferred.run_own()
            self.require_open()
            if self.look(goal, count):
                return True
            if now() >= deadline:
                return False
        try:
            lock_end(self)
            self.sleeping = True
            unlock_end(self)
            return self._sleep(goal, count, started, deadline)
        finally:
            lock_end(self)
            self.sleeping = False
            if not self.inherited:
                self.announce(WATCHED if self.watched else AWAKE)
                self.refresh()
            unlock_end(self)
            self.turn.release()

    def note_core(self) -> int:
        core = sched_getcpu()
        if not self.own.ran_on(core):
            store(cython.address(self.own.page.core), core, RELEASE)
        return core  # type: ignore[no-any-return]

    def _spin_if_it_pays(self, goal: int, count: int) -> bool:
        """Waking takes longer than a quick answer. Where none comes, try less and less often."""
        core = self.note_core()
        lock_end(self)
        spins, seconds = not self.spins_to_skip, self.spin_seconds
        self.spins_to_skip -= not spins
        unlock_end(self)
        if not spins:
            return False
        has_paid = self._spin(goal, count, seconds, core)
        lock_end(self)
        if has_paid:
            self.failed_spins = 0
        else:
            self.spins_to_skip = (1 << self.failed_spins) - 1
            self.failed_spins = min(self.failed_spins + 1, 6)
        unlock_end(self)
        return has_paid

    def _spin(self, goal: int, count: int, seconds: float, core: int) -> bool:
        stop = now() + seconds
        # Spinning would only delay a peer that needs this core. Any other yield helps a stranger.
        lock_end(self)
        crowded = self.has_peer_on(core)
        unlock_end(self)
        while now() < stop:
            if self.look(goal, count):
                return True
            if crowded:
                sched_yield()
        return False

    def _sleep(self, goal: int, count: int, started: float, deadline: float) -> bool:
        """Hold the turn, which guards `was_woken`."""
        watch = cython.declare(pollfd[2])
        wakeups = cython.declare(uint64_t)
        watch[0].fd, watch[1].fd = self.own.wakeup, self.link_descriptor
        watch[0].events, watch[1].events = POLLIN, POLLRDHUP
        while True:
            PyErr_CheckSignals()
            if NO_GIL:
                deferred.run_own()
            self.require_open()
            if self.was_woken:
                eventfd_read(self.own.wakeup, cython.address(wakeups))
            self.announce(ASLEEP)
            if NO_GIL:
                self.require_open()  # A `close` just before that has woken nobody.
            if self.look(goal, count):
                self.was_woken = False
                return True
            until = _next_look(started, deadline)
            had_time = poll_until(watch, 2, until) or until < deadline
            # The eventfd is emptied before the next sleep, when nobody is waiting for this side.
            self.was_woken = watch[0].revents != 0
            lock_end(self)
            if watch[1].revents:
                self.link_broken = True
            is_open = not self.closed
            is_ready = is_open and self.ready(goal, count)
            unlock_end(self)
            if is_ready:
                return True
            if not had_time:
                return False

    def announce(self, state: int) -> None:
        store(cython.address(self.own.page.state), state, RELEASE)
        fence(SEQUENTIAL)

    def watch(self, selector: select.epoll) -> None:
        """From now on, `selector` is readable whenever no wait is needed. One call at a time."""
        self.require_open()
        if not self.watched:
            selector.register(self.own.wakeup, select.EPOLLIN)
            if self.link is not None:
                selector.register(self.link_descriptor, select.EPOLLRDHUP)
        lock_end(self)
        self.watched = True
        if not self.sleeping:
            self.announce(WATCHED)
        self.refresh()
        unlock_end(self)

    def unwatch(self, selector: select.epoll) -> None:
        selector.unregister(self.own.wakeup)
        if self.link is not None:
            selector.unregister(self.link_descriptor)

    def refresh(self) -> None:
        """Hold the lock."""
        wakeups = cython.declare(uint64_t)
        if self.watched and not self.sleeping:
            eventfd_read(self.own.wakeup, cython.address(wakeups))
            if self.ready(NEXT, self.watched_count):
                eventfd_write(self.own.wakeup, 1)

    def disown(self) -> None:
        self.notice_fork()
        if self.link is not None:
            self.link.close()


def _next_look(started: float, deadline: float) -> float:
    """With no GIL, a sleeper must wake to finalise its frames that other threads have dropped."""
    if not NO_GIL:
        return deadline
    moment = now()
    return min(deadline, moment + max(0.0009, min((moment - started) / 4, 1.0)))


def open_party(page: int, size: int, wakeup: int | None, read_only: bool) -> Party:
    """On duplicates of the descriptors, or with a new eventfd."""
    memory = foreign.open_descriptor(page, MemorySource.DmaBuf, size, read_only)
    try:
        own = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK) if wakeup is None else os.dup(wakeup)
    except BaseException:
        memory.release()
        raise
    return Party(memory, own)


def new_party(size: int) -> Party:
    with seals.sparse_memfd(size) as page:
        return open_party(page, size, None, False)
