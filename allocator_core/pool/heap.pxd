cimport cython

from allocator_core.pool.blocks cimport FREE, HELD, PURGED, Block, SlabRecord
from allocator_core.pool.size_classes cimport FreeList

cdef enum:
    _NEIGHBOURS_TRIED = 16

@cython.final
cdef class Heap:
    cdef Py_ssize_t unit, page
    cdef FreeList free, purged
    cdef Block *spare

    cdef Block *add_slab(self, SlabRecord *slab, Py_ssize_t lead) noexcept nogil
    @cython.locals(padding=Py_ssize_t)
    cdef Block *take(self, Py_ssize_t size, Py_ssize_t alignment, bint thorough, bint anywhere) noexcept nogil
    cdef Block *cut(self, Block *block, Py_ssize_t start, Py_ssize_t size) noexcept nogil
    cdef void add(self, Block *block, int state) noexcept nogil
    cdef void remove(self, Block *block) noexcept nogil
    @cython.locals(missing=Py_ssize_t, ahead=Py_ssize_t, behind=Py_ssize_t, tried=int)
    cdef Py_ssize_t commit(self, Py_ssize_t size, Py_ssize_t most) noexcept nogil
    @cython.locals(size=Py_ssize_t)
    cdef Py_ssize_t _commit(self, Block *block, Py_ssize_t start, Py_ssize_t wanted) noexcept nogil
    @cython.locals(first=size_t, last=size_t, mask=size_t)
    cdef Block *cut_pages(self, Block *block, size_t start, size_t stop) noexcept nogil
    @cython.locals(absorbed=Py_ssize_t)
    cdef Block *widen_over_purged(self, Block *block) noexcept nogil
    cdef inline Block *_split(self, Block *block, Py_ssize_t size) noexcept nogil
    cdef inline void _absorb_next(self, Block *block) noexcept nogil

cdef Py_ssize_t _purged_size(Block *block) noexcept nogil
