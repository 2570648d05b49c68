cimport cython

from allocator_core.access.allocation cimport Allocation, Claim
from allocator_core.access.interface cimport Access, access_of
from allocator_core.system.intervals cimport RangeSet

@cython.final
cdef class Sides:
    cdef RangeSet host_newer, device_newer, returning
    cdef long long returned_at

    cdef int mark_newer(self, Py_ssize_t start, Py_ssize_t stop, bint on_host) except -1

cdef class Staged(Access):
    cpdef begin_host(self, Allocation allocation, Claim claim)
    @cython.locals(sides=Sides, first=Py_ssize_t, last=Py_ssize_t)
    cpdef before_command(self, Allocation allocation, Py_ssize_t start, Py_ssize_t stop, bint writes)
    @cython.locals(sides=Sides, first=Py_ssize_t, last=Py_ssize_t, is_bracketed=bint)
    cdef list _download(self, Allocation allocation, Py_ssize_t start, Py_ssize_t stop)
    @cython.locals(sides=Sides)
    cdef int _write_back(self, Allocation allocation, Py_ssize_t start, Py_ssize_t stop) except -1
    @cython.locals(sides=Sides)
    cdef int _distrust_device(self, Allocation allocation, Py_ssize_t start, Py_ssize_t stop) except -1
    cdef int _outlast_transfers(self, Allocation allocation) except -1

cdef list _stale_on_host(Allocation allocation, Py_ssize_t start, Py_ssize_t stop)
@cython.locals(sides=Sides)
cdef Sides _sides_of(Allocation allocation)
