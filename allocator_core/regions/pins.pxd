cimport cython

from allocator_core.regions.allocation cimport Allocation, Lease
from allocator_core.regions.claims cimport Claim
from allocator_core.regions.manager cimport MemoryManager
from allocator_core.system.arrays cimport array_on, make_read_only
from allocator_core.system.atomics cimport Flag, increase

@cython.final
cdef class Pin:
    cdef MemoryManager manager
    cdef Allocation allocation
    cdef object keep
    cdef Lease lease
    cdef Py_ssize_t start, size
    cdef Flag writable
    cdef bint is_device_export
    cdef Claim claim

    @cython.locals(pin=Pin)
    cpdef Pin _without_view(self)

@cython.locals(allocation=Allocation)
cdef void unpin(Pin pin) noexcept

@cython.locals(pin=Pin)
cdef Pin make_pin(MemoryManager manager, Allocation allocation, Py_ssize_t start, Py_ssize_t size)

cdef object make_array(Pin pin, object info)
