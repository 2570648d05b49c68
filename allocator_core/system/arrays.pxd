cimport cython

cdef object _BYTE

@cython.locals(rank=int, axis=int, extents=tuple, steps=tuple, offset=Py_ssize_t)
cdef object array_on(object base, Py_ssize_t address, Py_ssize_t size, object info)
cdef void make_read_only(object array) noexcept
