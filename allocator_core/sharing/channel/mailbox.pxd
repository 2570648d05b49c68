cimport cython

from allocator_core.regions.lending cimport FrameLease, may_be_busy, poll_commands
from allocator_core.sharing.channel.bells cimport Bell, Waiter
from allocator_core.sharing.channel.layout cimport Page
from allocator_core.system.atomics cimport Flag
from allocator_core.system.python_api cimport PyEval_GetFrame

@cython.no_gc
cdef class Mailbox:
    cdef Page *page
    cdef readonly bint redelivers

    cdef long long state(self, int index) noexcept
    cdef int used(self) noexcept
    cdef int ending_of(self, int member) noexcept
    @cython.locals(found=cython.longlong)
    cdef bint change(self, int index, long long state, long long remove, long long put) noexcept
    @cython.locals(state=cython.longlong, put=cython.longlong, deaths=cython.longlong)
    cpdef bint reclaim(self, int index, int member) noexcept
    @cython.locals(index=int, oldest=int, lowest=cython.longlong, state=cython.longlong)
    cdef int oldest(self, int holder, int without=*) noexcept

@cython.final
cdef class Inbox(Mailbox):
    cdef readonly int member
    cdef object link, __weakref__
    cdef list doubtful
    cdef public object life_sign
    cdef long forks
    cdef long long leases, forwarded
    cdef Bell borrower_bell, server_bell
    cdef readonly Flag has_lost_writer, awaits_others

    @cython.locals(index=int, state=cython.longlong, hold=Hold, may_come=bint)
    cpdef Hold take(self, dict buffers, int loops)
    cdef release_doubtful(self)
    cpdef bint exempt_oldest(self, int most) noexcept
    @cython.locals(other=int)
    cdef bint mark(self, int index, long long mark, int most) noexcept
    cpdef void await_others(self, bint does) noexcept
    cpdef bint has_ended(self) noexcept
    cpdef bint has_offer(self) noexcept
    cpdef long long count_leases(self) noexcept
    cpdef void release(self, int index, long long state, bint is_foreign, bint is_doubtful) noexcept
    cdef void tell_writer(self, bint needs_server) noexcept

@cython.final
cdef class Hold(FrameLease):
    cdef Inbox inbox
    cdef int index
    cdef long long state, forwards
    cdef readonly long long number, missed, timestamp
    cdef readonly bytes meta, description
    cdef readonly bint is_foreign
    cdef readonly object buffer_id, buffer
    cdef public object size

    cpdef void count_forwards(self, int more) noexcept

@cython.final
cdef class FrameWaiter(Waiter):
    cdef Inbox inbox
    cdef bint has_news

cdef bint _may_be_failing() noexcept
cdef bytes _note(char *text, long long size)
