cimport cython

from allocator_core.system.arrays cimport array_on, make_read_only
from allocator_core.pool.blocks cimport Block, Slab
from allocator_core.regions.coherence cimport (
    catch_up_with_owner, download, end_device_access, follow_events, follow_exposed_alias,
    last_event, mark_newer, publish
)
from allocator_core.system.intervals cimport Interval, Intervals
from allocator_core.pool.pool cimport Pool

# Unlike an ordinary global, this one outlasts the wiping of the module.
cdef object _last_module

@cython.final
cdef class Claim(Interval):
    cdef Pool pool
    cdef Block block
    cdef str mode
    cdef long long ticket
    cdef list transfers
    cdef bint writes, is_open, is_ready
    cdef object array

    @cython.locals(other=Claim)
    cdef int begin(self) except -1
    cdef int wait(self) except -1
    cpdef end(self)
    cdef int _hand_to_device(self) except -1

@cython.locals(claim=Claim)
cdef int _refuse_claimed(Block block, Py_ssize_t start, Py_ssize_t stop, bint writes, str action) except -1

@cython.locals(alias=Block, shift=Py_ssize_t)
cdef int refuse_overlap(Block block, Py_ssize_t start, Py_ssize_t stop, bint writes, str action) except -1

@cython.locals(claim=Claim)
cdef Claim open_claim(Pool pool, Block block, Py_ssize_t start, Py_ssize_t stop, str mode)

@cython.final
cdef class Listing(Interval):
    cdef Claim claim

@cython.locals(listing=Listing)
cdef int _list_by_address(Claim claim) except -1

cdef int _start_index(Pool pool) except -1

@cython.locals(slab=Slab, listing=Listing)
cdef Claim claim_around(Pool pool, Py_ssize_t start, Py_ssize_t stop)

@cython.final
cdef class Pin:
    cdef Pool pool
    cdef Block block
    cdef object keep, lease
    cdef Py_ssize_t start, size
    cdef bint writable
    cdef Claim claim

@cython.locals(pin=Pin)
cdef Pin make_pin(Pool pool, Block block, Py_ssize_t start, Py_ssize_t size)

@cython.final
cdef class Mapping:
    cdef Claim claim
    cdef Pin pin
    cdef object info, taken

cdef object make_array(Pin pin, object info)
