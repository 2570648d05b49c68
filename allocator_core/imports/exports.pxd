cimport cython

from allocator_core.system.arrays cimport array_on, make_read_only

@cython.final
cdef class Export:
    cdef Py_buffer view
    cdef Export beneath
    cdef object base
    cdef bint is_numpys, is_on_heap

    cdef int take(self, object owner, int flags) except -1
    cdef void _release_view(self) noexcept

@cython.locals(export=Export, layout=bytes)
cdef Export export_of(object owner)

cpdef bint is_on_a_device(object memory) except -1
cpdef array_of(object producer)
@cython.locals(start=Py_ssize_t, first=Py_ssize_t)
cpdef bytes_around(object strided, Py_ssize_t before, Py_ssize_t size)
