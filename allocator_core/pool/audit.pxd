cimport cython

from allocator_core.pool.blocks cimport CACHED, FREE, HELD, LIVE, PURGED, Block
from allocator_core.pool.cache cimport Cache, Figures
from allocator_core.pool.size_classes cimport CLASS_COUNT, FreeList, floor_class
from allocator_core.pool.slabs cimport Slab, Slabs
from allocator_core.system.mutex cimport hold, let_go

@cython.locals(members=list, fault=str)
cpdef audit(Slabs slabs)
@cython.locals(slab=Slab, found=Figures, listed=Py_ssize_t, live=Py_ssize_t, purged=Py_ssize_t, size_class=int, fault=str, count=Py_ssize_t)
cdef str _fault_in(Cache cache, list members)
cdef str _fault_of(Cache cache, Block *block)
@cython.locals(size_class=int, count=Py_ssize_t)
cdef Py_ssize_t _count(FreeList blocks, int state) noexcept
