cimport cython

from allocator_core.pool.blocks cimport Block, place_of
from allocator_core.pool.cache cimport DEFERRED, UNKNOWN, Cache
from allocator_core.pool.pool cimport Pool

cdef class Malloc:
    cdef readonly Pool pool
    cdef Cache cache
    cdef object backend

    @cython.final
    cdef void *allocate(self, size_t size) noexcept nogil
    @cython.final
    cdef void *_allocate_slowly(self, size_t size, Block *block) noexcept
    @cython.final
    @cython.locals(address=size_t)
    cdef void *_acquire(self, size_t size, Block *block) except? NULL
    @cython.final
    cdef void release(self, void *data, size_t size) noexcept nogil
    @cython.final
    cdef void _release_slowly(self, void *data) noexcept
    cdef void *refuse(self, size_t size, object error) noexcept
    cdef void *allocate_elsewhere(self, size_t size) noexcept
    cdef void release_elsewhere(self, void *data, size_t size) noexcept nogil
