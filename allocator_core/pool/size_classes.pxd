cimport cython

from allocator_core.pool.blocks cimport Block

cdef enum:
    _FEW = 4
    CLASS_COUNT = 2048

@cython.locals(dropped_bits=int)
cdef int floor_class(Py_ssize_t units) noexcept nogil

@cython.locals(step=Py_ssize_t)
cpdef Py_ssize_t round_to_class(Py_ssize_t size, Py_ssize_t unit) noexcept

@cython.locals(one=cython.ulonglong)
cdef unsigned long long _bit(int index) noexcept nogil

@cython.final
cdef class ClassSet:
    cdef unsigned long long summary
    cdef unsigned long long[32] words

    cdef void add(self, int size_class) noexcept nogil
    cdef void discard(self, int size_class) noexcept nogil
    @cython.locals(index=int, word=cython.ulonglong)
    cdef int first_from(self, int size_class) noexcept nogil
    @cython.locals(index=int, word=cython.ulonglong)
    cdef int last_up_to(self, int size_class) noexcept nogil

@cython.final
cdef class FreeList:
    cdef int shift
    cdef ClassSet filled
    cdef Block *heads[CLASS_COUNT]

    cdef void add(self, Block *block) noexcept nogil
    cdef void remove(self, Block *block) noexcept nogil
    @cython.locals(tried=int, padding=Py_ssize_t)
    cdef Block *find(self, Py_ssize_t size, Py_ssize_t alignment, bint thorough, bint anywhere) noexcept nogil
    cdef Block *largest(self) noexcept nogil
    cdef Block *next_smaller(self, Block *block) noexcept nogil
