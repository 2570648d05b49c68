cimport cython

from allocator_core.system.clock cimport now

cdef double _SHORTEST_NAP, _LONGEST_NAP, _LONGEST_SLEEP

cdef void sleep_on(unsigned *word, unsigned expected, double seconds) noexcept nogil
cdef void wake_on(unsigned *word, int threads) noexcept nogil
@cython.locals(unused=cython.uint)
cdef void back_off(double waited, double spin_seconds) noexcept nogil
cdef int pause(double started, double spin_seconds) except -1
@cython.locals(started=double)
cpdef bint wait_until(object condition, double seconds=*, double spin_seconds=*) except -1
