cimport cython

from allocator_core.pool.blocks cimport (
    CACHED, FREE, HELD, INSPECT, LIVE, LOST, RECYCLE, Block, SlabRecord
)
from allocator_core.pool.heap cimport FEW, Heap
from allocator_core.pool.size_classes cimport CLASS_COUNT
from allocator_core.system.atomics cimport Count, Flag
from allocator_core.system.background cimport wake_within
from allocator_core.system.mutex cimport Mutex, hold, let_go
from allocator_core.system.waiting cimport enrol, now, unenrol

cdef enum:
    SMALL_BLOCK = 65536  # Anything smaller lies in small slabs, apart from the rest.
    _INSPECTED_BLOCK = 8388608
    _INSPECTIONS_PER_SWEEP = 8
    _MANY = 64  # blocks of one list, past which a walk of it would make growth quadratic
    _FEWEST_BUCKETS = 256

# How far a search goes.
cdef enum Effort:
    QUICK  # what is free and idle, or purged and within the budget
    THOROUGH  # what is free, busy or not
    OVER_BUDGET  # and purged pages, up to the limit
    ANYWHERE  # and every free block, also in slabs that are meant for other sizes

# What `release` did.
cdef enum Outcome:
    KEPT  # the block has other holders, or nothing more is due
    RECYCLED
    OVERFLOWED  # recycled, and now too many slabs are idle
    WITHHELD  # it is HELD, for the caller to pass to the reclaimer
    UNPINNED  # the pool is closed, and that was its slab's last pin
    UNKNOWN  # no block is at that address
    DEFERRED  # nothing, as it takes the GIL

cdef struct Figures:
    Py_ssize_t live_bytes, peak_bytes, live_blocks
    Py_ssize_t used_bytes  # the capacity of the LIVE blocks
    Py_ssize_t demand  # the recent peak of that
    Py_ssize_t reserved_bytes, peak_reserved_bytes
    Py_ssize_t cached_bytes  # what could go back to the plugin. Only `read` sets it.
    Py_ssize_t idle_bytes, idle_slabs, small_slab_bytes
    unsigned long long served_bytes  # all that was ever handed out
    long long idlings  # how often a slab has fallen idle

# What the policy has decided, as far as the cache acts on it by itself.
cdef struct Bounds:
    Py_ssize_t limit
    Py_ssize_t cached_bytes, idle_slabs  # A release that passes either asks for attention.
    Py_ssize_t slack_percent, slack_bytes  # the budget, over the demand
    Py_ssize_t huge_pages_from  # With so many bytes in use, commits end on a huge page.
    double sweep_seconds
    bint purges
    bint fills_small_slabs  # so that small slabs are added only when those there are full

@cython.final
cdef class AddressTable:
    cdef Block **buckets
    cdef size_t mask, count

    @cython.locals(scattered=size_t)
    cdef inline Block **_bucket(self, size_t address) noexcept nogil
    @cython.locals(index=size_t, old_size=size_t)
    cdef bint _resize(self, size_t size) noexcept nogil
    cdef inline void _insert(self, Block *block) noexcept nogil
    cdef void add(self, Block *block) noexcept nogil
    cdef void remove(self, Block *block) noexcept nogil
    cdef Block *find(self, size_t address) noexcept nogil

@cython.final
cdef class Bins:
    cdef int first_large_class
    cdef int counts[2]
    cdef short filled[2][CLASS_COUNT]
    cdef Block *heads[CLASS_COUNT]
    cdef bint listed[CLASS_COUNT]

    @cython.locals(is_large=bint)
    cdef inline void push(self, Block *block) noexcept nogil
    cdef inline Block *pop(self, int size_class, Py_ssize_t size, Py_ssize_t alignment) noexcept nogil

