cimport cython

from allocator_core.pool.blocks cimport (
    DISCARD, FREE, HELD, LIVE, LOST, PURGED, RECYCLE, SHARED, Block, SlabRecord
)
from allocator_core.pool.cache cimport ANYWHERE, OVER_BUDGET, QUICK, SMALL_BLOCK, THOROUGH, Cache
from allocator_core.pool.heap cimport Heap
from allocator_core.system.mutex cimport hold, let_go

@cython.final
cdef class Slab:
    cdef SlabRecord record
    cdef Cache cache
    cdef public object memory, wrapper, is_shared
    cdef public bint inherited
    cdef readonly long long ticket

    cdef SlabRecord _read(self) noexcept

@cython.final
cdef class Request:
    cdef Cache cache
    cdef Block *block
    cdef readonly Py_ssize_t size, alignment
    cdef readonly object owner
    cdef readonly bint is_nested

    cdef bint _take(self, int effort) except -1

@cython.final
cdef class Slabs:
    cdef Cache cache
    cdef readonly dict members

    @cython.locals(heap=Heap, lead=Py_ssize_t)
    cpdef add(self, Slab slab, Request request, Py_ssize_t margin, bint is_purged)
    cpdef list unused(self)
    @cython.locals(slab=Slab)
    cpdef list detach(self, list slabs)
    cdef void _dismantle(self, Slab slab) noexcept
    cdef void _withdraw_leaving(self) noexcept
    cpdef forget(self, Slab slab)
    cdef void lose(self, Block *block) noexcept
    cpdef restrict(self, Slab slab, Py_ssize_t least_block)
    cpdef mark_live_as_shared(self, Slab slab)
    cpdef disown(self, Slab slab)
    cpdef bint has_blocks_by_address(self, Slab slab) except -1
    @cython.locals(slab=Slab)
    cpdef close(self)
    @cython.locals(slab=Slab, size=Py_ssize_t, count=Py_ssize_t)
    cpdef tuple pinned(self)

cdef bint _is_unused(Cache cache, SlabRecord *slab) noexcept
