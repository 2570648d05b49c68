cimport cython

from allocator_core.backends.gles.entry_points cimport calls

cdef unsigned _ES
cdef int _DRAW, _READ

@cython.final
cdef class Switch:
    cdef unsigned api
    cdef size_t display, draw, read, context
    cdef object restore_glx

    cpdef bind_es(self)
    cdef bint enter(self, size_t display, size_t context) except -1
    cpdef leave(self)
