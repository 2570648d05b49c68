cimport cython

from allocator_core.pool.blocks cimport FREE, HELD, PURGED, Block, SlabRecord
from allocator_core.pool.size_classes cimport CLASS_COUNT, floor_class

cdef enum:
    FEW = 4
    _NEIGHBOURS_TRIED = 16
    _MOST_ADVICE = 128

cdef Py_ssize_t _PAGE, _HUGE_PAGE

cdef Py_ssize_t whole_pages(Block *block) noexcept nogil
cdef bint _admits(SlabRecord *slab, Py_ssize_t size) noexcept nogil

@cython.final
cdef class FreeLists:
    cdef int shift
    cdef unsigned long long summary
    cdef unsigned long long words[64]
    cdef Block *heads[2 * CLASS_COUNT]

    @cython.locals(index=int, one=cython.ulonglong)
    cdef void add(self, Block *block) noexcept nogil
    @cython.locals(index=int, one=cython.ulonglong)
    cdef void remove(self, Block *block) noexcept nogil
    @cython.locals(index=int, tried=Py_ssize_t, padding=Py_ssize_t)
    cdef Block *find(self, Py_ssize_t size, Py_ssize_t alignment, Py_ssize_t tries, bint anywhere) noexcept nogil
    @cython.locals(word=cython.ulonglong)
    cdef inline int _first_from(self, int index) noexcept nogil
    @cython.locals(index=int, word=cython.ulonglong, wanted=cython.ulonglong)
    cdef Block *next_smaller(self, Block *block, bint with_page) noexcept nogil

@cython.final
cdef class Heap:
    cdef Py_ssize_t unit
    cdef FreeLists free, purged

    cdef Block *take(self, Py_ssize_t size, Py_ssize_t alignment, Py_ssize_t tries, bint anywhere) noexcept nogil
    cdef Block *cut(self, Block *block, Py_ssize_t start, Py_ssize_t size) noexcept nogil
    cdef void add(self, Block *block, int state) noexcept nogil
    cdef void remove(self, Block *block) noexcept nogil
    @cython.locals(missing=Py_ssize_t, ahead=Py_ssize_t, behind=Py_ssize_t, tried=int, spare=Py_ssize_t)
    cdef Py_ssize_t commit(self, Py_ssize_t size, Py_ssize_t most, Py_ssize_t most_for_huge_page) noexcept nogil
    @cython.locals(size=Py_ssize_t, extra=Py_ssize_t)
    cdef Py_ssize_t _commit(self, Block *block, Py_ssize_t start, Py_ssize_t wanted, Py_ssize_t spare) noexcept nogil
    @cython.locals(first=size_t, last=size_t)
    cdef Block *cut_pages(self, Block *block, size_t start, size_t stop) noexcept nogil
    cdef inline Block *_split(self, Block *block, Py_ssize_t size) noexcept nogil
    cdef inline void _absorb_next(self, Block *block) noexcept nogil

cdef Py_ssize_t _purged_size(Block *block) noexcept nogil
@cython.locals(first=size_t, last=size_t)
cdef void _allow_huge_pages(Block *block) noexcept nogil
@cython.locals(start=size_t, stop=size_t)
cdef void forbid_huge_pages(Block *block) noexcept nogil
cdef void _forbid_in_whole_slab(SlabRecord *slab) noexcept nogil
@cython.locals(first=size_t, last=size_t)
cdef bint _advise(SlabRecord *slab, size_t start, size_t stop, int advice) noexcept nogil
