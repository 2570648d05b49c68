cimport cython
from cpython.object cimport PyObject

from allocator_core.interop.malloc cimport Malloc
from allocator_core.interop.numpy_api cimport PyDataMem_Handler, PyDataMemAllocator
from allocator_core.pool.blocks cimport Block, place_of
from allocator_core.system cimport atomics
from allocator_core.system.atomics cimport Count, Flag

cdef size_t _MAPPED_BY_MALLOC, _ALWAYS_MAPPED_BY_MALLOC, _WORTH_A_FILE_LOOKUP, _page_mask
cdef size_t _WORTH_A_TRIAL, _CLEARINGS_PER_TRIAL
cdef Count _clearings[64]
cdef PyDataMemAllocator *_numpy

@cython.final
cdef class Handler(Malloc):
    cdef PyDataMem_Handler callbacks
    cdef bint has_device, has_margins, may_drop_pages
    cdef readonly Flag is_bypassed

    @cython.locals(address=size_t, capacity=size_t, least=size_t, lazy=bint, is_sparse=bint, count=size_t, magnitude=int, may_ask_file=bint)
    cdef void zero(self, void *data, size_t size) noexcept nogil
    @cython.locals(held=size_t, roomy=size_t)
    cdef void *reallocate(self, void *data, size_t size) noexcept nogil

@cython.final
cdef class Entry:
    cdef readonly object handler, capsule
    cdef public object token

cdef class NumPyBlock:
    cdef object backend
    cdef dict entries

@cython.locals(first=size_t, last=size_t, keeps_first=bint, keeps_last=bint)
cdef bint _zero_lazily(size_t start, size_t size, size_t capacity, bint is_sparse) noexcept nogil
cdef void _zero_edge(size_t start, size_t stop, bint has_pages) noexcept nogil
@cython.locals(done=bint)
cdef bint _zero_through_file(size_t address, size_t size, bint may_drop_pages) noexcept
cdef void *_malloc(void *handler, size_t size) noexcept nogil
cdef void *_calloc(void *handler, size_t count, size_t size) noexcept nogil
cdef void *_realloc(void *handler, void *data, size_t size) noexcept nogil
cdef void _free(void *handler, void *data, size_t size) noexcept nogil
cdef void _destroy(PyObject *capsule) noexcept
