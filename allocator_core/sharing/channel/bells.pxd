cimport cython

from allocator_core.system.atomics cimport Count, Flag
from allocator_core.system.waiting cimport Lock, now, pause

# gevent removes `select.epoll`.
cdef extern from "<sys/epoll.h>":
    struct epoll_event:
        unsigned events
    int epoll_create1(int flags)
    int epoll_ctl(int epoll, int operation, int descriptor, epoll_event *event)
    int EPOLL_CLOEXEC, EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLLIN

@cython.final
cdef class Bell:
    cdef object descriptor
    cdef readonly int number
    cpdef void ring(self) noexcept
    cpdef void clear(self) noexcept

@cython.no_gc
cdef class Waiter:
    cdef readonly Bell bell
    cdef readonly Lock lock
    cdef object epoll
    cdef int polled
    cdef long forks
    cdef Count listeners
    cdef int spins_to_skip, failed_spins
    cdef readonly Flag is_closed, is_selected

    cdef bint is_ready(self) except -1
    cdef int announce(self) except -1
    cpdef bint is_inherited(self) noexcept
    cpdef int require_open(self) except -1
    cpdef bint wait(self, double deadline) except -1
    @cython.locals(started=double, waited=double)
    cdef bint _spin(self) except -1
    @cython.locals(started=double, until=double, is_ready=bint)
    cdef bint _sleep(self, double deadline) except -1
    cdef int _listen(self, int more) except -1
    cpdef int refresh(self) except -1
    @cython.locals(is_ready=bint)
    cdef bint _update_bell(self) except -1
