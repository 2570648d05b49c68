cimport cython

from allocator_core.regions.region cimport MemoryRegion
from allocator_core.sharing.regions cimport (
    FrameLease, allow_writes, backend_of, finish_writes, forbid_writes, has_parts, lease_of, lend,
    may_be_busy, poll_commands, revoke
)
from allocator_core.sharing.ring cimport End, ReadingEnd, WritingEnd
from allocator_core.sharing.waiting cimport deadline_after

@cython.final
cdef class Hold(FrameLease):
    cdef Slots slots
    cdef int slot

@cython.final
cdef class Slots:
    cdef readonly End end
    cdef object info
    cdef list regions, guards, lingering
    cdef bint has_watcher

    @cython.locals(slot=int, deadline=double)
    cpdef borrow(self, object timeout)
    @cython.locals(region=MemoryRegion, hold=Hold)
    cpdef publish(self, object frame)
    @cython.locals(slot=int, deadline=double)
    cpdef receive(self, object timeout)
    cdef int _wait(self, double deadline, str failure) except -1
    cdef object _blank_frame(self)
    @cython.locals(hold=Hold)
    cdef object _lend(self, object frame, int slot, bint read_only)
    @cython.locals(region=MemoryRegion)
    cdef int let_go(self, int slot) except -1
    @cython.locals(slot=int)
    cpdef _release_finished(self)
