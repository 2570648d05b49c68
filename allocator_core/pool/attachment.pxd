cimport cython

from allocator_core.pool.blocks cimport SHARED, Block, Origin, origin_of
from allocator_core.system.atomics cimport Count
from allocator_core.system.waiting cimport Lock

cdef class Progress:
    cdef readonly Lock lock
    cdef Count completed

    cdef int poll(self) except -1
    cdef bint reached(self, long long ticket) except -1
    cdef int settle(self, long long ticket) except -1
    cdef long long join(self) except -1

cpdef bint is_over(Progress progress, long long ticket, bint wait) except -1
cpdef final_ticket(Progress progress)

@cython.final
cdef class HeldBlock:
    cdef Block *block
    cdef list returned
    cdef Py_ssize_t stage
    cdef readonly object wrapper
    cdef readonly Py_ssize_t offset, size, capacity
    cdef readonly bint is_shared, was_exposed
    cdef public long long ticket

    cpdef let_go(self)

@cython.locals(held=HeldBlock, origin=Origin)
cdef HeldBlock hold_block(Block *block, list returned, bint was_exposed)

cdef class Attachment:
    cdef int allocated(self, Block *block) except -1
    cdef void freed(self, Block *block) noexcept
    cpdef bint keep(self, HeldBlock held) except -1
    cpdef bint collect(self, bint wait) except -1
