cimport cython

from allocator_core.imports.book cimport ImportLease
from allocator_core.pool.pool cimport Pool
from allocator_core.regions.allocation cimport Allocation, Lease
from allocator_core.regions.coherence cimport catch_up_with_owner, end_device_access
from allocator_core.regions.claims cimport Claim
from allocator_core.regions.pins cimport Pin, unpin
from allocator_core.regions.region cimport MemoryRegion
from allocator_core.system.free_threading cimport NO_GIL
from allocator_core.system.intervals cimport Intervals
from allocator_core.system.waiting cimport Lock

@cython.no_gc
cdef class FrameLease(Lease):
    cdef MemoryRegion whole

@cython.locals(allocation=Allocation)
cdef MemoryRegion lend(MemoryRegion region, MemoryRegion whole, FrameLease lease, bint read_only)
cdef object lease_of(MemoryRegion region)
cdef int unmap(MemoryRegion region) except -1
@cython.locals(allocation=Allocation)
cdef int revoke(MemoryRegion region) except -1
@cython.locals(allocation=Allocation, holders=Py_ssize_t)
cdef bint has_parts(MemoryRegion whole) except -1
@cython.locals(guard=Claim, allocation=Allocation)
cdef object forbid_writes(MemoryRegion whole)
cdef bint has_arrays(MemoryRegion region) except -1
@cython.locals(allocation=Allocation)
cdef int allow_writes(MemoryRegion whole, object guard) except -1
cdef bint may_be_busy(MemoryRegion region) noexcept
@cython.locals(lock=Lock)
cpdef bint poll_commands(MemoryRegion region) except -1
cpdef finish_writes(MemoryRegion region)
cpdef bint is_in_channel(MemoryRegion region) except -1
cpdef mark_as_arrival(MemoryRegion region)
cpdef mark_as_snapshot(MemoryRegion region)
cpdef keep_out_of_cache(MemoryRegion region)
cpdef close_descriptor(MemoryRegion region)
cpdef backend_of(MemoryRegion region)
@cython.locals(pin=Pin)
cpdef stop_keeping(object stored)
@cython.locals(lock=Lock)
cpdef bint try_to_free(MemoryRegion whole) except -1
cpdef count_copy(MemoryRegion region, object size, object cause)
@cython.locals(pool=Pool)
cpdef release_dropped_soon(object backend)

# The backend's lock, for a step that only the GIL keeps whole on other builds. Not for finalisers.
cdef inline void lock_backend(MemoryRegion region) noexcept:
    if NO_GIL:
        region.manager.timeline.lock.enter_regardless()

cdef inline void unlock_backend(MemoryRegion region) noexcept:
    if NO_GIL:
        region.manager.timeline.lock.leave()
