cimport cython

from allocator_core.pool.blocks cimport FREE, PURGED, Block
from allocator_core.pool.cache cimport Cache
from allocator_core.pool.heap cimport Heap
from allocator_core.pool.slabs cimport Slab
from allocator_core.system.mutex cimport hold, let_go

@cython.final
cdef class Purger:
    cdef Cache cache
    cdef object purge
    cdef Block *chosen
    cdef Py_ssize_t chosen_bytes
    cdef bint has_more

    cpdef Py_ssize_t purge_largest(self, Py_ssize_t wanted) except -1
    cpdef bint purge_stale(self) except -1
    @cython.locals(gathered=Py_ssize_t)
    cdef Block *_gather(self, Heap heap, Py_ssize_t wanted) noexcept
    cdef void _choose_largest(self, Heap heap, Py_ssize_t wanted) noexcept
    @cython.locals(start=size_t, stop=size_t, used_start=size_t, used_stop=size_t)
    cdef void _choose_stale(self, Heap heap) noexcept
    cdef void _choose(self, Heap heap, Block *block, size_t start, size_t stop) noexcept
    @cython.locals(purged=Py_ssize_t, done=bint, failed=bint, slab=Slab)
    cdef Py_ssize_t _purge_chosen(self) except -1
    @cython.locals(ticket=cython.longlong)
    cpdef last_ticket(self)

@cython.locals(ticket=cython.longlong)
cdef long long _last_ticket(Heap heap) noexcept
