cimport cython

from allocator_core.regions.allocation cimport Allocation
from allocator_core.regions.region cimport MemoryRegion

cdef Py_ssize_t _CACHE_WAY, _LEAST_STAGGERED

@cython.final
cdef class ArrayAllocator:
    cdef object allocate, export
    cdef Py_ssize_t unit, largest
    cdef bint staggers
    cdef dict turns

    @cython.locals(region=MemoryRegion, allocation=Allocation, capacity=Py_ssize_t, unit=Py_ssize_t, places=Py_ssize_t, turn=Py_ssize_t)
    cdef MemoryRegion _staggered(self, Py_ssize_t size)
