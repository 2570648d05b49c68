cimport cython

from allocator_core.access.allocation cimport Allocation, Claims
from allocator_core.access.interface cimport access_of, end_owners_turn, is_up_to_date
from allocator_core.regions.manager cimport LOAN, MAP, MemoryManager, Readers
from allocator_core.regions.pins cimport Lease, Pin, call_at_end
from allocator_core.regions.region cimport MemoryRegion, RegionSource, make_region
from allocator_core.system.waiting cimport Lock

@cython.no_gc
cdef class FrameLease(Lease):
    cdef readonly MemoryRegion whole

@cython.final
cdef class Frozen:
    cdef Pin pin
    cdef Readers readers
    cdef list notices
    cdef readonly bint has_writable_view

    @cython.locals(lease=Lease)
    cdef int _stand_in(self) except -1
    @cython.locals(pin=Pin)
    cpdef end(self)

@cython.locals(allocation=Allocation, region=MemoryRegion)
cpdef MemoryRegion lend(MemoryRegion whole, FrameLease lease, Py_ssize_t size, bint read_only)
@cython.locals(lease=Lease)
cpdef lease_of(MemoryRegion region)
@cython.locals(frozen=Frozen, readers=Readers, manager=MemoryManager, allocation=Allocation, alias=Allocation, shift=Py_ssize_t, claims=Claims, stop=Py_ssize_t)
cpdef Frozen freeze(MemoryRegion region)
@cython.locals(allocation=Allocation)
cpdef own_descriptor(MemoryRegion region)
@cython.locals(allocation=Allocation, holders=Py_ssize_t)
cpdef bint has_parts(MemoryRegion whole) except -1
cpdef Py_ssize_t count_pins(MemoryRegion region) except -1
cpdef bint may_be_busy(MemoryRegion region) noexcept
@cython.locals(lock=Lock, allocation=Allocation)
cpdef bint poll_commands(MemoryRegion region) except -1
@cython.locals(allocation=Allocation)
cpdef finish_writes(MemoryRegion region)
cpdef mark_as_arrival(MemoryRegion region, bint will_recur)
cpdef mark_as_snapshot(MemoryRegion region, str advice)
@cython.locals(lease=Lease)
cpdef bint is_recycled(MemoryRegion region) except -1
cpdef bint is_coherent(MemoryRegion region) except -1
cpdef int descriptor_number(MemoryRegion region) except? -2
cpdef close_descriptor(MemoryRegion region)
@cython.locals(pin=Pin)
cpdef stop_keeping(object stored)
@cython.locals(lock=Lock)
cpdef bint try_to_free(MemoryRegion whole) except -1
cpdef count_copy(MemoryRegion region, object size, object cause)

cpdef wait_for_segment(MemoryRegion region)
@cython.locals(pin=Pin)
cpdef tuple hold(MemoryRegion region, Py_ssize_t size, bint is_written)
cpdef MemoryRegion region_on(RegionSource backend, Allocation allocation, Py_ssize_t start, Py_ssize_t size)
cpdef mark_as_import(MemoryRegion region, Lease lease, bint read_only)
