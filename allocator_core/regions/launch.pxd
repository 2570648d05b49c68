cimport cython

from allocator_core.pool.blocks cimport Block
from allocator_core.regions.coherence cimport (
    begin_device_access, end_device_access, follow_exposed_alias,
    mark_newer, set_ticket, upload, write_back
)
from allocator_core.regions.mapping cimport refuse_overlap
from allocator_core.pool.pool cimport Pool
from allocator_core.regions.region cimport MemoryRegion

cpdef Py_ssize_t lead(MemoryRegion region) except -1
cpdef bint needs_scratch(MemoryRegion region) except -1
cpdef bint overlap(MemoryRegion first, MemoryRegion second) except -1

@cython.locals(region=MemoryRegion, index=Py_ssize_t)
cpdef bint check_regions(Pool pool, list regions, list writes) except -1

@cython.locals(other=MemoryRegion, alias=Block, shift=Py_ssize_t)
cdef int _refuse_second_writer(MemoryRegion region, list regions, list writes) except -1

@cython.locals(region=MemoryRegion)
cdef int _refuse_leak(list regions, list writes) except -1

@cython.locals(region=MemoryRegion, block=Block, index=Py_ssize_t, leases=object)
cpdef run_command(Pool pool, object command, list regions, list writes)

@cython.locals(region=MemoryRegion, block=Block, index=Py_ssize_t)
cdef long long _spoilt_ticket(Pool pool, list regions, list blocks, list writes) except -1

@cython.locals(key=tuple)
cdef object _view(MemoryRegion region, Block block)
