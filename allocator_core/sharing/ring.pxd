cimport cython

from allocator_core.sharing.buffers cimport Buffer
from allocator_core.sharing.layout cimport Board, Goal, ReaderPage, Record
from allocator_core.sharing.parties cimport (
    SPIN_SECONDS, WAKING_SECONDS, Party, Waiter, lock_end, unlock_end
)
from allocator_core.system.free_threading cimport NO_GIL

# What `hold_next` returns in place of an index.
cdef enum:
    NOT_YET = -1
    AT_THE_END = -2
    WRITER_LOST = -3

@cython.final
cdef class Peer:
    cdef readonly Party party
    cdef ReaderPage *page
    cdef readonly object process
    cdef readonly bint is_latest
    cdef bint is_gone, is_written_off
    cdef long long retired_seen

    cdef bint is_present(self) noexcept
    cdef long long cursor(self) noexcept
    @cython.locals(holding=cython.ulonglong)
    cdef bint holds(self, long long number) noexcept

@cython.final
cdef class WritingEnd(Waiter):
    cdef Board *board
    cdef list peers, in_flight, departed
    cdef Buffer returned
    cdef readonly Py_ssize_t slots, min_readers
    cdef Py_ssize_t present, borrowed, occupied
    cdef bint skips, keeps_backlog
    cdef long long published, slowest, slowest_latest

    cdef int admit(self, Peer heir, bint is_latest) except -1
    @cython.locals(peer=Peer, cursor=cython.longlong)
    cdef void _survey(self) noexcept
    @cython.locals(count=cython.longlong, number=cython.longlong, buffer=Buffer)
    cdef void _note_retired(self, Peer peer) noexcept
    @cython.locals(peer=Peer, holders=int)
    cdef int _holders(self, long long number) noexcept
    cdef void _withdraw(self, Buffer buffer) noexcept
    @cython.locals(buffer=Buffer, peer=Peer, index=Py_ssize_t, holders=int)
    cdef void sweep(self) noexcept
    @cython.locals(buffer=Buffer)
    cdef Buffer _skippable(self)
    cdef bint _note_starved(self, bint is_starved) noexcept
    @cython.locals(buffer=Buffer)
    cdef bint claim(self, Py_ssize_t slots) noexcept
    cdef void unclaim(self) noexcept
    @cython.locals(number=cython.longlong, slot=Py_ssize_t)
    cdef long long publish(
        self, Buffer buffer, long long timestamp, long long serial, bytes description, bytes meta
    ) noexcept
    @cython.locals(peer=Peer)
    cdef void _wake_readers(self) noexcept

@cython.final
cdef class ReadingEnd(Waiter):
    cdef Party writer
    cdef Board *board
    cdef ReaderPage *page
    cdef readonly Py_ssize_t slots
    cdef public int most_held
    cdef bint has_let_go
    cdef readonly bint is_latest
    cdef long long cursor
    cdef unsigned long long holding, retired
    cdef Record record
    cdef bytes description, meta

    @cython.locals(wanted=cython.longlong, ending=cython.longlong, published=cython.longlong)
    cdef Py_ssize_t _next_number(self) noexcept
    @cython.locals(number=cython.longlong, index=int, slot=Py_ssize_t)
    cdef int hold_next(self, long long known_serial) except -4
    @cython.locals(index=int, oldest=int)
    cdef void _let_oldest_go(self) noexcept
    cdef bint advance(self, long long number) noexcept
    cdef bint _holds(self, int index, long long number) noexcept
    cdef void retire(self, int index, long long number) noexcept
    cdef void release(self, int index, long long number) noexcept
    cdef long long frees(self) noexcept

cdef bytes _note(char *text, long long size)
