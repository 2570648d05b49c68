cimport cython

from allocator_core.regions.allocation cimport Allocation, Segment
from allocator_core.system.atomics cimport Flag
from allocator_core.system.waiting cimport Lock
from allocator_core.system.threads cimport pthread_self

@cython.final
cdef class Use:
    cdef Allocation allocation
    cdef Py_ssize_t start, stop
    cdef unsigned long thread
    cdef bint writes
    cdef Flag has_ended

    cdef bint conflicts(self, Allocation allocation, Py_ssize_t start, Py_ssize_t stop, bint writes) except -1

@cython.final
cdef class HostLaunches:
    cdef Lock lock
    cdef list uses

    @cython.locals(use=Use)
    cdef Use begin(self, Allocation allocation, Py_ssize_t start, Py_ssize_t stop, bint writes)
    cdef int end(self, Use use) except -1
    @cython.locals(use=Use)
    cdef bint uses_segment(self, Segment segment) except -1
    @cython.locals(use=Use)
    cdef bint wait_once(self, Allocation allocation, Py_ssize_t start, Py_ssize_t stop, bint writes) except -1
    cdef int wait(self, Allocation allocation, Py_ssize_t start, Py_ssize_t stop, bint writes) except -1
    @cython.locals(use=Use)
    cdef int forget_other_threads(self) except -1
