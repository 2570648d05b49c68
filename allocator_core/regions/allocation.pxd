cimport cython

from allocator_core.pool.blocks cimport Block
from allocator_core.system.atomics cimport Count, Flag, exchange_count, increase
from allocator_core.system.intervals cimport Interval, Intervals
from allocator_core.system.ranges cimport RangeSet

@cython.final
cdef class Segment(Interval):
    cdef readonly object storage, host, source
    cdef readonly Py_ssize_t address, size, open_claims
    cdef readonly bint zero_copy, protected, bracketed, was_exposed
    cdef Count last_ticket
    cdef bint is_callers
    cdef dict views
    cdef Intervals index
    cdef object released_storage

@cython.final
cdef class Allocation:
    cdef Block *block
    cdef readonly Segment segment
    cdef readonly Py_ssize_t offset, capacity, size
    cdef Count holders, pins, device_exports, ticket
    cdef long long own_ticket, written, returned_at
    cdef Flag exposed
    cdef bint shared
    cdef Intervals claims
    cdef list aliases
    cdef RangeSet host_newer, device_newer, initialised, returning

    cdef void retain(self) noexcept
    @cython.locals(holders=cython.longlong)
    cdef bint retain_if_held(self) noexcept

@cython.locals(allocation=Allocation)
cpdef Allocation allocation_on(Segment segment, Py_ssize_t offset, Py_ssize_t size)

# Said here too, or the collector would track subclasses in other modules.
@cython.no_gc
cdef class Lease:
    cdef public Py_ssize_t extent
    cdef public object advice
    cdef bint counts_views

    cpdef wait(self)
    cpdef after_free(self)
