cimport cython

from allocator_core.pool.attachment cimport Attachment
from allocator_core.system.lifecycle cimport enrol
from allocator_core.system.mutex cimport Mutex, hold, let_go

ctypedef int (*RecordEvent)(size_t context, size_t event) noexcept nogil
ctypedef int (*WaitForEvent)(size_t event) noexcept nogil

cdef struct Live:
    size_t address, record, wait, context, event
    bint is_freed
    Live *following

ctypedef Live *LivePointer
ctypedef Live **Link

cdef struct Ledger:
    Mutex mutex
    Live *first
    bint has_freed

cdef Ledger _ledger
cdef dict _loans

cdef class CudaMalloc(Attachment):
    cdef object backend, cuda, finish, callback

    @cython.locals(live=LivePointer)
    cdef size_t _allocate(self, object size) except? 0
    cpdef bint collect(self, bint wait) except -1

@cython.locals(live=LivePointer)
cdef void _free(size_t address, size_t size, int device, void *stream) noexcept nogil
@cython.locals(live=LivePointer, freed=LivePointer, link=Link)
cdef int _end_freed_loans() except -1
