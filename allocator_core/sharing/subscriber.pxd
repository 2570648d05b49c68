cimport cython

from allocator_core.regions.region cimport MemoryRegion
from allocator_core.sharing.layout cimport Record
from allocator_core.sharing.parties cimport lock_end, notice_any_fork, unlock_end
from allocator_core.sharing.regions cimport FrameLease, has_parts, lend, may_be_busy
from allocator_core.sharing.ring cimport AT_THE_END, WRITER_LOST, ReadingEnd
from allocator_core.system.free_threading cimport NO_GIL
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

    @cython.locals(hold=Hold, region=MemoryRegion, expected=cython.longlong, deadline=double,
                   record=Record)
    cpdef receive(self, object timeout)
    @cython.locals(index=int)
    cdef object _hold_next(self, object frame, Hold hold, Record *record)
    cdef object _understand(self, bytes description, Hold hold, long long serial)
    @cython.locals(whole=MemoryRegion, missed=cython.longlong, is_mine=bint)
    cdef bint _fill(
        self, object frame, MemoryRegion region, Hold hold, long long id, double deadline
    ) except -1
    cdef int _forget_freed(self, long long frees) except -1

cpdef int _release(ReadingEnd end, int index, long long number) except -1
