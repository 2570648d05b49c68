cimport cython

from allocator_core.regions.region cimport MemoryRegion
from allocator_core.sharing.buffers cimport Buffer, Buffers
from allocator_core.sharing.parties cimport lock_end, notice_any_fork, unlock_end
from allocator_core.sharing.regions cimport (
    FrameLease, finish_writes, forbid_writes, has_arrays, has_parts, lease_of, lend,
    lock_backend, revoke, unlock_backend, unmap
)
from allocator_core.sharing.ring cimport Peer, WritingEnd
from allocator_core.system.free_threading cimport NO_GIL
from allocator_core.system.waiting cimport deadline_after, nanoseconds

@cython.final
cdef class Loan(FrameLease):
    cdef Publisher publisher
    cdef Buffer buffer
    cdef bytes description
    cdef long long serial
    cdef bint has_slot

@cython.final
cdef class Publisher:
    cdef readonly WritingEnd end
    cdef readonly object info
    cdef Buffers buffers
    cdef object last_info, sweeping, __weakref__
    cdef bytes last_description
    cdef Py_ssize_t last_size
    cdef list outboxes
    cdef long long serial, audience
    cdef bint is_sealed, is_swept

    @cython.locals(loan=Loan, buffer=Buffer, deadline=double, slots=Py_ssize_t)
    cpdef borrow(self, object timeout, object info)
    @cython.locals(size=Py_ssize_t)
    cdef int _describe(self, Loan loan, object info) except -1
    cdef bint _claim(self, Py_ssize_t slots) except -1
    @cython.locals(buffer=Buffer, following=Buffer)
    cdef int _collect(self) except -1
    @cython.locals(region=MemoryRegion, loan=Loan, encoded=bytes, moment=cython.longlong,
                   number=cython.longlong)
    cpdef publish(self, object frame, object meta, object timestamp)
    cdef int _finish(self, MemoryRegion region, Loan loan) except -1
    @cython.locals(buffer=Buffer, number=cython.longlong)
    cdef Py_ssize_t _hand_over(
        self, MemoryRegion region, Loan loan, bytes meta, long long *moment, bint stamps
    ) except -1
    @cython.locals(copy=Buffer)
    cdef Buffer _cut_loose(self, MemoryRegion region, Buffer buffer, bint is_inherited)
    cdef list _outboxes(self)
    cdef int _prepare_for_readers(self, Buffer buffer, Py_ssize_t size) except -1
    cdef int take_back(self, Buffer buffer, bint has_slot) except -1

cdef Py_ssize_t _checked_timestamp(object timestamp) except? -1
