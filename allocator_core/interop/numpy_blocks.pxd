cimport cython

@cython.final
cdef class Entry:
    cdef readonly object handler, capsule
    cdef public object token

cdef class NumPyBlock:
    cdef object backend
    cdef dict entries
