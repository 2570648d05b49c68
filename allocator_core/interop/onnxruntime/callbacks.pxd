cimport cython
from libc.stdint cimport uint32_t

from allocator_core.interop.malloc cimport Malloc
from allocator_core.pool.attachment cimport Attachment
from allocator_core.system cimport atomics
from allocator_core.system.interrupts cimport raise_later

cdef enum:
    _ALIGNMENT = 64
    _OVERREAD = 32  # Some of its quantised kernels read up to 30 bytes past a buffer.
    _TRIM_STEP = 4 << 20

cdef struct OrtAllocator:
    uint32_t version
    void *(*allocate)(OrtAllocator *, size_t) noexcept nogil
    void (*free)(OrtAllocator *, void *) noexcept nogil
    void *(*describe)(OrtAllocator *) noexcept nogil
    void *of_later_versions[8]
    # The rest is ours.
    void *memory_info
    void *owner  # the `Allocator`, valid while there are users
    long long users  # the `Tether`, and each call in progress
    long long loaded  # bytes asked for during this load
    long long trim_at  # the next value of `loaded` that trims libc's heap; 0 outside a load

ctypedef void (*Thrower)() noexcept nogil
ctypedef int (*Trimmer)(size_t) noexcept nogil

cdef void *_api_base
cdef Thrower _throw_bad_alloc
cdef Trimmer _malloc_trim

@cython.final
cdef class Allocator(Malloc):
    cdef OrtAllocator *callbacks
    cdef object on_refusal

@cython.final
cdef class Tether(Attachment):
    cdef OrtAllocator *callbacks

cdef public void *RegisterCustomOps(void *options, void *api_base) noexcept nogil
@cython.locals(users=cython.longlong)
cdef bint _add_user(OrtAllocator *callbacks) noexcept nogil
cdef void _drop_user(OrtAllocator *callbacks) noexcept nogil
@cython.locals(data=cython.p_void)
cdef void *_from_libc(size_t size) noexcept nogil
@cython.locals(data=cython.p_void)
cdef void *_allocate(OrtAllocator *callbacks, size_t size) noexcept nogil
@cython.locals(loaded=cython.longlong, trim_at=cython.longlong)
cdef void _trim_while_loading(OrtAllocator *callbacks, size_t size) noexcept nogil
cdef void _free(OrtAllocator *callbacks, void *data) noexcept nogil
cdef void *_describe(OrtAllocator *callbacks) noexcept nogil
