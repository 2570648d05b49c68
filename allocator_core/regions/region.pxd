cimport cython

from allocator_core.pool.blocks cimport Block
from allocator_core.pool.pool cimport Pool
from allocator_core.regions.allocation cimport Allocation, Lease, Segment
from allocator_core.regions.buffers cimport export_buffer
from allocator_core.regions.fingerprints cimport take_fingerprints
from allocator_core.regions.exporting cimport expose, share_descriptor
from allocator_core.regions.claims cimport Claim, abandon, open_claim, open_claims
from allocator_core.regions.mapping cimport Mapping, safety_net
from allocator_core.regions.pins cimport Pin, make_array, make_pin
from allocator_core.regions.tracked cimport show_in_tracemalloc
from allocator_core.regions.manager cimport MemoryManager

cdef object _ZERO
cdef tuple _MODES

@cython.final
cdef class MemoryRegion:
    cdef Block *block
    cdef Allocation allocation
    cdef MemoryManager manager
    cdef readonly object _backend
    cdef Py_ssize_t start
    cdef readonly Py_ssize_t size
    cdef Claim claim
    cdef readonly bint imported, read_only
    cdef Lease lease
    cdef object __weakref__

    cdef Allocation require_live(self)
    cdef bint is_freed(self) noexcept
    cdef object _live_backend(self)
    cdef int _await_host_launches(self, bint writes) except -1
    cpdef tuple _expose(self)
    cdef Allocation _require_unprotected(self, str action)
    @cython.locals(pin=Pin)
    cdef Pin _pin(self, Py_ssize_t size)
    cdef Claim _open_claim(self)
    @cython.locals(part=MemoryRegion, claim=Claim, pin=Pin, size=Py_ssize_t)
    cpdef _view(self, object info, bint writes)
    @cython.locals(part=MemoryRegion)
    cdef MemoryRegion _part(self, Py_ssize_t first, Py_ssize_t count)
    @cython.locals(mapping=Mapping, mapped=Claim)
    cpdef Mapping _map(self, object mode, bint blocking, object info)

@cython.locals(region=MemoryRegion)
cdef MemoryRegion make_region(MemoryManager manager, object backend, Allocation allocation, Py_ssize_t start, Py_ssize_t size)

@cython.locals(overflow=int)
cdef Py_ssize_t small_count(object number) noexcept

cdef class RegionSource:
    cdef public MemoryManager _manager
    cdef public Pool _pool

    @cython.final
    cdef int _acquire(self, MemoryRegion region, object size, object alignment) except -1

cdef MemoryManager manager_of(RegionSource backend)
