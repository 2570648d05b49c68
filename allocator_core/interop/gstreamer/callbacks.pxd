cimport cython
from libc.stdint cimport int64_t

from allocator_core.regions.lending cimport FrameLease, may_be_busy
from allocator_core.system.atomics cimport Count, Flag, increase
from allocator_core.system.waiting cimport fork_count

# The starts of GStreamer's public structs.
cdef struct MiniObject:
    size_t type
    int references, locks
    unsigned flags
    void *rest[5]

cdef struct Memory:
    MiniObject base
    void *allocator
    Memory *parent
    size_t maxsize, align, offset, size

cdef struct Buffer:
    MiniObject base
    void *pool
    int64_t pts

cdef struct VideoMeta:
    int meta_flags
    void *info
    Buffer *buffer
    int flags, format, id
    unsigned width, height, n_planes
    size_t offset[4]
    int stride[4]

# In the order of `CALLS`.
cdef struct Calls:
    void *(*pull)(size_t sink, int64_t timeout) noexcept nogil
    void (*unref)(void *sample) noexcept nogil
    Buffer *(*buffer_of)(void *sample) noexcept nogil
    unsigned (*count_memories)(Buffer *buffer) noexcept nogil
    Memory *(*peek_memory)(Buffer *buffer, unsigned index) noexcept nogil
    VideoMeta *(*video_meta_of)(Buffer *buffer) noexcept nogil
    void *(*memory_data)(Memory *memory, unsigned key) noexcept nogil
    int (*set_flags)(Buffer *buffer, unsigned flags) noexcept nogil
    int (*lock)(size_t memory, unsigned flags) noexcept nogil
    void *(*object_data)(void *instance, unsigned key) noexcept nogil
    size_t (*allocate)(void *allocator, size_t size, size_t parameters) noexcept nogil
    void *(*caps_of)(size_t sample) noexcept nogil
    void *(*structure_of)(void *caps, unsigned index) noexcept nogil
    char *(*text_of)(void *structure, const char *field) noexcept nogil
    void *(*copy)(void *sample) noexcept nogil

cdef Calls _gst
cdef Flag _is_exiting
cdef Count _callers
cdef long _forks_made
cdef unsigned _holder_key, _tag_memory, _exclusive

@cython.final
@cython.no_gc
cdef class BlockUse:
    cdef readonly object block
    cdef list spares
    cdef public size_t memory

@cython.final
@cython.no_gc
cdef class Loan(FrameLease):
    cdef readonly size_t sample, buffer
    cdef readonly object timestamp, interlace_mode
    cdef readonly tuple video_meta, pieces
    cdef readonly list owners
    cdef public object before_return
    cdef public BlockUse use
    cdef long forks, forks_made
    cdef bint is_exported

    @cython.locals(index=cython.uint, mode=cython.p_char)
    cdef int _read(self) except -1

@cython.locals(loan=Loan, sample=cython.p_void)
cpdef Loan pull(size_t sink, int64_t nanoseconds)
cpdef _give_back(size_t sample, BlockUse use, bint is_retired, object before_return)
cdef bint _enter() noexcept nogil
cdef size_t _call(void *function, size_t first, size_t second) noexcept nogil
cdef size_t _call_with_gil(void *function, size_t first, size_t second) noexcept
cdef size_t _allocate(void *allocator, size_t size, size_t parameters) noexcept nogil
cdef int _handle(size_t sender, size_t subject, void *handler) noexcept nogil
cdef void _drop(void *holder) noexcept nogil
