cimport cython

@cython.final
cdef class Export:
    cdef Py_buffer view
    cdef Export beneath
    cdef object base
    cdef bint is_numpys, is_on_heap

@cython.locals(export=Export, layout=bytes)
cdef Export export_of(object owner)
