cdef size_t _page_mask

cdef bint is_resident(size_t address) noexcept nogil
cdef bint zero_lazily(size_t start, size_t size, size_t capacity) noexcept nogil
cdef void _zero_edge(size_t start, size_t stop) noexcept nogil
