cimport cython

from allocator_core.memory.blocks cimport Block
from allocator_core.memory.imports cimport Lease
from allocator_core.memory.region cimport MemoryRegion

cdef bint may_be_busy(MemoryRegion region) noexcept
cpdef finish_writes(MemoryRegion region)
cpdef mark_as_arrival(MemoryRegion region)
cpdef mark_as_snapshot(MemoryRegion region)
cpdef keep_out_of_cache(MemoryRegion region)
