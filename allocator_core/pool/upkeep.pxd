cimport cython

from allocator_core.pool.blocks cimport Block, BlockCache, Slab
from allocator_core.system.intervals cimport Intervals

cdef class Upkeep(BlockCache):
    cdef readonly Py_ssize_t reserved_bytes
    cdef public object guards, imports, front
    cdef bint divisible, orphaned
    cdef dict slabs
    cdef Intervals by_address
    cdef list abandoned, pending, leaving

    cpdef int prepare(self) except -1
    cdef int _admit(self) except -1
    cdef int drain(self) except -1
    @cython.locals(block=Block)
    cdef int _collect(self, bint wait) except -1
    @cython.locals(block=Block)
    cdef int _take_back_dropped(self) except -1
    cdef int _take_back(self, Block block) except -1
    @cython.locals(slab=Slab)
    cdef list _evict(self, Py_ssize_t most_bytes, Py_ssize_t most_slabs)
    cdef int _release(self, Slab slab) except -1
