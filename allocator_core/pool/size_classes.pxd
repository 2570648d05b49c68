cimport cython

cdef int floor_class(Py_ssize_t units) noexcept

@cython.locals(leading_bits=Py_ssize_t)
cdef Py_ssize_t class_units(int size_class) noexcept

@cython.locals(one=cython.ulonglong)
cdef unsigned long long _bit(int index) noexcept

@cython.final
cdef class ClassSet:
    cdef unsigned long long summary
    cdef unsigned long long[32] words

    cdef void add(self, int size_class) noexcept
    cdef void discard(self, int size_class) noexcept
    cdef int first_from(self, int size_class) noexcept
