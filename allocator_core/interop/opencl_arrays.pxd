cimport cython

from allocator_core.interop.loans cimport Lender
from allocator_core.pool.pool cimport Pool
from allocator_core.regions.region cimport MemoryRegion

cdef extern from "Python.h":
    void *PyEval_GetFrame() noexcept

cdef Py_ssize_t _CACHE_WAY, _LEAST_STAGGERED

@cython.final
cdef class ArrayAllocator:
    cdef object allocate, add_queue, known_queue, array_constructor
    cdef Lender lender
    cdef Pool pool
    cdef bint staggers
    cdef dict turns

    cdef int _learn_queue(self) except -1
    @cython.locals(region=MemoryRegion)
    cdef MemoryRegion _staggered(self, Py_ssize_t size)
