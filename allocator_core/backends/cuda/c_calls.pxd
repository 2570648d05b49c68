cimport cython

from allocator_core.pool.lanes cimport Lanes
from allocator_core.system.atomics cimport Count, increase
from allocator_core.system.background cimport wake_within
from allocator_core.system.interrupts cimport call_from_finaliser
from allocator_core.system.threads cimport SYS_gettid, pthread_self, syscall

ctypedef int (*DriverCall)(size_t first, size_t second) noexcept nogil
ctypedef int (*WaitForEvent)(size_t event) noexcept nogil
ctypedef void (*Throw)(size_t exception, size_t kind, size_t destructor) noexcept nogil

cdef enum:
    _CAPTURE_IMPLICIT = 906
    _KNOWN_STREAMS = 251

# One backend's lanes, as PyTorch's functions find them. It is never freed.
cdef struct Client:
    void *lanes
    int device  # whose allocations it serves, or -1 if only a `MemPool`'s
    size_t record, wait, context, event  # for a `MemPool`: how to wait for the whole GPU
    size_t known[_KNOWN_STREAMS]
    size_t following

ctypedef Client *ClientPointer

cdef Count _first_client, _captures, _capturing_thread, _capturing_stream
cdef object _handler

cpdef size_t key_of(size_t stream) noexcept
cdef Client *_client_of(int device) noexcept nogil
@cython.locals(address=size_t, throw=size_t, exception=size_t, kind=size_t, destructor=size_t)
cdef size_t _miss(size_t size, int device, size_t stream) noexcept nogil
@cython.locals(address=size_t)
cdef size_t _allocate(size_t size, int device, size_t stream) noexcept nogil
cdef bint _may_be_in_a_capture(size_t stream) noexcept nogil
@cython.locals(is_kept=bint)
cdef void _free(size_t address, size_t size, int device, size_t stream) noexcept nogil
cdef void _record_stream(size_t address, size_t stream) noexcept nogil
cdef bint _ask(str name, tuple arguments) noexcept

@cython.locals(status=int, error=int)
cpdef int record_unless_capturing(size_t is_capturing, size_t record, size_t event, size_t stream) noexcept

@cython.final
cdef class GraphCount:
    cdef Count count

cdef void _graph_ended(Count *count) noexcept nogil

@cython.final
cdef class CupyBlock:
    cdef Lanes lanes
    cdef object pool, current_stream
    cdef size_t key
    cdef readonly size_t address, size
