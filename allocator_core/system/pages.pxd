cimport cython

cdef size_t _page_mask

cdef bint is_resident(size_t address) noexcept nogil
cdef bint zero_lazily(size_t start, size_t size, size_t capacity) noexcept nogil
cdef void _zero_edge(size_t start, size_t stop) noexcept nogil
@cython.locals(index=size_t, count=int)
cdef int resident_eighths(size_t address, size_t size) noexcept nogil
cpdef bint is_past_end_of_file(size_t address) noexcept
