cimport cython

from allocator_core.system.threads cimport pthread_self
from allocator_core.system.waiting cimport sleep_on, wake_on

cdef enum:
    _FREE, _HELD, _CONTENDED

@cython.final
cdef class Lock:
    cdef unsigned state
    cdef unsigned long owner
    cdef Py_ssize_t depth

    cpdef bint is_mine(self) noexcept
    cpdef bint try_enter(self) noexcept
    cdef int enter(self) except -1
    cdef void enter_regardless(self) noexcept
    cdef bint _wait(self) noexcept
    cpdef void leave(self) noexcept
    cdef void renew(self) noexcept
    @cython.locals(depth=Py_ssize_t)
    cpdef call_without(self, object function)

@cython.final
cdef class Exit:
    cdef Lock lock
    cdef Py_ssize_t depth
    cdef unsigned long thread
