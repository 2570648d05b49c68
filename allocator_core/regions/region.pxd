cimport cython

from allocator_core.access.allocation cimport Allocation, allocation_of
from allocator_core.access.interface cimport Access, access_of, hand_to_owner, share_with_others
from allocator_core.pool.blocks cimport Block
from allocator_core.pool.pool cimport Pool
from allocator_core.regions.manager cimport (
    MAP, VIEW, WAIT, HostClaim, MemoryManager, show_in_tracemalloc
)
from allocator_core.regions.pins cimport Lease, Mapping, Pin, make_pin, safety_net
from allocator_core.system.waiting cimport Lock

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
    cdef set maps
    cdef readonly bint imported, read_only
    cdef Lease lease
    cdef object __weakref__

    cdef Allocation require_live(self)
    cdef bint is_freed(self) noexcept
    cpdef _live_backend(self)
    cdef Allocation _require_usable(self, str action)
    cdef Py_ssize_t _size_of(self, object info) except -1
    @cython.locals(pin=Pin)
    cdef Pin _pin(self, Py_ssize_t size)
    @cython.locals(pin=Pin)
    cdef Pin _pin_for_host(self, Py_ssize_t size)
    cdef HostClaim _open_map(self)
    cpdef int _add_lease(self, Lease lease) except -1
    cdef int _refresh_device(self) except -1
    cpdef Py_ssize_t _lead(self) except -1
    @cython.locals(mapping=Mapping, mapped=HostClaim, claim=HostClaim, size=Py_ssize_t, manager=MemoryManager, allocation=Allocation)
    cpdef Mapping _map(self, object mode, bint blocking, object info, bint is_users)
    @cython.locals(claim=HostClaim)
    cpdef unmap(self)
    @cython.locals(pin=Pin, size=Py_ssize_t, stop=Py_ssize_t, manager=MemoryManager)
    cpdef _view(self, object info, bint is_users)
    @cython.locals(part=MemoryRegion)
    cpdef MemoryRegion _part(self, Py_ssize_t first, Py_ssize_t count, bint is_import)
    @cython.locals(lease=Lease, lock=Lock, pool=Pool, allocation=Allocation)
    cpdef free(self)
    @cython.locals(pin=Pin, allocation=Allocation, manager=MemoryManager)
    cdef int _share(self) except -1
    @cython.locals(pin=Pin, allocation=Allocation, manager=MemoryManager, access=Access)
    cpdef tuple _expose(self)

@cython.locals(region=MemoryRegion)
cdef MemoryRegion make_region(MemoryManager manager, object backend, Allocation allocation, Py_ssize_t start, Py_ssize_t size)

@cython.locals(overflow=int)
cdef Py_ssize_t small_count(object number) noexcept

cdef int _export_buffer(object exporter, Py_buffer *buffer, int flags) except -1

cdef class BufferExporter:
    pass

cdef class RegionSource:
    cdef public MemoryManager _manager
    cdef public Pool _pool

    @cython.final
    cdef int _acquire(self, MemoryRegion region, object size, object alignment) except -1

cpdef MemoryManager manager_of(RegionSource backend)
