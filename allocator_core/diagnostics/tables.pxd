cimport cython
from libc.stdint cimport int64_t

cdef struct Life:
    int64_t start, end, size, site, slab, offset

cdef struct Sample:
    int64_t time, least_live, most_live, live, most_reserved, reserved

cdef class Table:
    cdef bytearray data
    cdef Py_ssize_t row_size, count

    @cython.final
    cdef void *at(self, Py_ssize_t index) noexcept
    @cython.final
    cdef void *append(self) except NULL

@cython.final
cdef class Lives(Table):
    cdef Py_ssize_t history
    cdef dict rows
    cdef list spare, ended_since_peak

    @cython.locals(index=Py_ssize_t)
    cdef Life *begin(self, object owner, int64_t now) except NULL
    cdef bint end(self, object owner, int64_t now, int64_t peak_time) except -1
    cdef int new_peak(self) except -1

@cython.final
cdef class Curve(Table):
    cdef int shift

    @cython.locals(sample=Sample)
    cdef int add(self, int64_t now, int64_t live, int64_t reserved) except -1
    cdef int _put(self, Sample sample) except -1
    @cython.locals(index=Py_ssize_t)
    cdef int _coarsen(self) except -1
