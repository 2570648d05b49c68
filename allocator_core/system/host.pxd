cimport cython

cdef long _filesystem(int descriptor) noexcept
cdef long _page_size(int descriptor) except -1
@cython.locals(code=int)
cdef size_t _map(size_t address, size_t size, int protection, int flags, int descriptor) except? 0
cdef void _unmap(size_t address, size_t size) noexcept
cdef void _advise(size_t address, size_t size, int advice) noexcept
