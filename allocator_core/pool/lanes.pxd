cimport cython

from allocator_core.pool.attachment cimport HeldBlock, hold_block
from allocator_core.pool.blocks cimport FREE, LIVE, Block, SlabRecord
from allocator_core.pool.cache cimport KEPT, RECYCLED, AddressTable, Cache
from allocator_core.pool.heap cimport FEW, Heap
from allocator_core.pool.pool cimport Pool
from allocator_core.pool.slabs cimport Request, Slabs
from allocator_core.system.background cimport wake_within
from allocator_core.system.mutex cimport hold, let_go

cdef class Bundle
cdef class Lane

cdef struct LaneRecord:
    SlabRecord slab  # First, as a block's `slab` points here. `live` is 1 more than its blocks.
    void *heap
    void *owner  # the `Lane` around it
    LaneRecord *following  # among those that hits may use
    size_t stream
    int band
    Py_ssize_t used_bytes
    bint is_active

ctypedef LaneRecord *LanePointer
ctypedef Block *BlockPointer

@cython.locals(scattered=size_t)
cpdef long long bit_of(size_t stream) noexcept nogil

@cython.final
cdef class Lanes:
    cdef Pool pool
    cdef Cache cache
    cdef Slabs slabs
    cdef AddressTable table
    cdef LaneRecord *routes
    cdef Block *deferred
    cdef readonly bint joins, reuses
    cdef public Py_ssize_t least_used
    cdef public bint has_news

    @cython.locals(band=int, bound=size_t)
    cpdef int band_of(self, size_t size) noexcept nogil
    cpdef bint spills(self, int band) noexcept nogil
    @cython.locals(address=size_t)
    cpdef size_t take(self, size_t size, size_t stream) noexcept nogil
    cdef bint _would_pass_budget(self, Py_ssize_t size) noexcept nogil
    cdef size_t _hit(self, size_t size, size_t stream, int band) noexcept nogil
    cdef Block *_carve(self, LaneRecord *lane, Py_ssize_t size, Py_ssize_t capacity, Py_ssize_t tries) noexcept nogil
    @cython.locals(found=bint)
    cpdef bint has(self, size_t address) noexcept nogil
    cpdef Lane lane_at(self, size_t address)
    cpdef void note_use(self, size_t address, size_t stream) noexcept nogil
    @cython.locals(is_news=bint)
    cpdef bint release(self, size_t address) noexcept nogil
    cdef void _discount(self, Block *block) noexcept nogil
    @cython.locals(bundle=Bundle)
    cpdef take_deferred(self)
    @cython.locals(shown=SlabRecord)
    cpdef announce(self, size_t address, HeldBlock piece, size_t piece_address)
    @cython.locals(request=Request)
    cpdef hold_piece(self, Py_ssize_t least, Py_ssize_t most, Py_ssize_t asked, object owner)
    cpdef keep_past_close(self, HeldBlock piece)
    cpdef let_go_of(self, HeldBlock piece)

cdef class Lane:
    cdef LaneRecord record
    cdef Lanes lanes
    cdef Heap heap

    @cython.locals(is_empty=bint)
    cpdef bint unroute(self)
    cdef void _add(self, Block *block) noexcept
    cpdef size_t take(self, Py_ssize_t size, Py_ssize_t capacity)
    @cython.locals(found=list)
    cpdef list spans(self, Py_ssize_t least, Lane beside)

@cython.final
cdef class Bundle:
    cdef Block *first
    cdef readonly Py_ssize_t size
    cdef readonly long long stream_bits

    cdef void _push(self, Block *block) noexcept
    cpdef bint take_fit(self, Lane lane, Py_ssize_t size)
    cpdef bint take_range(self, Lane lane, size_t start, size_t stop)
    cpdef take_all(self, Lane lane)
    cpdef give_to(self, Lane target)
    cpdef give_back(self, Lanes lanes)

cdef LaneRecord *_lane_of(Block *block) noexcept nogil
cdef void _return_to_lane(Block *block) noexcept nogil
