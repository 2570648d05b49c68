cimport cython

from allocator_core.backends.opencl.pyopencl_internals cimport address_in_loader
from allocator_core.pool.attachment cimport Attachment
from allocator_core.access.allocation cimport Allocation, allocation_of
from allocator_core.access.interface cimport hand_to_owner
from allocator_core.regions.manager cimport MemoryManager, show_in_tracemalloc
from allocator_core.regions.pins cimport Pin, make_pin
from allocator_core.regions.region cimport MemoryRegion, small_count

ctypedef int (*GetBufferInfo)(size_t buffer, unsigned query, size_t size, void *answer, size_t *answered) noexcept nogil

cdef enum:
    _CACHE_WAY = 4096
    _LEAST_STAGGERED = 16384
    _REMEMBERED = 1024

cdef GetBufferInfo _get_buffer_info
cdef unsigned _REFERENCE_COUNT, _MAP_COUNT
cdef object _from_int_ptr, _last_module

@cython.final
cdef class SubBuffer:
    cdef object int_ptr
    cdef size_t handle
    cdef unsigned wrappers
    cdef bint counts_maps

    cdef bint seems_mapped(self) noexcept
    cdef unsigned _count(self, unsigned query) noexcept

@cython.final
cdef class Export:
    cdef Exporter exporter
    cdef SubBuffer sub_buffer
    cdef object view
    cdef readonly Pin pin
    cdef readonly Py_ssize_t origin
    cdef bint is_counted

    cpdef note_release(self)

cdef class Exporter(Attachment):
    cdef MemoryManager manager
    cdef readonly object mapped_exports
    cdef object buffer_class

    cpdef bint collect(self, bint wait) except -1
    cpdef export(self, MemoryRegion region)
    @cython.locals(sub_buffer=SubBuffer, export=Export)
    cdef wrap(self, object view, Pin pin, Py_ssize_t origin)

@cython.final
cdef class ArrayAllocator:
    cdef Exporter exporter
    cdef object allocate
    cdef Py_ssize_t unit, largest, turn
    cdef bint staggers, is_direct
    cdef Py_ssize_t[_REMEMBERED] addresses, starts

    @cython.locals(manager=MemoryManager, region=MemoryRegion, allocation=Allocation, pin=Pin, start=Py_ssize_t)
    cpdef buffer(self, object size)
    cdef Py_ssize_t _slack(self, Py_ssize_t size) noexcept
    @cython.locals(index=Py_ssize_t)
    cdef Py_ssize_t _start(self, Allocation allocation, Py_ssize_t slack) noexcept
