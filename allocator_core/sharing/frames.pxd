cimport cython

from allocator_core.pool.blocks cimport Block
from allocator_core.regions.coherence cimport catch_up_with_owner, end_device_access
from allocator_core.system.intervals cimport Intervals
from allocator_core.regions.mapping cimport Claim
from allocator_core.regions.region cimport MemoryRegion, make_region
from allocator_core.sharing.regions cimport finish_writes, may_be_busy
from allocator_core.sharing.ring cimport End, ReadingEnd, WritingEnd
from allocator_core.sharing.waiting cimport deadline_after

@cython.final
cdef class Hold:
    cdef Slots slots
    cdef int slot

@cython.final
cdef class Slots:
    cdef readonly End end
    cdef object info
    cdef list regions, guards, lingering
    cdef bint has_watcher

    @cython.locals(slot=int, deadline=double, guard=Claim)
    cpdef borrow(self, object timeout)
    @cython.locals(region=MemoryRegion, whole=MemoryRegion, hold=Hold)
    cpdef publish(self, object frame)
    @cython.locals(slot=int, deadline=double)
    cpdef receive(self, object timeout)
    cdef int _wait(self, double deadline, str failure) except -1
    cdef object _blank_frame(self)
    @cython.locals(whole=MemoryRegion, hold=Hold)
    cdef object _lend(self, object frame, int slot, bint read_only)
    @cython.locals(guard=Claim)
    cdef int _guard(self, int slot, Block block) except -1
    @cython.locals(region=MemoryRegion)
    cdef int let_go(self, int slot) except -1
    @cython.locals(region=MemoryRegion, slot=int, block=Block)
    cpdef _release_finished(self)

cpdef bint is_in_channel(MemoryRegion region) except -1
