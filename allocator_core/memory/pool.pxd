cimport cython

from allocator_core.memory.blocks cimport Block, BlockCache, Slab
from allocator_core.memory.heap cimport OffsetHeap, Span
from allocator_core.memory.timeline cimport Timeline

@cython.final
cdef class Pool(BlockCache):
    cdef readonly object upstream, limit, source
    cdef readonly Py_ssize_t largest, view_alignment, reserved_bytes, peak_reserved_bytes
    cdef readonly bint require_zero_copy
    cdef public long long copied_bytes
    cdef public object imports
    cdef public object front
    cdef public object guards
    cdef bint pooled, divisible, orphaned, unseen_work
    cdef long long merges, merges_counted_at, thrashing_below
    cdef object growth
    cdef dict slabs, claims
    cdef list abandoned, pending, leaving
    cdef long long final_ticket

    cdef Block acquire(self, Py_ssize_t size, Py_ssize_t alignment, object owner)
    cdef Block _reuse(self, Py_ssize_t size, Py_ssize_t alignment)
    cdef void _merge(self) noexcept
    cdef Block _grow(self, Py_ssize_t size, Py_ssize_t alignment, object owner)
    cdef Block _reclaim(self, Py_ssize_t size, Py_ssize_t alignment, bint wait)
    @cython.locals(slab=Slab, span=Span)
    cdef Block _add_slab(self, object storage, Py_ssize_t size, Py_ssize_t alignment)
    cpdef prepare(self)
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
