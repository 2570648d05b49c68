cimport cython
from libc.stdint cimport int64_t

from allocator_core.pool.attachment cimport Attachment
from allocator_core.pool.blocks cimport Block, origin_of, place_of
from allocator_core.pool.pool cimport Pool

cdef class EventLog(Attachment):
    cdef readonly Pool pool
    cdef readonly object events
    cdef public bint failed
    cdef int64_t origin
    cdef bint is_stopped

    cdef void _append(
        self, object kind, size_t key, Py_ssize_t size, object detail, Block *new
    ) noexcept
