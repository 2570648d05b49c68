cimport cython
from cpython.object cimport PyObject

from allocator_core.memory.blocks cimport Block

cdef struct Entry:
    size_t address
    PyObject *block

@cython.final
cdef class BlockTable:
    cdef Entry *entries
    cdef size_t mask, count
    cdef int shift

    cdef inline size_t _home(self, size_t address) noexcept
    cdef inline size_t _slot(self, size_t address) noexcept
    @cython.locals(old="Entry *", grown="Entry *", index=size_t, old_size=size_t)
    cdef bint _resize(self, int bits) noexcept
    cdef bint add(self, size_t address, Block block) noexcept
    cdef PyObject *find(self, size_t address) noexcept
    @cython.locals(hole=size_t, index=size_t)
    cdef Block pop(self, size_t address)
