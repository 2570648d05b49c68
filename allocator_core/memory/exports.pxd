cimport cython

@cython.final
cdef class Export:
    cdef Py_buffer view
    cdef Export beneath
    cdef bint is_numpys

@cython.locals(export=Export, layout=bytes)
cdef Export export_of(object owner)
