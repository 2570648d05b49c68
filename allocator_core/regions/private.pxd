cimport cython

from allocator_core.regions.coherence cimport count_copy
from allocator_core.regions.pins cimport Pin
from allocator_core.system.arrays cimport array_on

@cython.final
cdef class PrivatePages:
    cdef object memory, view

@cython.locals(pin=Pin, pages=PrivatePages, start=Py_ssize_t)
cpdef private_array(object view, bint may_copy)
