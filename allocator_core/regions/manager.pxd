cimport cython

from allocator_core.ordering.timeline cimport Timeline
from allocator_core.pool.attachment cimport Attachment
from allocator_core.pool.blocks cimport Block, Origin, Place, origin_of, place_of
from allocator_core.pool.pool cimport Pool
from allocator_core.regions.allocation cimport Allocation, allocation_on
from allocator_core.regions.host_launches cimport HostLaunches
from allocator_core.system.atomics cimport Count, increase
from allocator_core.system.intervals cimport Intervals

cdef class MemoryManager(Attachment):
    cdef readonly Pool pool
    cdef readonly Timeline timeline
    cdef readonly Py_ssize_t view_alignment, word_size
    cdef readonly bint require_zero_copy
    cdef Count copy_total
    cdef public object imports
    cdef object untracker
    cdef Intervals segments, claims_by_address
    cdef dict claims
    cdef list abandoned
    cdef HostLaunches host_launches

    @cython.locals(place=Place, origin=Origin, allocation=Allocation)
    cdef Allocation allocation_of(self, Block *block)
    cdef void drop(self, Allocation allocation) noexcept
    @cython.locals(allocation=Allocation)
    cpdef bint collect(self, bint wait) except -1
