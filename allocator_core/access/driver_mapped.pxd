cimport cython

from allocator_core.access.allocation cimport Allocation, Claim
from allocator_core.access.interface cimport Access
from allocator_core.system.intervals cimport Interval, Intervals

@cython.final
cdef class DriverMap(Interval):
    cdef str mode

cdef class DriverMapped(Access):
    @cython.locals(write_maps=Intervals, start=Py_ssize_t, stop=Py_ssize_t, mapped=DriverMap)
    cpdef begin_host(self, Allocation allocation, Claim claim)
    @cython.locals(write_maps=Intervals, start=Py_ssize_t, stop=Py_ssize_t, mapped=DriverMap)
    cpdef end_host(self, Allocation allocation, Claim claim)
    @cython.locals(mapped=DriverMap)
    cdef DriverMap _map(self, Allocation allocation, Claim claim, Py_ssize_t start, Py_ssize_t stop)
    cdef int _unmap(self, Allocation allocation, DriverMap mapped) except -1

cdef Intervals _write_maps_of(Allocation allocation)
