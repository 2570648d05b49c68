cimport cython

from allocator_core.ordering.timeline cimport Timeline
from allocator_core.regions.allocation cimport Allocation
from allocator_core.regions.coherence cimport (
    catch_up_with_owner, count_copy, follow_events, last_event, mark_newer, publish, track
)
from allocator_core.regions.manager cimport MemoryManager
from allocator_core.regions.pins cimport Pin
from allocator_core.regions.region cimport MemoryRegion

@cython.locals(allocation=Allocation)
cdef object _transfers_for(MemoryRegion region, object info)
@cython.locals(allocation=Allocation)
cdef bint _begin(Pin pin) except -1
@cython.locals(pin=Pin, manager=MemoryManager, allocation=Allocation, timeline=Timeline)
cpdef bint write(MemoryRegion region, object info, object values) except -1
@cython.locals(pin=Pin, manager=MemoryManager, allocation=Allocation, timeline=Timeline, ticket=cython.longlong)
cpdef read(MemoryRegion region, object info)
