cimport cython

from allocator_core.pool.blocks cimport Block
from allocator_core.regions.coherence cimport (
    catch_up_with_owner, end_device_access, publish, write_back
)
from allocator_core.regions.mapping cimport (
    Claim, Mapping, Pin, make_array, make_pin, open_claim
)
from allocator_core.pool.observer cimport show_in_tracemalloc
from allocator_core.pool.pool cimport Pool

cdef object _ZERO
cdef tuple _MODES

@cython.final
cdef class MemoryRegion:
    cdef Block block
    cdef Pool pool
    cdef readonly object _backend
    cdef Py_ssize_t start
    cdef readonly Py_ssize_t size
    cdef Claim claim
    cdef readonly bint imported, read_only
    cdef object lease
    cdef object __weakref__

    cdef Block require_live(self)
    cdef Block _require_unprotected(self, str action)
    @cython.locals(pin=Pin)
    cdef Pin _pin(self, Py_ssize_t size)
    @cython.locals(mapping=Mapping)
    cpdef Mapping _map(self, object mode, bint blocking, object info)

@cython.locals(region=MemoryRegion)
cdef MemoryRegion make_region(Pool pool, object backend, Block block, Py_ssize_t start, Py_ssize_t size)

@cython.locals(overflow=int)
cdef Py_ssize_t small_count(object number) noexcept

cdef class RegionSource:
    cdef public Pool _pool

    @cython.final
    cdef Block _acquire(self, object size, object alignment)

cdef Pool pool_of(RegionSource backend)
