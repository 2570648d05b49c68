cimport cython

from allocator_core.access.allocation cimport Allocation, Segment
from allocator_core.imports.cache cimport Import, ImportCache, ImportLease
from allocator_core.regions.manager cimport MemoryManager
from allocator_core.regions.pins cimport Lease, Pin
from allocator_core.regions.region cimport (
    BufferExporter, MemoryRegion, RegionSource, make_region, manager_of, small_count
)

cdef object _MALLOC, _DMA_BUF, _PROTECTED, _GRALLOC, _ARRAY, _INTEGERS

cdef class Importer(RegionSource):
    pass

@cython.final
cdef class Export:
    cdef Py_buffer view
    cdef Export beneath
    cdef object base, held
    cdef bint is_numpys, is_on_heap

    cdef int take(self, object owner, int flags) except -1
    cdef void _release_view(self) noexcept

@cython.locals(export=Export, layout=bytes)
cdef Export export_of(object owner)

@cython.final
cdef class Request:
    cdef object backend, owner
    cdef MemoryManager manager
    cdef ImportCache cache
    cdef Py_ssize_t offset, size
    cdef bint is_trial

    @cython.locals(export=Export)
    cdef MemoryRegion take(self, object memory, object source)
    @cython.locals(region=MemoryRegion)
    cdef MemoryRegion own_region(self, MemoryRegion whole)
    cdef int fit(self, Py_ssize_t available) except -1
    @cython.locals(entry=Import, other=Import, flags=int, seals=int, least=Py_ssize_t, read_only=bint)
    cdef MemoryRegion descriptor(self, object descriptor, object source)
    @cython.locals(entry=Import, allocation=Allocation, stop=Py_ssize_t)
    cdef MemoryRegion host_memory(self, Py_ssize_t start, bint read_only, Export export)
    cdef object survey(self, Py_ssize_t start)
    @cython.locals(entry=Import, segment=Segment, stop=Py_ssize_t)
    cdef Import add_host_memory(self, Py_ssize_t start, bint read_only, object place, Export export)
    @cython.locals(segment=Segment)
    cdef Segment segment_under(self, Py_ssize_t start, Py_ssize_t stop)
    cdef bint is_all_of(self, Export export) except -1
    @cython.locals(entry=Import, pin=Pin)
    cdef MemoryRegion device_buffer(self, object buffer)
    @cython.locals(region=MemoryRegion, entry=Import)
    cdef MemoryRegion region(self, Allocation allocation, Py_ssize_t start, bint read_only, object export)

@cython.locals(count=Py_ssize_t)
cdef Py_ssize_t _count(object value, str name) except -1
cdef bint _is_unchanged(Import entry, Export export) except -1

cpdef watch_storage(MemoryRegion region, object owner)
cpdef require_callable(object on_release)
cpdef call_on_release(MemoryRegion region, object on_release)

@cython.locals(request=Request, region=MemoryRegion)
cdef MemoryRegion _import(
    RegionSource backend, object memory, object source, object size, object offset, bint is_trial
)
