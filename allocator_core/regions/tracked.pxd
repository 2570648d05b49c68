cimport cython

from allocator_core.pool.attachment cimport Attachment
from allocator_core.pool.blocks cimport Block
from allocator_core.pool.pool cimport Pool
from allocator_core.regions.manager cimport MemoryManager
from allocator_core.system.python_api cimport PyTraceMalloc_Track, PyTraceMalloc_Untrack

cdef enum:
    _DOMAIN = 0x616C6C6F

@cython.final
cdef class Untracker(Attachment):
    cdef Pool pool
    cdef set keys

    cdef int _untrack(self, size_t key) except -1

@cython.locals(untracker=Untracker)
cdef int untrack_when_freed(MemoryManager manager, Block *block) except -1

# Inline, as it is on the hit path.
cdef inline int show_in_tracemalloc(MemoryManager manager, Block *block, size_t size) except -1:
    if PyTraceMalloc_Track(_DOMAIN, <size_t> block, size) == 0:
        return untrack_when_freed(manager, block)
    return 0
