cimport cython

from allocator_core.pool.cache cimport Cache, Figures
from allocator_core.system.waiting cimport now
from allocator_core.system.mutex cimport hold, let_go

@cython.final
cdef class Accounts:
    cdef Cache cache

    cdef Figures read(self) noexcept
    cpdef bint has_overflowed(self) noexcept
    @cython.locals(too_many=bint)
    cdef bint has_too_many_slabs(self, Py_ssize_t more) noexcept
