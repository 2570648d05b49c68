cimport cython

from allocator_core.system.clock cimport now
from allocator_core.system.polling cimport pollfd

cdef double _SHORTEST_NAP, _LONGEST_NAP, _LONGEST_SLEEP

cdef void sleep_on(unsigned *word, unsigned expected, double seconds) noexcept nogil
cdef void wake_on(unsigned *word, int threads) noexcept nogil
@cython.locals(unused=cython.uint)
cdef void back_off(double waited, double spin_seconds) noexcept nogil
cdef int pause(double started, double spin_seconds) except -1
@cython.locals(started=double)
cpdef bint wait_until(object condition, double seconds=*, double spin_seconds=*) except -1
cpdef double deadline_after(object timeout) except -1
@cython.locals(milliseconds=int, index=int)
cdef bint poll_until(pollfd *watch, int count, double deadline) noexcept
cpdef bint wait_for_descriptor(int descriptor, short events, double deadline) except -1
