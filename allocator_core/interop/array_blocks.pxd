cimport cython

from allocator_core.interop.block_table cimport BlockTable, Entry
from allocator_core.pool.blocks cimport Block
from allocator_core.regions.mapping cimport make_pin
from allocator_core.pool.pool cimport Pool
from allocator_core.pool.size_classes cimport ClassSet

cdef Py_ssize_t _LARGEST_SPARE, _FEW_SPARES, _MOST_LOANS, _PATIENCE

cdef extern from *:
    void prefetch "__builtin_prefetch" (void *address) noexcept

cdef enum:
    _STEPS = 256

cdef struct Shelf:
    Entry *top
    bint listed

@cython.final
cdef class ArrayBlocks:
    cdef Pool pool
    cdef readonly BlockTable table
    cdef Shelf *shelves
    cdef ClassSet listed
    cdef Entry *newest
    cdef Py_ssize_t largest_spare, spares, loans, refusals
    cdef short[_STEPS] classes

    cdef inline bint _may_use_spares(self) noexcept
    cdef inline void _count(self, Py_ssize_t size, int blocks) noexcept
    @cython.locals(entry="Entry *", size_class=int, step=Py_ssize_t)
    cdef Entry *take_spare(self, Py_ssize_t size) noexcept
    @cython.locals(entry="Entry *")
    cdef int _find_larger(self, int size_class, Py_ssize_t size) noexcept
    cdef inline int _first_filled(self, int size_class) noexcept
    @cython.locals(entry="Entry *")
    cdef inline Entry *_unshelve(self, int size_class, Py_ssize_t size) noexcept
    @cython.locals(block=Block)
    cdef Block take_free(self, Py_ssize_t size)
    cdef Entry *add(self, Block block) noexcept
    cdef inline Entry *find(self, void *data) noexcept
    cdef bint release(self, void *data) noexcept
    cdef bint _frees_slab(self, Entry *entry) noexcept
    cdef void _end_loan(self, Entry *entry) noexcept
    cdef inline void _shelve(self, Entry *entry) noexcept
    cdef void _give_back(self, Entry *entry) noexcept
    cdef void flush(self) noexcept
