cimport cython

from allocator_core.access.allocation cimport Allocation, Segment, allocation_on
from allocator_core.access.interface cimport end_owners_turn
from allocator_core.pool.attachment cimport Attachment
from allocator_core.pool.pool cimport Pool
from allocator_core.regions.manager cimport WAIT, MemoryManager
from allocator_core.regions.pins cimport Lease, prepare_private_pages
from allocator_core.regions.region cimport MemoryRegion, make_region
from allocator_core.system.intervals cimport Interval, Intervals
from allocator_core.system.waiting cimport Lock

@cython.final
cdef class Import(Interval):
    cdef readonly Allocation allocation
    cdef readonly object source, place
    cdef public object founder, witness
    cdef object space
    cdef Import in_file
    cdef bint read_only, reusable, is_stale
    cdef readonly bint is_own
    cdef readonly dict exports

cdef class ImportLease(Lease):
    cdef ImportCache cache
    cdef Import entry
    cdef long long number, ticket

cdef class ImportCache(Attachment):
    cdef MemoryManager manager
    cdef Pool pool
    cdef Lock lock
    cdef dict spaces, by_allocation, idle
    cdef list ended, unused
    cdef long long leases
    cdef Py_ssize_t idle_bytes, most_bytes, most_entries

    @cython.locals(known=Intervals)
    cdef list overlapping(self, object space, Py_ssize_t start, Py_ssize_t stop)
    @cython.locals(entry=Import)
    cpdef Import find(self, object space, Py_ssize_t start, Py_ssize_t stop, object source, bint read_only)
    @cython.locals(entry=Import)
    cpdef list make_way(self, object space, Py_ssize_t start, Py_ssize_t stop)
    @cython.locals(entry=Import, allocation=Allocation)
    cpdef Import add(self, object space, Py_ssize_t start, object storage, bint reusable, object place)
    @cython.locals(other=Import)
    cdef int _link_aliases(self, object space, Py_ssize_t start, Allocation allocation) except -1
    @cython.locals(entry=Import, known=Intervals)
    cdef Import _enter(self, object space, Py_ssize_t start, Allocation allocation)
    cpdef MemoryRegion region(self, object backend, Allocation allocation, Py_ssize_t start, Py_ssize_t size, bint read_only, object export)
    @cython.locals(lease=ImportLease)
    cdef ImportLease _lease(self, Import entry, object export)
    cpdef tuple end_lease(self, Import entry, object number)
    cdef int _note_unused(self, Import entry) except -1
    cdef bint _is_overfull(self) except -1
    cdef int end_leases_if_unused(self, Import entry) except -1
    @cython.locals(entry=Import)
    cpdef bint collect(self, bint wait) except -1
    cdef int _expire(self, Import entry) except -1
    cdef int _evict(self, Import entry) except -1
    @cython.locals(segment=Segment)
    cdef int _release(self, Import entry) except -1
    @cython.locals(known=Intervals)
    cdef int _unlist(self, Import entry) except -1
    @cython.locals(other=Allocation)
    cpdef _forget(self, Import entry, object give_back)
    @cython.locals(entry=Import)
    cpdef note_shared(self, Allocation allocation)
    @cython.locals(entry=Import)
    cpdef bint release_unpinned(self) except -1
