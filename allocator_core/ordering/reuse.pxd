cimport cython

from allocator_core.ordering.timeline cimport Timeline
from allocator_core.pool.attachment cimport Attachment, HeldBlock

cdef Py_ssize_t _MOST_WAITING_BYTES

cdef class ReuseOrder(Attachment):
    cdef Timeline timeline
    cdef list unmarked, marked
    cdef Py_ssize_t waiting_bytes

    cpdef bint collect(self, bint wait) except -1
    @cython.locals(held=HeldBlock)
    cdef int _let_go(self, list blocks, long long ticket) except -1
