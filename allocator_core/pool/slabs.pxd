cimport cython

from allocator_core.pool.blocks cimport (
    CACHED, DISCARD, FREE, HELD, LIVE, LOST, PURGED, RECYCLE, SHARED, Admission, Block, SlabRecord
)
from allocator_core.pool.cache cimport (
    ANYWHERE, OVER_BUDGET, QUICK, SMALL_BLOCK, THOROUGH, Cache, Figures
)
from allocator_core.pool.heap cimport FreeLists, Heap, forbid_huge_pages, whole_pages
from allocator_core.system.mutex cimport hold, let_go

@cython.final
cdef class Slab:
    cdef SlabRecord record
    cdef Cache cache
    cdef public object memory, wrapper, is_shared
    cdef public bint inherited
    cdef readonly long long ticket
    cdef readonly Py_ssize_t size
    cdef readonly bint is_small, has_huge_pages

    cdef SlabRecord _read(self) noexcept
    cpdef restrict(self, Admission admission)

@cython.final
cdef class Request:
    cdef Cache cache
    cdef Block *block
    cdef readonly Py_ssize_t size, alignment, piece_size, asked
    cdef readonly object owner
    cdef readonly bint is_nested

    cdef bint _take(self, int effort) except -1

@cython.final
cdef class Slabs:
    cdef readonly Cache cache
    cdef readonly dict members
    cdef Figures in_lanes  # the part of the cache's live and used figures that lies in `Lanes`

    @cython.locals(heap=Heap, lead=Py_ssize_t)
    cpdef add(self, Slab slab, Request request, Py_ssize_t margin, bint is_purged)
    cpdef list unused(self)
    @cython.locals(slab=Slab)
    cpdef list detach(self, list slabs)
    cdef void _dismantle(self, Slab slab) noexcept
    cdef void _prune_candidates(self) noexcept
    cpdef forget(self, Slab slab)
    cpdef mark_live_as_shared(self, Slab slab)
    cpdef stop_reusing(self, Slab slab)
    cpdef make_purgeable(self, Slab slab)
    @cython.locals(found=list)
    cpdef list blocks_in_use(self, Slab slab)
    @cython.locals(slab=Slab)
    cpdef close(self)
    @cython.locals(slab=Slab, found=Figures, listed=Py_ssize_t, live=Py_ssize_t, purged=Py_ssize_t, size_class=int, fault=str)
    cdef str fault(self, list members)

@cython.final
cdef class Purger:
    cdef Cache cache
    cdef Block *chosen
    cdef Py_ssize_t chosen_bytes
    cdef readonly bint has_more

    @cython.locals(purged=Py_ssize_t, done=bint, failed=bint)
    cpdef Py_ssize_t purge(self, object function, Py_ssize_t wanted, bint only_stale) except -1
    @cython.locals(gathered=Py_ssize_t)
    cdef Block *_gather(self, Heap heap, Py_ssize_t wanted) noexcept
    @cython.locals(start=size_t, stop=size_t, used_start=size_t, used_stop=size_t, missing=Py_ssize_t)
    cdef void _choose(self, Heap heap, Py_ssize_t wanted, bint only_stale) noexcept
    cdef void _cut(self, Heap heap, Block *block, size_t start, size_t stop) noexcept
    @cython.locals(ticket=cython.longlong)
    cpdef last_ticket(self)

cdef bint _is_unused(Cache cache, SlabRecord *slab) noexcept
@cython.locals(ticket=cython.longlong)
cdef long long _last_ticket(Heap heap) noexcept
@cython.locals(lists=FreeLists, heap=Heap)
cdef str _fault_of(Cache cache, Block *block)
