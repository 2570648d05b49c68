cimport cython
from cpython.object cimport PyObject

from allocator_core.access.allocation cimport Allocation
from allocator_core.access.interface cimport access_of
from allocator_core.regions.manager cimport HostClaim, MemoryManager
from allocator_core.system.arrays cimport array_on, make_read_only
from allocator_core.system.atomics cimport Flag
from allocator_core.system.interrupts cimport call_from_finaliser
from allocator_core.system.waiting cimport fork_count

cdef extern from "Python.h":
    object PyCapsule_New(void *pointer, const char *name, void (*destroy)(PyObject *) noexcept)
    void *capsule_pointer "PyCapsule_GetPointer" (PyObject *capsule, const char *name) noexcept

@cython.final
cdef class PrivatePages:
    cdef object memory
    cdef Py_ssize_t shift, pins
    cdef long long faults
    cdef bint counts_faults

    cdef int refresh(self) except -1

cdef long long _page_faults() noexcept

# Said here too, or the collector would track subclasses in other modules.
@cython.no_gc
cdef class Lease:
    cdef bint was_on_device
    cdef public Py_ssize_t extent
    cdef public object advice, at_end
    cdef public bint is_recycled
    cdef public Lease inner
    cdef public set holders
    cdef PrivatePages pages

    cpdef check(self)
    cpdef wait(self)
    cpdef after_free(self)

cdef void call_at_end(object step) noexcept

@cython.final
cdef class Pin:
    cdef MemoryManager manager
    cdef Allocation allocation
    cdef object keep
    cdef Lease lease
    cdef Py_ssize_t start, size, address
    cdef Flag writable
    cdef bint is_device_export
    cdef HostClaim claim
    cdef PrivatePages pages

    @cython.locals(pages=PrivatePages, spare=list)
    cdef int show_privately(self) except -1
    @cython.locals(allocation=Allocation, pages=PrivatePages, spare=list, is_last=bint)
    cdef void let_go(self) noexcept
    cpdef _array(self, object info, bint is_writable)

@cython.locals(pin=Pin)
cdef Pin make_pin(MemoryManager manager, Allocation allocation, Py_ssize_t start, Py_ssize_t size, Lease lease)
cdef object prepare_private_pages(Allocation allocation)
@cython.locals(pages=PrivatePages)
cdef PrivatePages _map_privately(Allocation allocation)

@cython.final
cdef class Mapping:
    cdef object safety_net
    cdef HostClaim claim
    cdef Pin pin
    cdef object info, taken
    cdef bint is_users

    @cython.locals(pin=Pin)
    cdef object _array(self)

cdef object safety_net(HostClaim claim)
@cython.locals(claim=HostClaim)
cdef void _end_if_unwinding(PyObject *capsule) noexcept
