cimport cython

from allocator_core.sharing.layout cimport Goal, Presence, State
from allocator_core.system.free_threading cimport NO_GIL
from allocator_core.system.lifecycle cimport fork_count
from allocator_core.system.waiting cimport Lock, now, poll_until

@cython.final
cdef class Party:
    cdef object memory
    cdef Presence *page
    cdef readonly int descriptor, wakeup
    cdef bint wake(self) noexcept
    cdef bint ran_on(self, long long core) noexcept

@cython.no_gc
cdef class Waiter:
    cdef readonly Party own
    cdef readonly object link
    cdef Lock lock
    cdef long forks
    cdef object turn, __weakref__
    cdef int link_descriptor, spins_to_skip, failed_spins
    cdef double patience, spin_seconds
    cdef Py_ssize_t watched_count
    cdef bint watched, sleeping, was_woken, link_broken
    cdef bint closed, inherited

    cdef void notice_fork(self) noexcept
    cdef bint ready(self, Goal goal, Py_ssize_t count) noexcept
    cdef bint look(self, Goal goal, Py_ssize_t count) noexcept
    cdef bint has_peer_on(self, long long core) noexcept
    cdef bint is_closed(self) noexcept
    cpdef int require_open(self) except -1
    @cython.locals(core=cython.longlong)
    cdef long long note_core(self) noexcept
    cdef bint _spin_if_it_pays(self, Goal goal, Py_ssize_t count) noexcept
    @cython.locals(stop=double, crowded=bint)
    cdef bint _spin(self, Goal goal, Py_ssize_t count, double seconds, long long core) noexcept
    @cython.locals(started=double)
    cdef bint wait(self, Goal goal, Py_ssize_t count, double deadline) except -1
    cdef bint _sleep(self, Goal goal, Py_ssize_t count, double started, double deadline) except -1
    cdef void announce(self, State state) noexcept
    cdef void refresh(self) noexcept

cdef double SPIN_SECONDS, WAKING_SECONDS

cdef double _next_look(double started, double deadline) noexcept

# Inline, as they are on the hand-off's path.
cdef inline void notice_any_fork(Waiter end) noexcept:
    if end.forks != fork_count():
        end.notice_fork()

cdef inline void lock_end(Waiter end) noexcept:
    if NO_GIL:
        notice_any_fork(end)
        end.lock.enter_regardless()

cdef inline void unlock_end(Waiter end) noexcept:
    if NO_GIL:
        end.lock.leave()
