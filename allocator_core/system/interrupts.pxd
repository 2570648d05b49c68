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
    cdef object raised

    cdef void _note_arrival(self) noexcept
    cdef int hold(self, object interrupt) except -1
    @cython.locals(number=int)
    cdef int enter(self) except -1
    cdef int leave(self) except -1
    cdef int _restore(self) except -1

@cython.final
cdef class Finaliser:
    cdef object method

cdef Deferral _deferral

cdef object _graver(object first, object second)
cdef int _set_handler(int number, object handler) except -1

cpdef object call_from_finaliser(object step)
cdef object _call_whole(object step, tuple arguments)
cdef void raise_later(object interrupt) noexcept
cdef int _raise(void *delivery) except -1
cdef int _adopt_thread(void *unused) except -1
