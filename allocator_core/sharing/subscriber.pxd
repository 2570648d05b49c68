cimport cython

from allocator_core.regions.region cimport MemoryRegion
from allocator_core.sharing.regions cimport FrameLease, lend, may_be_busy
from allocator_core.sharing.ring cimport ReadingEnd
from allocator_core.system.waiting cimport deadline_after

@cython.final
cdef class Hold(FrameLease):
    cdef ReadingEnd end
    cdef int index
    cdef long long number

@cython.final
cdef class Subscriber:
    cdef readonly ReadingEnd end
    cdef readonly object info
    cdef public bint is_writable, keeps_descriptors
    cdef public long long last_number
    cdef object backend, inbox, last_info, __weakref__
    cdef dict imported
    cdef Py_ssize_t last_size
    cdef long long serial, frees

    @cython.locals(hold=Hold, region=MemoryRegion, expected=cython.longlong, deadline=double, index=int)
    cpdef receive(self, object timeout)
    @cython.locals(serial=cython.longlong, whole=MemoryRegion)
    cdef bint _fill(self, object frame, MemoryRegion region, Hold hold, double deadline) except -1
    cdef int _forget_freed(self) except -1
