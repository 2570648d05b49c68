cimport cython

from allocator_core.ordering.timeline cimport Timeline
from allocator_core.pool.blocks cimport Block, Origin, Place, origin_of, place_of
from allocator_core.pool.pool cimport Pool
from allocator_core.system.atomics cimport Count, Flag, exchange_count, increase
from allocator_core.system.intervals cimport Interval, Intervals

@cython.final
cdef class Segment(Interval):
    cdef readonly object access, storage, source
    cdef readonly Py_ssize_t address, open_claims
    cdef readonly bint protected, read_only, was_exposed, is_callers
    cdef Pool pool
    cdef Timeline timeline
    cdef Count last_ticket
    cdef dict views
    cdef list spare_pages
    cdef Intervals index
    cdef object released_storage

@cython.no_gc
cdef class Claim(Interval):
    cdef readonly str mode
    cdef readonly bint writes, is_view
    cdef readonly Flag is_open, is_ready
    cdef readonly list transfers
    cdef public object state

@cython.final
cdef class Claims:
    cdef readonly Intervals read_maps, write_maps, read_views, write_views
    cdef readonly Py_ssize_t count
    cdef list arriving, kernels, frozen

    cdef Intervals index_of(self, Claim claim)
    cpdef first_in_the_way(self, Py_ssize_t start, Py_ssize_t stop, bint writes, bint views_count)

@cython.final
cdef class Allocation(Interval):
    cdef Block *block
    cdef readonly Segment segment
    cdef public object access, state
    cdef readonly Py_ssize_t offset, address, capacity, size
    cdef readonly bint protected, shared
    cdef public bint has_gaps
    cdef Count holders, pins, device_exports, ticket
    cdef long long own_ticket, written
    cdef Flag exposed
    cdef readonly Claims claims
    cdef readonly list aliases

    cdef void retain(self) noexcept
    @cython.locals(holders=cython.longlong)
    cdef bint retain_if_held(self) noexcept
    @cython.locals(timeline=Timeline)
    cdef void drop(self) noexcept
    cdef void pin(self) noexcept
    @cython.locals(pool=Pool)
    cdef void unpin(self, bint is_device_export) noexcept
    cdef void note_device_export(self) noexcept
    @cython.locals(pool=Pool)
    cdef int mark_as_shared(self) except -1
    cpdef memory(self)
    cpdef view(self, Py_ssize_t start, Py_ssize_t size)
    @cython.locals(claims=Claims)
    cdef Claims all_claims(self)
    cpdef list with_aliases(self)
    @cython.locals(alias=Allocation)
    cpdef int set_ticket(self, long long ticket) except -1
    cpdef int follow(self, list events) except -1
    @cython.locals(alias=Allocation)
    cdef bint follow_exposed_alias(self) except -1
    cpdef last_event(self)
    cpdef bint is_busy(self) noexcept
    cpdef Py_ssize_t final_ticket(self, bint follows_owner) except -1
    cpdef int wait(self) except -1
    @cython.locals(alias=Allocation, must_wait=bint, is_written=bint)
    cpdef int wait_for_aliases(self) except -1
    cpdef int wait_for_segment(self) except -1
    cpdef int report_failure(self, bint reads) except -1

@cython.locals(allocation=Allocation)
cpdef Allocation allocation_on(Segment segment, Py_ssize_t offset, Py_ssize_t size)
@cython.locals(place=Place, origin=Origin, allocation=Allocation)
cdef Allocation allocation_of(Block *block)