@cython.final
cdef class Cache:
    cdef Mutex mutex
    cdef Figures figures
    cdef Bounds bounds
    cdef readonly Py_ssize_t unit
    cdef int shift
    cdef Flag attention, observed
    cdef readonly bint closed
    cdef double sweep_due
    cdef int inspections
    cdef Count *completed
    cdef object progress
    cdef Bins bins
    cdef Heap small, large
    cdef AddressTable table
    cdef SlabRecord *candidates

    cdef inline int class_of(self, Py_ssize_t size) noexcept nogil
    cdef bint is_idle(self, Block *block) noexcept nogil
    cdef Block *take(self, Py_ssize_t size, Py_ssize_t alignment, int effort) noexcept nogil
    cdef Block *take_pinned(self, Py_ssize_t size) noexcept nogil
    cdef inline Block *find(self, Py_ssize_t size, Py_ssize_t alignment, int effort) noexcept nogil
    @cython.locals(small=bint)
    cdef Block *_carve(self, Py_ssize_t size, Py_ssize_t alignment, int effort) noexcept nogil
    @cython.locals(tries=Py_ssize_t, budget=Py_ssize_t, most=Py_ssize_t, most_for_huge_page=Py_ssize_t, added=Py_ssize_t)
    cdef Block *_carve_from(self, Heap heap, Py_ssize_t size, Py_ssize_t alignment, int effort) noexcept nogil
    cdef inline void hand_out(self, Block *block, Py_ssize_t size) noexcept nogil
    @cython.locals(demand=Py_ssize_t)
    cdef Py_ssize_t _budget(self, Py_ssize_t size) noexcept nogil
    cdef void merge(self, bint even_busy) noexcept nogil
    @cython.locals(index=int, kept=int, size_class=int)
    cdef inline void _merge_bins(self, bint large, bint even_busy) noexcept nogil
    @cython.locals(kept=int)
    cdef inline void _merge_bin(self, int size_class, bint even_busy) noexcept nogil
    cdef void list_as(self, Block *block, int state) noexcept nogil
    cdef void unlist(self, Block *block) noexcept nogil
    cdef void retain(self, Block *block) noexcept nogil
    cdef bint is_pinned(self, Block *block) noexcept nogil
    cdef void hand_to_pin(self, Block *block) noexcept nogil
    cdef inline void _pin_by_address(self, Block *block) noexcept nogil
    cdef int release(self, Block *block, bint pinned, long long ticket, bint withhold) noexcept nogil
    cdef Block *block_at(self, size_t address) noexcept nogil
    cdef int release_at(self, size_t address) noexcept nogil
    cdef inline Block *_pinned_at(self, size_t address) noexcept nogil
    cdef inline int _free(self, Block *block, bint withhold) noexcept nogil
    cdef int _release_after_close(self, Block *block, bint pinned) noexcept nogil
    cdef inline int recycle(self, Block *block) noexcept nogil
    cdef inline void enter_slab(self, SlabRecord *slab) noexcept nogil
    cdef inline void leave_slab(self, SlabRecord *slab) noexcept nogil
    cdef inline void list_candidate(self, SlabRecord *slab) noexcept nogil
    cdef inline Py_ssize_t cached_bytes(self) noexcept nogil
    cdef inline void unlock(self, int outcome) noexcept nogil
    @cython.locals(seconds=double)
    cdef void _schedule(self, bint soon) noexcept nogil
    cdef void ask_for_attention(self) noexcept nogil
    cpdef void plan_sweep(self) noexcept
    cpdef void set_attention(self, bint attention) noexcept
    cdef inline bint _has_overflowed(self, Py_ssize_t more_slabs) noexcept nogil
    cdef bint has_overflowed(self, Py_ssize_t more_slabs) noexcept
    cpdef Figures read(self) noexcept
    cpdef Py_ssize_t over_budget(self, Py_ssize_t size) noexcept
    cpdef void note_peak(self) noexcept
    cpdef void lower_demand(self, Py_ssize_t size) noexcept
    cdef double seconds_to_sweep(self) noexcept
    cdef void begin_sweep(self) noexcept
