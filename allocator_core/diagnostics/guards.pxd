cimport cython

from allocator_core.pool.blocks cimport Block
from allocator_core.diagnostics.call_site cimport calling_line
from allocator_core.diagnostics.patterns cimport fill, find_change
from allocator_core.pool.pool cimport Pool

@cython.final
cdef class Watched:
    cdef Block block
    cdef tuple line
    cdef long long epoch
    cdef list ranges

@cython.final
cdef class Guards:
    cdef Pool pool
    cdef Py_ssize_t busy_bytes, quarantined_bytes
    cdef bint is_looking
    cdef dict live
    cdef object busy, quarantine
    cdef list faults

    @cython.locals(watched=Watched)
    cpdef add(self, Block block)
    @cython.locals(watched=Watched)
    cpdef before_map(self, Block block)
    @cython.locals(watched=Watched)
    cpdef before_export(self, Block block)
    @cython.locals(watched=Watched)
    cpdef bint keep(self, Block block) except -1
    cpdef collect(self, bint wait)
    @cython.locals(watched=Watched)
    cdef int _collect(self, bint wait) except -1
    cdef bint _is_idle(self, Watched watched, bint wait) except -1
    cdef int _poison(self, Watched watched) except -1
    @cython.locals(watched=Watched, block=Block)
    cpdef check_all(self)
    cdef int _check(self, Watched watched) except -1
