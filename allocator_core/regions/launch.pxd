cimport cython

from allocator_core.access.allocation cimport Allocation
from allocator_core.access.interface cimport Access, access_of, would_undo_each_other
from allocator_core.ordering.timeline cimport Timeline
from allocator_core.regions.manager cimport LAUNCH, HostClaim, MemoryManager
from allocator_core.regions.pins cimport Pin
from allocator_core.regions.region cimport MemoryRegion, RegionSource, manager_of

@cython.locals(manager=MemoryManager)
cpdef submit(RegionSource backend, object command, list regions, list writes)
@cython.locals(region=MemoryRegion, index=Py_ssize_t)
cdef tuple _copied_with_gaps(list regions, list writes)

@cython.locals(region=MemoryRegion, allocation=Allocation, index=Py_ssize_t, is_protected=bint)
cdef int _check(MemoryManager manager, list regions, list writes) except -1
cdef bint _needs_scratch(MemoryRegion region, object command) except -1
cpdef bint _is_kept(MemoryRegion region, bint writes) except -1
@cython.locals(other=MemoryRegion, alias=Allocation, shift=Py_ssize_t)
cdef int _refuse_second_writer(MemoryRegion region, list regions, list writes) except -1
@cython.locals(region=MemoryRegion)
cdef int _refuse_leak(list regions, list writes) except -1
cpdef bint _may_overlap(MemoryRegion first, MemoryRegion second) except -1

@cython.locals(region=MemoryRegion, allocation=Allocation, index=Py_ssize_t, _leases=object)
cpdef _run(MemoryManager manager, object command, list regions, list writes)
@cython.locals(region=MemoryRegion, allocation=Allocation, access=Access, index=Py_ssize_t, lead=Py_ssize_t, is_exposed=bint, ticket=cython.longlong, spoilt=cython.longlong)
cdef int _enqueue(Timeline timeline, object command, list regions, list writes, list allocations) except -1
@cython.locals(region=MemoryRegion, allocation=Allocation, index=Py_ssize_t)
cdef long long _spoilt_ticket(Timeline timeline, list regions, list allocations, list writes) except -1
@cython.locals(allocation=Allocation)
cdef int _end_together(Timeline timeline, list allocations, long long ticket) except -1

@cython.locals(region=MemoryRegion, pin=Pin, claim=HostClaim, claims=list, writes=list, arrays=list)
cpdef run_on_host(MemoryManager manager, object function, list regions, list infos)
@cython.locals(claim=HostClaim)
cdef int _end_all(list claims) except -1
