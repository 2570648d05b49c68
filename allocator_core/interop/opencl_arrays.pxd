cimport cython

from allocator_core.memory.pool cimport Pool
from allocator_core.memory.region cimport MemoryRegion

cdef Py_ssize_t _CACHE_WAY, _LEAST_STAGGERED

@cython.final
cdef class ArrayAllocator:
    cdef object allocate, export, queue
    cdef Pool pool
    cdef bint staggers
    cdef dict turns

    @cython.locals(region=MemoryRegion)
    cdef MemoryRegion _staggered(self, Py_ssize_t size)
