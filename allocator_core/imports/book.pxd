cimport cython

from allocator_core.system.address_space cimport AddressSpace
from allocator_core.pool.blocks cimport Block, Slab
from allocator_core.regions.coherence cimport catch_up_with_owner
from allocator_core.system.intervals cimport Interval, Intervals
from allocator_core.pool.pool cimport Pool

@cython.final
cdef class Import(Interval):
    cdef Block block
    cdef object space, source, founder, place, witness
    cdef Import in_file
    cdef bint read_only, reusable, is_own
    cdef dict exports

@cython.final
cdef class Lease:
    cdef Imports book
    cdef Import entry
    cdef long long number, ticket

@cython.final
cdef class Imports:
    cdef Pool pool
    cdef AddressSpace addresses
    cdef readonly object lent_buffers
    cdef dict spaces, by_block, idle
    cdef list ended, unused
    cdef long long leases
    cdef Py_ssize_t idle_bytes, most_bytes, most_entries

    @cython.locals(known=Intervals)
    cdef list overlapping(self, object space, Py_ssize_t start, Py_ssize_t stop)
    @cython.locals(entry=Import)
    cdef Import find(self, object space, Py_ssize_t start, Py_ssize_t stop, object source, bint read_only)
    @cython.locals(entry=Import)
    cdef list make_way(self, object space, Py_ssize_t start, Py_ssize_t stop)
    @cython.locals(entry=Import, block=Block)
    cdef Import add(self, object space, Py_ssize_t start, object storage, bint reusable)
    cdef int note_place(self, Import entry, object place) except -1
    @cython.locals(other=Import)
    cdef int _link_aliases(self, object space, Py_ssize_t start, Block block) except -1
    @cython.locals(entry=Import, known=Intervals)
    cdef Import _enter(self, object space, Py_ssize_t start, Block block)
    @cython.locals(lease=Lease)
    cdef Lease lease(self, Import entry, object export)
    cpdef end_lease(self, Import entry, object number)
    @cython.locals(entry=Import)
    cpdef collect(self, bint wait)
    cdef int _evict(self, Import entry) except -1
    cdef int _release(self, Import entry) except -1
    @cython.locals(known=Intervals)
    cdef int _unlist(self, Import entry) except -1
    @cython.locals(other=Block)
    cpdef _forget(self, Import entry, object give_back)
    @cython.locals(entry=Import)
    cpdef note_export(self, Block block)
    @cython.locals(entry=Import)
    cpdef bint release_unpinned(self) except -1
