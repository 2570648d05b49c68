cimport cython

from allocator_core.pool.blocks cimport Block, Slab
from allocator_core.pool.ending cimport Closable
from allocator_core.pool.heap cimport Span

@cython.final
cdef class Pool(Closable):
    cdef readonly object upstream, limit, source
    cdef readonly Py_ssize_t largest, view_alignment, word_size, peak_reserved_bytes
    cdef readonly bint require_zero_copy
    cdef public long long copied_bytes
    cdef bint pooled
    cdef long long merges, merges_counted_at, thrashing_below
    cdef object growth

    cdef Block acquire(self, Py_ssize_t size, Py_ssize_t alignment, object owner)
    cdef Block _reuse(self, Py_ssize_t size, Py_ssize_t alignment)
    cdef void _merge(self) noexcept
    cdef Block _grow(self, Py_ssize_t size, Py_ssize_t alignment, object owner)
    cdef Block _reclaim(self, Py_ssize_t size, Py_ssize_t alignment, bint wait)
    @cython.locals(slab=Slab, span=Span)
    cdef Block _add_slab(self, object storage, Py_ssize_t size, Py_ssize_t alignment)
