cimport cython

from allocator_core.backends.opencl.pyopencl_internals cimport address_in_loader
from allocator_core.pool.attachment cimport Attachment
from allocator_core.access.allocation cimport Allocation, Segment, allocation_of
from allocator_core.access.interface cimport Access
from allocator_core.ordering.timeline cimport Timeline
from allocator_core.pool.blocks cimport Block, Origin, origin_of, place_of
from allocator_core.pool.pool cimport Pool
from allocator_core.regions.manager cimport MemoryManager, show_in_tracemalloc
from allocator_core.regions.pins cimport Pin, make_pin
from allocator_core.regions.region cimport MemoryRegion, small_count

ctypedef int (*GetBufferInfo)(size_t buffer, unsigned query, size_t size, void *answer, size_t *answered) noexcept nogil

cdef enum:
    _CACHE_WAY = 4096
    _LEAST_STAGGERED = 16384
    _REMEMBERED = 4096
    _RECENT_BITS = 12

# Borrowed `SubBuffer`s, by a hash of a block's address and an array's size. The GIL guards it.
cdef void *_recent[1 << _RECENT_BITS]
cdef unsigned long long _MULTIPLIER
cdef GetBufferInfo _get_buffer_info
cdef unsigned _REFERENCE_COUNT, _MAP_COUNT
cdef object _from_int_ptr, _last_module

@cython.final
cdef class SubBuffer:
    cdef object int_ptr
    cdef size_t handle
    cdef unsigned wrappers
    cdef bint counts_maps
    cdef void *view
    cdef object views
    cdef Py_ssize_t address, start, size

    cdef void serve_block(self, Allocation allocation, Py_ssize_t start) noexcept
    cdef void _forget_block(self) noexcept
    cdef bint seems_mapped(self) noexcept
    cdef unsigned _count(self, unsigned query) noexcept

@cython.final
cdef class Export:
    cdef Exporter exporter
    cdef SubBuffer sub_buffer
    cdef object view
    cdef Block *block
    cdef Pin pin
    cdef Py_ssize_t start, origin
    cdef bint is_counted

    cpdef note_release(self)
    @cython.locals(manager=MemoryManager, allocation=Allocation)
    cdef Pin take_pin(self)

cdef class Exporter(Attachment):
    cdef MemoryManager manager
    cdef readonly object mapped_exports
    cdef object buffer_class

    cpdef bint collect(self, bint wait) except -1
    cpdef export(self, MemoryRegion region)
    @cython.locals(export=Export)
    cdef wrap(self, object view, Pin pin, Py_ssize_t origin)
    cdef SubBuffer sub_buffer_of(self, object view)
    cdef fill(self, Export export, SubBuffer sub_buffer)

@cython.final
cdef class ArrayAllocator:
    cdef Exporter exporter
    cdef object allocate
    cdef Py_ssize_t unit, largest
    cdef bint staggers
    cdef dict turns

    @cython.locals(manager=MemoryManager, timeline=Timeline, is_quiet=bint, origin=Origin, sub_buffer=SubBuffer, export=Export)
    cpdef buffer(self, object size)
    @cython.locals(region=MemoryRegion, pin=Pin)
    cdef _buffer_of_region(self, object size, Py_ssize_t slack)
    cdef Py_ssize_t _slack(self, Py_ssize_t size) noexcept
    @cython.locals(turn=Py_ssize_t)
    cdef Py_ssize_t _start(self, Py_ssize_t address, Py_ssize_t slack) except -1

cdef size_t _slot_of(Py_ssize_t address, Py_ssize_t size) noexcept
@cython.locals(address=Py_ssize_t, segment=Segment, sub_buffer=SubBuffer, fits=bint)
cdef SubBuffer _sub_buffer_for(Block *block, Py_ssize_t size)
