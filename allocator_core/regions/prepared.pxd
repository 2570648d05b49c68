cimport cython

from allocator_core.regions.allocation cimport Lease
from allocator_core.system cimport numpy_api

cdef extern from "Python.h":
    void PyObject_GC_UnTrack(void *subject) noexcept

cdef extern from "numpy/arrayobject.h":
    ctypedef struct PyArrayObject_fields:
        char *data

@cython.no_gc
cdef class PreparedLease(Lease):
    cdef object info, blank

    @cython.final
    cdef int prepare(self, object info) except -1
    @cython.final
    cdef object take_array(self, object base, Py_ssize_t address, object info)
