cimport cython

from allocator_core.access.allocation cimport Allocation, Claim
from allocator_core.access.interface cimport Access
from allocator_core.system.intervals cimport Interval, Intervals

@cython.final
cdef class DriverMap(Interval):
    cdef str mode
    cdef long long ticket
    cdef bint was_used, is_undone

cdef class DriverMapped(Access):
    @cython.locals(write_maps=Intervals, start=Py_ssize_t, stop=Py_ssize_t, mapped=DriverMap)
    cpdef begin_host(self, Allocation allocation, Claim claim)
    @cython.locals(write_maps=Intervals, start=Py_ssize_t, stop=Py_ssize_t, mapped=DriverMap)
    cpdef end_host(self, Allocation allocation, Claim claim)
    @cython.locals(mapped=DriverMap)
    cdef DriverMap _map(self, Allocation allocation, Claim claim, Py_ssize_t start, Py_ssize_t stop)
    cdef int _end_map(self, Allocation allocation, Claim claim, DriverMap mapped) except -1

cdef class MappedAhead(DriverMapped):
    cdef Intervals spare_maps

    @cython.locals(spare=DriverMap, fits=bint)
    cdef DriverMap _map(self, Allocation allocation, Claim claim, Py_ssize_t start, Py_ssize_t stop)
    @cython.locals(spare=DriverMap)
    cdef int _end_map(self, Allocation allocation, Claim claim, DriverMap mapped) except -1
    cdef int _drop(self, DriverMap spare) except -1
    @cython.locals(spare=DriverMap, ticket=cython.longlong)
    cpdef before_command(self, Allocation allocation, Py_ssize_t start, Py_ssize_t stop, bint writes)
    @cython.locals(spare=DriverMap, is_output=bint)
    cpdef after_command(self, Allocation allocation, Py_ssize_t start, Py_ssize_t stop, bint writes)
    cdef long long _next_ticket(self, Allocation allocation) except -1

cdef bint _may_have_spares(Allocation allocation) except -1
cdef Intervals _write_maps_of(Allocation allocation)
