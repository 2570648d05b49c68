cimport cython

cdef struct Mutex:
    unsigned held
    Mutex *previous  # among those that are enrolled
    Mutex *following

cdef long _forks
cdef Mutex _enrolled
cdef double _SHORTEST_NAP, _LONGEST_NAP, _LONGEST_SLEEP

cdef double now() noexcept nogil
cdef long long nanoseconds() noexcept nogil
cdef void sleep_on(unsigned *word, unsigned expected, double seconds) noexcept nogil
cdef void wake_on(unsigned *word, int threads) noexcept nogil
@cython.locals(unused=cython.uint)
cdef void back_off(double waited, double spin_seconds) noexcept nogil
cdef int pause(double started, double spin_seconds) except -1
@cython.locals(started=double)
cpdef bint wait_until(object condition, double seconds=*, double spin_seconds=*) except -1
cpdef double deadline_after(object timeout) except -1

cdef enum:
    _FREE, _HELD, _CONTENDED

@cython.final
cdef class Lock:
    cdef unsigned state
    cdef unsigned long owner
    cdef Py_ssize_t depth

    cpdef bint is_mine(self) noexcept nogil
    cpdef bint try_enter(self) noexcept
    cdef int enter(self) except -1
    cdef void enter_regardless(self) noexcept
    cdef bint _wait(self) noexcept
    cpdef void leave(self) noexcept
    cdef void renew(self) noexcept
    cpdef bint call_if_free(self, object function) except -1
    @cython.locals(depth=Py_ssize_t)
    cpdef call_without(self, object function)

@cython.final
cdef class Exit:
    cdef Lock lock
    cdef Py_ssize_t depth
    cdef unsigned long thread

cpdef long fork_count() noexcept nogil
cdef void enrol(Mutex *mutex) noexcept nogil
cdef void unenrol(Mutex *mutex) noexcept nogil
cdef void _hold_mutexes() noexcept nogil
cdef void _release_mutexes() noexcept nogil
cdef void _count_fork() noexcept nogil
