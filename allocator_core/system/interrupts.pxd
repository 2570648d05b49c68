cimport cython
from posix.signal cimport sigaction, sigaction_t

from allocator_core.system.waiting cimport now
from allocator_core.system.threads cimport pthread_self

@cython.final
cdef class Deferral:
    cdef unsigned long main_thread
    cdef int depth
    cdef double first_signal_at
    cdef dict handlers, pending

    @cython.locals(number=int)
    cdef int enter(self) except -1
    cdef int leave(self) except -1
    cdef int _restore(self) except -1

cdef int _set_handler(int number, object handler) except -1

cpdef object call_from_finaliser(object step)
cdef void raise_later(object interrupt) noexcept
cdef int _raise(void *error) except -1
