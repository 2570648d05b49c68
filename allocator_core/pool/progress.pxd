from allocator_core.system.atomics cimport Count
from allocator_core.system.lock cimport Lock

cdef class Progress:
    cdef readonly Lock lock
    cdef Count completed

    cdef int poll(self) except -1
    cdef bint reached(self, long long ticket) except -1
    cdef int settle(self, long long ticket) except -1
    cdef long long join(self) except -1

cpdef bint is_over(Progress progress, long long ticket, bint wait) except -1
cpdef final_ticket(Progress progress)
