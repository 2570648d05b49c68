# The pool's records. Only this package reads or writes their fields, and only under the cache's
# mutex, except that a block's owner may read where it lies.

cdef enum State:
    LIVE  # with its owner
    CACHED  # in a bin, as it was freed
    FREE  # in a heap, merged with its free neighbours
    PURGED  # in a heap, and without pages
    HELD  # with the reclaimer or an attachment
    LOST  # never used again, and so waits for its slab to go

# What becomes of a block once its last holder has released it.
cdef enum Fate:
    RECYCLE
    INSPECT  # recycle, after a look at whether anyone touched its pages
    DISCARD  # the pool caches nothing
    SHARED  # another process may still use its bytes

cdef struct Block

# Which requests may lie in a slab, so that none holds it hostage. The policy chooses these.
cdef struct Admission:
    Py_ssize_t least  # in any case
    Py_ssize_t least_alone  # in the idle slab
    Py_ssize_t spread  # the greatest ratio to `first_size` in the slab in use, or 0 for any
    Py_ssize_t filling_spread  # the same, while the slab `is_filling`

cdef struct SlabRecord:
    void *slab  # the `Slab` around it
    void *wrapper  # what the backend has made of its memory
    Block *first
    SlabRecord *next_candidate
    size_t address
    Py_ssize_t size, purged_bytes
    Admission admission
    Py_ssize_t first_size  # the capacity of the block that last ended its idleness
    Py_ssize_t live  # its blocks that are LIVE or HELD. With none it is idle.
    Py_ssize_t pins  # counted only once the pool is closed
    long long idle_since
    int advice_count  # calls of `madvise` on parts of it, since the last on all of it
    bint small, divisible, purgeable
    bint is_filling  # none of its blocks has been freed since it was last idle
    bint has_huge_pages  # where the pool allows them
    bint is_candidate  # listed as perhaps unused
    bint retired  # goes back as soon as it is idle
    bint leaving

# A slab's blocks tile it in order and start on a unit. No two neighbours are both FREE or both
# PURGED, and a PURGED block is whole pages.
cdef struct Block:
    SlabRecord *slab  # NULL if `close` gave the slab back under its owner
    Block *following  # in its bin or free list
    Py_ssize_t capacity
    Py_ssize_t size  # as its owner asked
    long long ticket  # the last command that used any of it
    int size_class  # in a heap, the index of its free list
    int pins  # holders that outlast `close`
    unsigned char state, fate
    unsigned char owned  # by whoever took it, and `close` doesn't wait for that holder
    unsigned char listed  # in the address table
    size_t address
    Block *next_in_bucket
    Block *previous  # in its free list
    Block *before
    Block *after
    size_t used_start, used_stop  # when FREE: holds all that was in use since the last sweep

# All that code outside the pool learns of a block. This much stays the same while it has an owner.
cdef struct Place:
    size_t address
    Py_ssize_t size, capacity

cdef inline Place place_of(Block *block) noexcept nogil:
    cdef Place place
    place.address, place.size, place.capacity = block.address, block.size, block.capacity
    return place

# Where a block lies. Only the block's sole holder may ask, and must keep `close` off meanwhile.
cdef struct Origin:
    void *slab
    void *wrapper
    Py_ssize_t offset
    long long ticket

cdef inline Origin origin_of(Block *block) noexcept nogil:
    cdef Origin origin
    origin.slab, origin.wrapper, origin.offset, origin.ticket = NULL, NULL, 0, block.ticket
    if block.slab:
        origin.slab, origin.wrapper = block.slab.slab, block.slab.wrapper
        origin.offset = block.address - block.slab.address
    return origin
