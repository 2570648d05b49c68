cimport cython

from allocator_core.pool.blocks cimport Block
from allocator_core.imports.book cimport Lease
from allocator_core.regions.region cimport MemoryRegion

cdef bint may_be_busy(MemoryRegion region) noexcept
cpdef finish_writes(MemoryRegion region)
cpdef mark_as_arrival(MemoryRegion region)
cpdef mark_as_snapshot(MemoryRegion region)
cpdef keep_out_of_cache(MemoryRegion region)
