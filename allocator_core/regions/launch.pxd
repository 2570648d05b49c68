cimport cython

from allocator_core.regions.allocation cimport Allocation
from allocator_core.regions.coherence cimport (
    await_alias_caches, begin_device_access, end_device_access, follow_exposed_alias,
    mark_newer, set_ticket, upload, write_back
)
from allocator_core.regions.host_launches cimport Use
from allocator_core.regions.claims cimport end_if_dropped, find_others_views, is_kept_from_device, refuse_overlap
from allocator_core.regions.manager cimport MemoryManager
from allocator_core.regions.region cimport MemoryRegion
from allocator_core.system.free_threading cimport NO_GIL

cpdef Py_ssize_t lead(MemoryRegion region) except -1
cpdef bint needs_scratch(MemoryRegion region) except -1
cpdef bint overlap(MemoryRegion first, MemoryRegion second) except -1

@cython.locals(region=MemoryRegion, index=Py_ssize_t)
cdef int _end_dropped_views(MemoryManager manager, list regions, list writes) except -1

@cython.locals(region=MemoryRegion, index=Py_ssize_t)
cpdef bint check_regions(MemoryManager manager, list regions, list writes) except -1

@cython.locals(other=MemoryRegion, alias=Allocation, shift=Py_ssize_t)
cdef int _refuse_second_writer(MemoryRegion region, list regions, list writes) except -1

@cython.locals(region=MemoryRegion)
cdef int _refuse_leak(list regions, list writes) except -1

@cython.locals(region=MemoryRegion, allocation=Allocation, index=Py_ssize_t, leases=object)
cpdef run_command(MemoryManager manager, object command, list regions, list writes)

@cython.locals(region=MemoryRegion, allocation=Allocation, index=Py_ssize_t)
cdef long long _spoilt_ticket(MemoryManager manager, list regions, list allocations, list writes) except -1

@cython.locals(region=MemoryRegion, early=Py_ssize_t)
cdef int _run_beside_maps(MemoryManager manager, object command, list regions, list writes) except -1

@cython.locals(allocation=Allocation, before=cython.longlong)
cdef int _hand_back(MemoryManager manager, list allocations) except -1

cdef object _view(MemoryRegion region, Allocation allocation)

@cython.locals(region=MemoryRegion, index=Py_ssize_t)
cdef int _await_host_launches(MemoryManager manager, list regions, list writes) except -1

@cython.locals(region=MemoryRegion, allocation=Allocation, use=Use, uses=list, writes=list, arrays=list)
cpdef run_on_host(MemoryManager manager, object function, list regions, list infos)

@cython.locals(use=Use)
cdef int _end_uses(MemoryManager manager, list uses) except -1
