cimport cython

from allocator_core.regions.allocation cimport Allocation, Segment
from allocator_core.regions.coherence cimport (
    catch_up_with_owner, download, end_device_access, follow_events, follow_exposed_alias,
    last_event, mark_newer, publish
)
from allocator_core.regions.fingerprints cimport mark_changes
from allocator_core.regions.manager cimport MemoryManager
from allocator_core.system.arrays cimport make_read_only
from allocator_core.system.atomics cimport Flag
from allocator_core.system.interrupts cimport raise_later
from allocator_core.system.intervals cimport Interval, Intervals
from allocator_core.system.ranges cimport RangeSet
from allocator_core.system.threads cimport pthread_self

@cython.final
cdef class Claim(Interval):
    cdef MemoryManager manager
    cdef Allocation allocation
    cdef str mode
    cdef long long ticket
    cdef list transfers, pieces, fingerprints, earlier
    cdef unsigned long thread
    cdef bint writes
    cdef Flag is_view, is_open, is_ready, is_in_bare_use, ended_with_one_holder
    cdef object array

    @cython.locals(other=Claim)
    cdef int begin(self) except -1
    @cython.locals(other=Claim, left=RangeSet)
    cdef list _not_yet_the_hosts(self)
    cdef int _take(self, Py_ssize_t start, Py_ssize_t stop) except -1
    cdef int _unmap(self) except -1
    @cython.locals(other=Claim)
    cdef int _unmap_unless_relied_on(self) except -1
    @cython.locals(other=Claim)
    cdef bint _overlaps_an_open_claim(self) except -1
    cdef int wait(self) except -1
    cpdef end(self)
    cdef int _end(self) except -1
    cdef int _hand_to_device(self) except -1
    cdef bint has_writable_views(self) except -1

cdef bint _is_open_view(Claim claim) noexcept

@cython.locals(other=Allocation, shift=Py_ssize_t, claim=Claim)
cdef int find_others_views(Allocation allocation, Py_ssize_t start, Py_ssize_t stop, bint writes, list found) except -1
cdef int end_if_dropped(MemoryManager manager, list views) except -1

@cython.locals(claim=Claim)
cdef int _refuse_claimed(Allocation allocation, Py_ssize_t start, Py_ssize_t stop, bint writes, str action) except -1

@cython.locals(alias=Allocation, shift=Py_ssize_t)
cdef int refuse_overlap(Allocation allocation, Py_ssize_t start, Py_ssize_t stop, bint writes, str action) except -1

@cython.locals(claim=Claim)
cdef Claim open_claim(MemoryManager manager, Allocation allocation, Py_ssize_t start, Py_ssize_t stop, str mode, bint is_view)

@cython.locals(earlier=Claim)
cdef list open_claims(Claim newest)
cdef void abandon(Claim claim) noexcept

@cython.final
cdef class Listing(Interval):
    cdef Claim claim

@cython.locals(listing=Listing)
cdef int _list_by_address(Claim claim) except -1

cdef int _start_index(MemoryManager manager) except -1

@cython.locals(segment=Segment, listing=Listing)
cdef Claim claim_around(MemoryManager manager, Py_ssize_t start, Py_ssize_t stop)

@cython.locals(other=Allocation, claim=Claim, shift=Py_ssize_t, readers_count=bint)
cdef bint is_kept_from_device(Allocation allocation, bint writes) except -1
cdef bint _stays_with_host(Allocation allocation) except -1
