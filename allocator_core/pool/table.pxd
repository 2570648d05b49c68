cimport cython

from allocator_core.pool.blocks cimport Block

cdef enum:
    _FEWEST_BUCKETS = 256

@cython.final
cdef class AddressTable:
    cdef Block **buckets
    cdef size_t mask, count
    cdef Block *newest

    @cython.locals(scattered=size_t)
    cdef inline Block **_bucket(self, size_t address) noexcept nogil
    @cython.locals(index=size_t, old_size=size_t)
    cdef bint _resize(self, size_t size) noexcept nogil
    cdef inline void _insert(self, Block *block) noexcept nogil
    cdef void add(self, Block *block) noexcept nogil
    cdef void remove(self, Block *block) noexcept nogil
    cdef Block *find(self, size_t address) noexcept nogil
