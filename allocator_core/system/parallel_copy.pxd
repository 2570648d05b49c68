cimport cython

from allocator_core.system cimport atomics, threads

cdef extern from "pthread.h":
    int pthread_join(threads.pthread_t thread, void **result) noexcept nogil

cdef enum:
    _PIECE = 256 << 10
    _MOST_PIECES = 128

cdef struct Job:
    char *target
    const char *source
    Py_ssize_t size, pieces
    Py_ssize_t taken  # how many pieces, counted on past the last
    Py_ssize_t helpers  # yet to be started
    unsigned char is_done[_MOST_PIECES]

@cython.final
cdef class ParallelCopy:
    cdef Job job
    cdef object arrays
    cdef threads.pthread_t helper
    cdef bint has_helper

@cython.locals(piece=Py_ssize_t, start=Py_ssize_t)
cdef bint _copy_a_piece(Job *job) noexcept nogil
cdef bint _start_helper(Job *job, threads.pthread_t *helper) noexcept nogil
@cython.locals(has_next=bint)
cdef void *_help(void *job) noexcept nogil
