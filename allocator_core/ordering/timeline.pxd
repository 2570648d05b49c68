cimport cython

from allocator_core.pool.attachment cimport Attachment, HeldBlock, Progress

cdef Py_ssize_t _POLL_EVERY, _MOST_WAITING_BYTES

cdef class Timeline(Progress):
    cdef long long issued, others_are_behind
    cdef dict events
    cdef list prerequisites, failures, followers
    cdef long long followers_added
    cdef object unreported
    cdef public bint may_have_other_queues

    cpdef bint has_other_queues(self) except -1
    cpdef bint is_done(self, object event) except -1
    cpdef wait_for(self, object event)
    cdef bint _is_visibly_done(self, object event) except -1
    cdef int make_visible(self, object event) except -1
    cpdef bint wait_quietly(self, object event) except -1
    cdef long long issue(self) except -1
    @cython.locals(later=cython.longlong)
    cdef int record(self, long long ticket, object event) except -1
    cpdef require(self, object event)
    cpdef list take_prerequisites(self)
    cpdef long long mark(self) except -1
    cdef long long join(self) except -1
    cdef object event_for(self, long long ticket)
    cdef int poll(self) except -1
    @cython.locals(ticket=cython.longlong, over=cython.longlong)
    cdef int _advance(self, long long awaited_ticket, object awaited) except -1
    cdef bint reached(self, long long ticket) except -1
    cdef int settle(self, long long ticket) except -1
    cdef int after(self, long long ticket, object action) except -1
    cdef int settle_followers(self) except -1
    cdef int report(self, long long ticket) except -1
    cdef int _note_failure(self, object error) except -1
    cpdef keep_others_behind(self, long long ticket)

cdef class ReuseOrder(Attachment):
    cdef Timeline timeline
    cdef list unmarked, marked
    cdef Py_ssize_t waiting_bytes

    cpdef bint collect(self, bint wait) except -1
    @cython.locals(held=HeldBlock)
    cdef int _let_go(self, list blocks, long long ticket) except -1
