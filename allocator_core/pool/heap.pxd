cimport cython

from allocator_core.pool.size_classes cimport ClassSet, floor_class

@cython.final
cdef class Span:
    cdef readonly object owner
    cdef readonly Py_ssize_t offset, size
    cdef readonly bint is_free
    cdef Span before, after, previous_free, next_free

@cython.final
cdef class OffsetHeap:
    cdef int shift
    cdef list free_lists
    cdef ClassSet filled

    @cython.locals(span=Span)
    cpdef Span add_range(self, object owner, Py_ssize_t size)
    @cython.locals(span=Span)
    cpdef void remove_range(self, Span first) noexcept
    @cython.locals(span=Span)
    cpdef Span allocate(self, Py_ssize_t size, bint exhaustive=*)
    @cython.locals(rest=Span)
    cpdef void shrink(self, Span span, Py_ssize_t size) noexcept
    cpdef void free(self, Span span) noexcept
    cdef void _absorb_next(self, Span span) noexcept
    @cython.locals(head=Span)
    cdef void _list(self, Span span) noexcept
    cdef void _unlist(self, Span span) noexcept
