cimport cython
from cpython.object cimport PyObject

from allocator_core.interop.block_table cimport BlockTable
from allocator_core.interop.numpy_api cimport PyDataMem_Handler, PyDataMemAllocator
from allocator_core.interop.pages cimport is_resident, zero_lazily
from allocator_core.memory.bits cimport leading_zeros
from allocator_core.memory.blocks cimport Block
from allocator_core.memory.mapping cimport make_pin
from allocator_core.memory.pool cimport Pool

cdef size_t _CACHED_BY_NUMPY, _MAPPED_BY_MALLOC, _ALWAYS_MAPPED_BY_MALLOC, _LARGEST_SPARE
cdef size_t _LARGEST_RESIZED
cdef PyDataMemAllocator *_numpy

cdef enum:
    _SHELVES = 64
    _SHELF_DEPTH = 6

cdef struct Spare:
    void *data
    PyObject *block

cdef struct Shelf:
    size_t size, count
    Spare spares[_SHELF_DEPTH]

@cython.final
cdef class Handler:
    cdef PyDataMem_Handler callbacks
    cdef readonly Pool pool
    cdef object backend
    cdef readonly BlockTable blocks
    cdef bint has_device, may_drop_pages
    cdef size_t largest_spare
    cdef Py_ssize_t live_at_last_resize
    cdef Shelf[_SHELVES] shelves
    cdef Spare newest
    cdef object __weakref__

    cdef inline void *allocate(self, size_t size, bint zeroed) noexcept
    cdef inline bint _may_use_shelves(self) noexcept
    cdef inline Shelf *_shelf_for(self, size_t size) noexcept
    cdef void _give_back_top(self, Shelf *shelf) noexcept
    cdef inline bint _resize(self, Block block, Py_ssize_t size) noexcept
    cdef inline void _count(self, Py_ssize_t size, int blocks) noexcept
    cdef inline PyObject *_block_at(self, void *data) noexcept
    cdef void *_allocate_from_pool(self, size_t size, bint zeroed) noexcept
    cdef void *_allocate_slowly(self, size_t size, bint zeroed, Block block) noexcept
    cdef Block _acquire(self, size_t size, Block block)
    cdef inline void *_hand_out(self, Block block, bint zeroed, bint recycled) noexcept
    cdef void _zero(self, size_t address, Block block, bint recycled) noexcept
    cdef void *reallocate(self, void *data, size_t size) noexcept
    cdef inline void release(self, void *data, size_t size) noexcept
    cdef void _give_back(self, void *data) noexcept

cdef void *_from_numpy(size_t size, bint zeroed) noexcept
cdef bint _has_gil(size_t size) noexcept
cdef size_t _size_of(PyObject *block) noexcept
cdef int _raise_later(void *error) except -1
cdef void *_malloc(void *handler, size_t size) noexcept
cdef void *_calloc(void *handler, size_t count, size_t size) noexcept
cdef void *_realloc(void *handler, void *data, size_t size) noexcept
cdef void _free(void *handler, void *data, size_t size) noexcept
cdef void _destroy(PyObject *capsule) noexcept
