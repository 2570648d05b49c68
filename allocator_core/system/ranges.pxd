cimport cython

@cython.final
cdef class RangeSet:
    cdef list _edges

    cpdef assign(self, Py_ssize_t start, Py_ssize_t stop, bint member)
    @cython.locals(index=Py_ssize_t)
    cpdef list within(self, Py_ssize_t start, Py_ssize_t stop)
    @cython.locals(low=Py_ssize_t, high=Py_ssize_t, edge=Py_ssize_t)
    cdef Py_ssize_t _edges_below(self, Py_ssize_t position) except -1
