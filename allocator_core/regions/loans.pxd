cimport cython

from allocator_core.pool.attachment cimport Attachment
from allocator_core.regions.allocation cimport Allocation, Lease
from allocator_core.regions.coherence cimport (
    catch_up_with_owner, count_copy, mark_newer, set_ticket, track, upload
)
from allocator_core.regions.manager cimport MemoryManager
from allocator_core.regions.claims cimport end_if_dropped, find_others_views, refuse_overlap
from allocator_core.regions.pins cimport Pin, make_pin
from allocator_core.regions.region cimport MemoryRegion, make_region
from allocator_core.system.free_threading cimport NO_GIL
from allocator_core.system.interrupts cimport raise_later
from allocator_core.system.intervals cimport Interval, Intervals

@cython.final
cdef class Record(Interval):
    cdef Pin pin
    cdef object event, source
    cdef long long ticket
    cdef bint is_marked

cdef class Loans(Attachment):
    cdef MemoryManager manager
    cdef readonly object borrower
    cdef object generation, is_finalizing
    cdef dict counts, originals, slab_addresses
    cdef list returned
    cdef Intervals by_address

    @cython.locals(allocation=Allocation, loan=Loan)
    cpdef Loan lend(self, MemoryRegion region, Py_ssize_t size)
    @cython.locals(record=Record, loan=Loan)
    cdef Loan _open(self, Allocation allocation, Py_ssize_t start, Py_ssize_t size)
    cdef Py_ssize_t _address_of(self, Allocation allocation) except -1
    @cython.locals(record=Record, allocation=Allocation, start=Py_ssize_t)
    cpdef MemoryRegion region_at(self, object backend, Py_ssize_t address, Py_ssize_t size, object source)
    @cython.locals(allocation=Allocation)
    cpdef mirror(self, MemoryRegion region, Py_ssize_t address, object source)
    cdef MemoryRegion _as_import(self, MemoryRegion region, object source)
    cpdef before_use(self, Allocation allocation, Py_ssize_t start, Py_ssize_t stop, bint reads)
    cpdef after_use(self, Allocation allocation, Py_ssize_t start, Py_ssize_t stop, bint wrote)
    cdef int _hand_over(self, Allocation allocation, Py_ssize_t start, Py_ssize_t stop) except -1
    cdef int _copy(self, Py_ssize_t target, Py_ssize_t source, Py_ssize_t size) except -1
    cdef int _take_back(self, Record record) except -1
    @cython.locals(record=Record)
    cpdef bint collect(self, bint wait) except -1
    cdef bint _is_over(self, Record record, bint wait) except -1
    @cython.locals(allocation=Allocation)
    cdef int _forget(self, Record record) except -1

@cython.final
cdef class Loan(Lease):
    cdef Loans loans
    cdef Record record
    cdef object source
    cdef readonly Py_ssize_t address

cdef int _trust_device(Allocation allocation, Py_ssize_t start, Py_ssize_t stop) except -1
