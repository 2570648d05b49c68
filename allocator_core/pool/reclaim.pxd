cimport cython

from allocator_core.pool.accounts cimport Accounts
from allocator_core.pool.blocks cimport INSPECT, RECYCLE
from allocator_core.pool.cache cimport RECYCLED, Cache
from allocator_core.pool.attachment cimport Attachment, HeldBlock, Progress
from allocator_core.pool.slabs cimport Slabs
from allocator_core.system.atomics cimport Flag
from allocator_core.system.mutex cimport hold, let_go
from allocator_core.system.pages cimport resident_eighths

@cython.final
cdef class Reclaimer:
    cdef Cache cache
    cdef Accounts accounts
    cdef Slabs slabs
    cdef Progress progress
    cdef object giving_back
    cdef list attachments, returned, leaving, unwrapped
    cdef bint has_retired
    cdef readonly Flag is_active
    cdef Py_ssize_t untouched_bytes

    @cython.locals(attachment=Attachment, is_left=bint, index=Py_ssize_t)
    cpdef bint reclaim(self, bint wait) except -1
    @cython.locals(held=HeldBlock, attachment=Attachment)
    cdef int _pass_on_returned(self) except -1
    @cython.locals(attachment=Attachment)
    cdef Attachment _attachment(self, Py_ssize_t index)
    cdef void _take_back(self, HeldBlock held) noexcept
    cpdef catch_up(self)
