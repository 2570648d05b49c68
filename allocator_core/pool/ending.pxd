from allocator_core.pool.blocks cimport Slab
from allocator_core.pool.heap cimport OffsetHeap
from allocator_core.system.intervals cimport Intervals
from allocator_core.pool.upkeep cimport Upkeep

cdef class Closable(Upkeep):
    cdef dict claims
    cdef Intervals claims_by_address
    cdef long long final_ticket
    cdef bint unseen_work
