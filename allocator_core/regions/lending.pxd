cimport cython

from allocator_core.regions.allocation cimport Allocation, Lease
from allocator_core.regions.claims cimport Claim
from allocator_core.regions.coherence cimport catch_up_with_owner, end_device_access
from allocator_core.regions.pins cimport Pin, unpin
from allocator_core.regions.region cimport MemoryRegion, make_region
from allocator_core.system.intervals cimport Intervals
from allocator_core.system.waiting cimport Lock

@cython.no_gc
cdef class FrameLease(Lease):
    cdef readonly MemoryRegion whole

@cython.locals(allocation=Allocation, region=MemoryRegion)
cpdef MemoryRegion lend(MemoryRegion whole, FrameLease lease, Py_ssize_t size, bint read_only)
cpdef lease_of(MemoryRegion region)
cpdef Lock lock_of(MemoryRegion region)
cpdef end_maps(MemoryRegion region)
@cython.locals(allocation=Allocation)
cpdef revoke(MemoryRegion region)
@cython.locals(allocation=Allocation, holders=Py_ssize_t)
cpdef bint has_parts(MemoryRegion whole) except -1
cpdef Py_ssize_t count_pins(MemoryRegion region) except -1
@cython.locals(guard=Claim, allocation=Allocation)
cpdef set_has_readers(MemoryRegion whole, bint has_readers)
cpdef bint may_be_busy(MemoryRegion region) noexcept
@cython.locals(lock=Lock)
cpdef bint poll_commands(MemoryRegion region) except -1
cpdef finish_writes(MemoryRegion region)
cpdef mark_as_arrival(MemoryRegion region, bint will_recur)
cpdef mark_as_snapshot(MemoryRegion region, str advice)
cpdef int descriptor_number(MemoryRegion region) except? -2
cpdef close_descriptor(MemoryRegion region)
@cython.locals(pin=Pin)
cpdef stop_keeping(object stored)
@cython.locals(lock=Lock)
cpdef bint try_to_free(MemoryRegion whole) except -1
cpdef count_copy(MemoryRegion region, object size, object cause)
