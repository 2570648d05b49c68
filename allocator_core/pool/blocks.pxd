cimport cython

from allocator_core.pool.heap cimport OffsetHeap, Span
from allocator_core.system.intervals cimport Interval, Intervals
from allocator_core.pool.observer cimport Observed
from allocator_core.system.ranges cimport RangeSet
from allocator_core.pool.size_classes cimport ClassSet, class_units, floor_class
from allocator_core.ordering.timeline cimport Timeline

@cython.final
cdef class Slab(Interval):
    cdef readonly object storage, host
    cdef readonly Py_ssize_t size, live, pins
    cdef readonly Py_ssize_t address
    cdef readonly bint zero_copy
    cdef bint protected, bracketed
    cdef dict views
    cdef Span first
    cdef Py_ssize_t dedicated_to, open_claims
    cdef long long last_ticket, merged_ticket, idle_since
    cdef bint is_candidate, retired, detached, inherited, is_lent

@cython.final
cdef class Block:
    cdef readonly Slab slab
    cdef readonly Py_ssize_t offset, capacity, size
    cdef Span span
    cdef void *next_cached
    cdef Py_ssize_t holders
    cdef readonly Py_ssize_t pins
    cdef int size_class
    cdef long long ticket, own_ticket, written, returned_at, epoch
    cdef bint oversized, exposed
    cdef readonly bint shared
    cdef Intervals claims
    cdef list aliases
    cdef tuple view_key
    cdef Py_ssize_t view_offset, view_size
    cdef RangeSet host_newer, device_newer, returning

cdef class BlockCache(Observed):
    cdef readonly Timeline timeline
    cdef readonly Py_ssize_t unit
    cdef readonly Py_ssize_t live_bytes, peak_bytes, live_blocks, pinned_bytes, pinned_blocks
    cdef readonly Py_ssize_t idle_bytes, idle_slabs, most_idle_bytes, most_idle_slabs
    cdef readonly bint closed
    cdef bint needs_drain, exact, dedicating
    cdef int shift
    cdef Py_ssize_t guard_size
    cdef long long epoch, handed_out, borrow_below, newly_cached_bytes
    cdef void *bins[2048]  # CLASS_COUNT
    cdef list returned, oversized
    cdef dict candidates
    cdef ClassSet filled
    cdef OffsetHeap heap

    @cython.final
    cdef inline int class_of(self, Py_ssize_t size) noexcept
    @cython.final
    cdef Py_ssize_t capacity_for(self, Py_ssize_t size) noexcept
    @cython.final
    @cython.locals(block=Block)
    cdef inline Block take(self, Py_ssize_t size, Py_ssize_t alignment)
    @cython.final
    @cython.locals(block=Block)
    cdef inline Block _take_from(self, int size_class, Py_ssize_t size, Py_ssize_t alignment)
    @cython.final
    cdef inline void _hand_out(self, Block block, Py_ssize_t size) noexcept
    @cython.final
    cdef void drop(self, Block block) noexcept
    @cython.final
    cdef inline void recycle(self, Block block) noexcept
    @cython.final
    cdef inline void leave_slab(self, Slab slab) noexcept
    @cython.final
    cdef inline void nominate(self, Slab slab) noexcept
    @cython.final
    cdef void withdraw(self, Slab slab) noexcept
    @cython.final
    @cython.locals(block=Block)
    cdef Block cut(self, Slab slab, Span span, Py_ssize_t size, Py_ssize_t alignment)
    @cython.final
    @cython.locals(slab=Slab)
    cdef Block carve(self, Py_ssize_t size, Py_ssize_t alignment, bint exhaustive)
    @cython.final
    cdef bint _is_kept_clear(self, Slab slab, Py_ssize_t size) noexcept
    @cython.final
    @cython.locals(block=Block)
    cdef Block _borrow(self, int size_class, Py_ssize_t size, Py_ssize_t alignment)
    @cython.final
    @cython.locals(block=Block)
    cdef void merge_cached(self, bint even_busy) noexcept
    @cython.final
    cdef void note_oversized(self, Block block) noexcept
    @cython.final
    cdef bint _may_merge(self, Block block, bint even_busy) noexcept
    @cython.final
    @cython.locals(block=Block)
    cdef void _sweep(self, bint merge, bint even_busy) noexcept
    @cython.final
    @cython.locals(slab=Slab)
    cdef void detach(self, list slabs, list detached) noexcept
    @cython.final
    cdef void pin(self, Block block) noexcept
    @cython.final
    cdef void unpin(self, Block block) noexcept
