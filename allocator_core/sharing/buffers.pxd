cimport cython

from allocator_core.regions.region cimport MemoryRegion
from allocator_core.sharing.parties cimport Waiter, lock_end, unlock_end
from allocator_core.sharing.regions cimport allow_writes, may_be_busy, poll_commands
from allocator_core.system.free_threading cimport NO_GIL
from allocator_core.system.waiting cimport Lock

@cython.final
cdef class Buffer:
    cdef readonly MemoryRegion region
    cdef readonly object stored
    cdef readonly long long id
    cdef readonly Py_ssize_t capacity
    cdef readonly int descriptor
    cdef readonly bint is_reserved
    cdef long long number, audience
    cdef Py_ssize_t filled
    cdef bint is_offered, is_retired, is_lent, is_published, is_diverted, is_stale, is_inherited
    cdef object guard, diversion
    cdef Buffer next_returned

    cdef int end_diversion(self) except -1

@cython.final
cdef class Buffers:
    cdef Lock announcing
    cdef object backend
    cdef Waiter end
    cdef bint seals_writing
    cdef readonly dict by_id
    cdef list idle, freed, unused_places
    cdef Py_ssize_t most_idle, usual_size
    cdef long long serial

    @cython.locals(freed=list)
    cdef int unlock(self, bint is_sweep) except -1
    cdef object open_backend(self)
    @cython.locals(buffer=Buffer, best=Buffer, index=Py_ssize_t, found=Py_ssize_t)
    cdef Buffer _find(self, Py_ssize_t size)
    @cython.locals(buffer=Buffer)
    cdef Buffer take(self, Py_ssize_t size)
    @cython.locals(buffer=Buffer)
    cdef Buffer _add(self, object backend, Py_ssize_t capacity)
    cdef int put(self, Buffer buffer) except -1
    cdef int _free(self, Buffer buffer) except -1
