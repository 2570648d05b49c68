cimport cython

from allocator_core.regions.lending cimport FrameLease
from allocator_core.sharing.channel.bells cimport Bell, Waiter
from allocator_core.sharing.channel.mailbox cimport Mailbox
from allocator_core.system.atomics cimport Flag
from allocator_core.system.waiting cimport nanoseconds

cdef class Buffer:
    cdef readonly long long id, size, uses
    cdef readonly bint is_foreign
    cdef public object descriptors
    cdef readonly Flag is_lent, is_retired
    cdef public bint is_announced, is_stale

@cython.final
cdef class Posting:
    cdef readonly Buffer buffer
    cdef long long holders
    cdef readonly bint has_slot
    cdef readonly long long number, timestamp
    cdef long long counted_in, held_in
    cdef bytes meta, description
    cdef public object source

    cdef int let_go(self, list finished) except -1

@cython.final
cdef class Borrowing(FrameLease):
    cdef readonly Dispatcher dispatcher
    cdef readonly Posting posting
    cdef bint is_publishing

    cpdef bint set_publishing(self, bint is_publishing) except -1
    cpdef put_on(self, Buffer buffer, object source=*)

@cython.final
cdef class Group(Mailbox):
    cdef readonly object descriptor, name
    cdef readonly bint is_latest, is_present, is_written_off
    cdef bint is_lagging, has_failed, awaits_first_reader
    cdef list postings, finished
    cdef dict members
    cdef long long missed

    @cython.locals(member=int, ending=int)
    cdef bint survey_members(self) except -1
    @cython.locals(index=int)
    cdef int post(self, Posting posting) except -1
    @cython.locals(member=int, bell=Bell)
    cdef int wake(self) except -1
    @cython.locals(posting=Posting, index=int, state=cython.longlong)
    cpdef list unread(self)
    @cython.locals(posting=Posting, index=int, missed=cython.longlong)
    cdef bint withdraw(self) except -1
    @cython.locals(newest=Posting)
    cdef int skip_to(self, long long number) except -1
    @cython.locals(posting=Posting, state=cython.longlong)
    cdef int clear_entry(self, int index) except -1
    @cython.locals(held=int, oldest=int, index=int, lowest=cython.longlong, state=cython.longlong)
    cdef int clear_released(self, int most_held) except -1
    @cython.locals(index=int)
    cdef bint is_drained(self) except -1

@cython.final
cdef class Dispatcher(Waiter):
    cdef readonly Bell server_bell
    cdef readonly int slots, min_readers, borrowed, present, occupied, let_off
    cdef public bint has_stalled
    cdef public int most_held
    cdef public object announce_buffer
    cdef bint skips
    cdef readonly list groups, finished
    cdef list dropped
    cdef readonly long long published
    cdef long long leases
    cdef long long surveys

    @cython.locals(posting=Posting, group=Group, index=Py_ssize_t, finished=Py_ssize_t)
    cpdef int settle(self, bint is_server=*) except -1
    @cython.locals(other=Group, others=int)
    cdef bint _awaits_successor(self, Group group) noexcept
    @cython.locals(posting=Posting, index=int, state=cython.longlong)
    cdef int _count_slots(self, Group group) except -1
    cpdef bint is_over(self, Posting posting) except -1
    cpdef bint is_full(self) noexcept
    @cython.locals(group=Group)
    cpdef bint is_drained(self) except -1
    @cython.locals(group=Group, posting=Posting, oldest=Posting)
    cdef Posting _skippable(self)
    @cython.locals(group=Group)
    cpdef Borrowing borrow(self)
    @cython.locals(lease=Borrowing, posting=Posting)
    cpdef Borrowing new_lease(self, bint has_slot)
    @cython.locals(group=Group)
    cpdef post(self, Borrowing slot, Borrowing frame, Borrowing for_latest, tuple notes)
    cdef int _fill_in(self, Posting posting, tuple notes) except -1
    @cython.locals(group=Group)
    cpdef withdraw_from_latest(self)
    @cython.locals(group=Group, heir=Group)
    cpdef Group group_for(self, object name, bint is_latest, bint counts_missed)
    @cython.locals(group=Group)
    cpdef wake_readers(self)
    cpdef Py_ssize_t count_leases(self) except -1
    @cython.locals(group=Group)
    cpdef end_stream(self, bint finished)

cdef int _end_borrowing(Dispatcher dispatcher, Posting posting) except -1
