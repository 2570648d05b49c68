cimport cython

from allocator_core.access.allocation cimport Allocation, Claim, Claims, Segment
from allocator_core.access.interface cimport Access, Copies, access_of, follow_owner, hand_to_owner
from allocator_core.ordering.timeline cimport Timeline
from allocator_core.pool.attachment cimport Attachment
from allocator_core.pool.blocks cimport Block
from allocator_core.pool.pool cimport Pool
from allocator_core.system.arrays cimport make_read_only
from allocator_core.system.atomics cimport Flag
from allocator_core.system.interrupts cimport call_from_finaliser
from allocator_core.system.intervals cimport Interval, Intervals
from allocator_core.system.python_api cimport PyTraceMalloc_Track, PyTraceMalloc_Untrack
from allocator_core.system.threads cimport pthread_self
from allocator_core.system.waiting cimport Lock

# Each purpose gives way to more than the one before it.
cdef enum Purpose:
    WAIT  # to the running kernels of other threads on the host
    VIEW  # and to other processes that are reading
    MAP  # and to maps
    LAUNCH  # and to views
    LOAN

cdef enum:
    _DOMAIN = 0x616C6C6F

@cython.final
cdef class MemoryManager(Attachment):
    cdef readonly Pool pool
    cdef readonly Timeline timeline
    cdef readonly Lock lock
    cdef readonly Copies copies
    cdef readonly Py_ssize_t view_alignment, word_size
    cdef public object imports
    cdef readonly Intervals segments
    cdef Intervals claimed
    cdef list abandoned
    cdef Untracker untracker

    cpdef int prepare(self) except -1
    cpdef bint is_closed(self) noexcept
    @cython.locals(alias=Allocation, shift=Py_ssize_t)
    cdef bint make_way(self, Allocation allocation, Py_ssize_t start, Py_ssize_t stop, bint writes, Purpose purpose) except -1
    @cython.locals(claim=HostClaim)
    cdef bint _make_way(self, Claims claims, Py_ssize_t start, Py_ssize_t stop, bint writes, Purpose purpose) except -1
    @cython.locals(claim=HostClaim, readers=Readers)
    cpdef str _obstacle(self, Claims claims, Py_ssize_t start, Py_ssize_t stop, bint writes, Purpose purpose)
    @cython.locals(claim=HostClaim, claims=Claims, access=Access, other=Claim)
    cdef HostClaim open_claim(self, Allocation allocation, Py_ssize_t start, Py_ssize_t stop, str mode, Purpose purpose)
    @cython.locals(allocation=Allocation, claim=Claim, index=Intervals)
    cpdef Allocation claimed_around(self, Py_ssize_t start, Py_ssize_t stop)
    @cython.locals(allocation=Allocation, claims=Claims, found=list)
    cdef list _open_claims(self)
    @cython.locals(untracker=Untracker)
    cdef int untrack_when_freed(self, Block *block) except -1

@cython.final
cdef class HostClaim(Claim):
    cdef MemoryManager manager
    cdef Allocation allocation
    cdef long long ticket
    cdef Py_ssize_t address
    cdef list awaited
    cdef set siblings
    cdef unsigned long kernel_thread
    cdef Flag is_in_bare_use
    cdef object array

    @cython.locals(timeline=Timeline, access=Access, pool=Pool)
    cdef int wait(self) except -1
    cdef int _enter(self) except -1
    cpdef end(self)
    @cython.locals(manager=MemoryManager, pool=Pool)
    cdef int _end(self) except -1
    @cython.locals(claims=Claims)
    cdef int _list(self) except -1
    @cython.locals(claims=Claims)
    cdef int _unlist(self) except -1
    @cython.locals(allocation=Allocation, access=Access, timeline=Timeline)
    cdef int _hand_to_device(self) except -1
    @cython.locals(lock=Lock, pool=Pool)
    cdef void abandon(self) noexcept

@cython.final
cdef class Readers(Interval):
    cdef object is_over
    cdef Flag has_ended

@cython.final
cdef class Untracker(Attachment):
    cdef Pool pool
    cdef set keys

    cdef int _untrack(self, size_t key) except -1

# Inline, as it is on the hit path.
cdef inline int show_in_tracemalloc(MemoryManager manager, Block *block, size_t size) except -1:
    if PyTraceMalloc_Track(_DOMAIN, <size_t> block, size) == 0:
        return manager.untrack_when_freed(block)
    return 0
