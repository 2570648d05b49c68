cimport cython

from allocator_core.pool.attachment cimport Attachment, HeldBlock, Progress, hold_block
from allocator_core.pool.blocks cimport INSPECT, LOST, RECYCLE, SHARED, Block
from allocator_core.pool.cache cimport KEPT, OVERFLOWED, QUICK, RECYCLED, THOROUGH, UNPINNED, WITHHELD, Cache
from allocator_core.pool.slabs cimport Request, Slabs
from allocator_core.system.atomics cimport Flag
from allocator_core.system.waiting cimport Lock, fork_count
from allocator_core.system.mutex cimport hold, let_go

# Unlike an ordinary global, this one outlasts the wiping of the module.
cdef object _last_module

@cython.final
cdef class Reclaimer:
    cdef Cache cache
    cdef Progress progress
    cdef Lock lock
    cdef object giving_back
    cdef list attachments, returned, awaiting_commands, awaiting_driver
    cdef bint has_retired
    cdef Py_ssize_t untouched_bytes
    cdef long forks

    cdef bint is_unaware_of_fork(self) noexcept
    cpdef catch_up(self)
    @cython.locals(attachment=Attachment, is_left=bint)
    cpdef reclaim(self, bint wait=*)
    @cython.locals(held=HeldBlock, attachment=Attachment)
    cdef int _pass_on_returned(self) except -1
    cdef void _take_back(self, HeldBlock held) noexcept

@cython.final
cdef class Pool:
    cdef Cache cache
    cdef readonly Lock lock
    cdef readonly Py_ssize_t unit, largest
    cdef readonly Flag closed
    cdef readonly bint orphaned
    cdef readonly object settings, upstream, source
    cdef bint by_descriptor
    cdef Slabs slabs
    cdef Reclaimer reclaimer
    cdef object giving_back, supply, shutdown
    cdef list attachments, observers, checkers
    cdef object __weakref__

    cdef _use_progress(self, Progress progress)
    cdef Block *take(self, Py_ssize_t size) noexcept
    cdef Block *take_for_device(self, Py_ssize_t size) noexcept
    cdef Block *acquire(self, Py_ssize_t size, Py_ssize_t alignment, object owner) except NULL
    cdef Block *_acquire(self, Py_ssize_t size, Py_ssize_t alignment, object owner, bint is_nested) except NULL
    @cython.locals(request=Request, held=HeldBlock)
    cdef Block *_miss(self, Py_ssize_t size, Py_ssize_t alignment, object owner, bint is_nested) except NULL
    cdef int _serve(self, Request request) except -1
    @cython.locals(observer=Attachment)
    cdef int _tell_allocated(self, Block *block) except -1
    cdef Block *take_pinned(self, size_t size) noexcept nogil
    cdef Block *acquire_pinned(self, object size, object owner) except NULL
    cdef int wait_until_idle(self, Block *block) except -1
    cdef void retain(self, Block *block) noexcept
    cdef bint is_pinned(self, Block *block) noexcept
    cdef void release(self, Block *block, bint pinned, long long ticket, bint was_exposed) noexcept
    @cython.locals(observer=Attachment)
    cdef void _tell_freed(self, Block *block) noexcept
    cdef int _finish_release(self, int outcome, Block *block, bint was_exposed) except -1
    cdef void mark_as_shared(self, Block *block) noexcept
    cdef int unpinned_after_close(self) except -1
    cdef void expect_work(self) noexcept
    cpdef plan_sweep(self)
    cpdef ask_for_attention(self)
    cpdef int prepare(self) except -1
    cdef int _begin_call(self) except -1
    cpdef drain(self)
    cpdef check_access(self, object wrapper, bint is_export)
    cpdef note_copy(self, Py_ssize_t size, str cause)
    cdef void _list_observers(self) noexcept
