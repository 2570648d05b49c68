cimport cython
from cpython.object cimport PyObject

from allocator_core.interop.array_blocks cimport ArrayBlocks
from allocator_core.interop.block_table cimport Entry
from allocator_core.interop.numpy_api cimport PyDataMem_Handler, PyDataMemAllocator
from allocator_core.interop.pages cimport is_resident, zero_lazily
from allocator_core.pool.blocks cimport Block
from allocator_core.pool.pool cimport Pool

cdef size_t _CACHED_BY_NUMPY, _MAPPED_BY_MALLOC, _ALWAYS_MAPPED_BY_MALLOC
cdef PyDataMemAllocator *_numpy

@cython.final
cdef class Handler:
    cdef PyDataMem_Handler callbacks
    cdef readonly Pool pool
    cdef object backend
    cdef readonly ArrayBlocks blocks
    cdef bint has_device, may_drop_pages
    cdef object __weakref__

    cdef inline void *allocate(self, size_t size, bint zeroed) noexcept
    @cython.locals(block=Block)
    cdef void *_allocate_from_pool(self, size_t size, bint zeroed) noexcept
    cdef void *_allocate_slowly(self, size_t size, bint zeroed, Block block) noexcept
    cdef Block _acquire(self, size_t size, Block block)
    cdef inline void *_hand_out(self, Block block, size_t size, bint zeroed) noexcept
    cdef void _zero(self, Entry *entry, size_t size) noexcept
    cdef void *reallocate(self, void *data, size_t size) noexcept
    cdef inline void release(self, void *data, size_t size) noexcept

cdef void *_from_numpy(size_t size, bint zeroed) noexcept
cdef bint _has_gil(size_t size) noexcept
cdef int _raise_later(void *error) except -1
cdef void *_malloc(void *handler, size_t size) noexcept
cdef void *_calloc(void *handler, size_t count, size_t size) noexcept
cdef void *_realloc(void *handler, void *data, size_t size) noexcept
cdef void _free(void *handler, void *data, size_t size) noexcept
cdef void _destroy(PyObject *capsule) noexcept
