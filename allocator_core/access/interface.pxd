cimport cython

from allocator_core.access.allocation cimport Allocation, Claim
from allocator_core.ordering.timeline cimport Timeline
from allocator_core.pool.pool cimport Pool
from allocator_core.system.atomics cimport Count, increase

@cython.final
cdef class Copies:
    cdef Pool pool
    cdef readonly bint are_forbidden
    cdef Count _total

    cpdef count(self, Py_ssize_t size, str cause)

cdef class Access:
    cdef public object storage
    cdef readonly Timeline timeline
    cdef readonly Copies copies
    cdef public bint zero_copy, is_coherent, purgeable, moves_arrays, defers_signals, exports_freely

    cpdef begin_host(self, Allocation allocation, Claim claim)
    cpdef enter_host(self, Allocation allocation, Claim claim)
    cpdef end_host(self, Allocation allocation, Claim claim)
    cpdef bint is_kept_from_device(self, Allocation allocation, Py_ssize_t start, Py_ssize_t stop, bint writes) except -1
    cpdef bint acquire(self, Allocation allocation, bint writes) except -1
    cpdef before_command(self, Allocation allocation, Py_ssize_t start, Py_ssize_t stop, bint writes)
    cpdef after_command(self, Allocation allocation, Py_ssize_t start, Py_ssize_t stop, bint writes)
    cpdef hand_back(self, Allocation allocation)
    cpdef note_device_writes(self, Allocation allocation, Py_ssize_t start, Py_ssize_t stop)
    cpdef bint stays_with_host(self, Allocation allocation) except -1
    cpdef obstacle_to_export(self, Allocation allocation, bint writes)
    cpdef obstacle_to_sharing(self, Allocation allocation)
    cpdef share(self, Allocation allocation)

@cython.final
cdef class Shared(Access):
    cdef bint tells_storage

cpdef Access access_of(Allocation allocation)
@cython.locals(access=Access, timeline=Timeline, is_bracketed=bint)
cpdef int hand_to_owner(Allocation allocation, Py_ssize_t start, Py_ssize_t stop) except -1
@cython.locals(access=Access, timeline=Timeline)
cpdef int follow_owner(Allocation allocation) except -1
cpdef int finish_upload(Allocation allocation, Py_ssize_t start, Py_ssize_t stop) except -1
cpdef int end_owners_turn(Allocation allocation) except -1
@cython.locals(access=Access)
cdef int share_with_others(Allocation allocation) except -1
@cython.locals(access=Access)
cdef bint is_up_to_date(Allocation allocation) noexcept
cdef bint would_undo_each_other(Allocation first, Allocation second) noexcept
