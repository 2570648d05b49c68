cimport cython
from libc.stdint cimport uint64_t

from allocator_core.system.clock cimport now
from allocator_core.sharing.layout cimport Board, Goal, Presence, Seat, State
from allocator_core.sharing.waiting cimport deadline_after, poll_until

cdef uint64_t bit(int slot) noexcept

@cython.final
cdef class Post:
    cdef object memory
    cdef Presence *page
    cdef readonly int descriptor, bell
    cdef bint wake(self) noexcept
    cdef void alert(self, uint64_t core) noexcept
    cdef bint ran_on(self, uint64_t core) noexcept

cdef class End:
    cdef Post own
    cdef object turn, link, __weakref__
    cdef int slots, link_descriptor, spins_to_skip, failed_spins
    cdef uint64_t held
    cdef double patience, spin_seconds
    cdef bint watched, sleeping, was_rung, link_broken
    cdef readonly bint closed, inherited

    cdef bint ready(self, Goal goal, Py_ssize_t count) noexcept
    cdef void release(self, int slot) noexcept
    cdef bint has_peer_on(self, uint64_t core) noexcept
    cdef int require_open(self) except -1
    @cython.locals(core=uint64_t)
    cdef uint64_t note_core(self) noexcept
    @cython.locals(core=uint64_t)
    cdef bint _spin_if_it_pays(self, Goal goal, Py_ssize_t count) noexcept
    @cython.locals(stop=double, crowded=bint)
    cdef bint _spin(self, Goal goal, Py_ssize_t count, double seconds, uint64_t core) noexcept
    cdef bint wait(self, Goal goal, Py_ssize_t count, double deadline) except -1
    cdef bint _sleep(self, Goal goal, Py_ssize_t count, double deadline) except -1
    cdef void announce(self, State state) noexcept
    cdef void refresh(self) noexcept

@cython.final
cdef class WritingEnd(End):
    cdef Board *board
    cdef readonly list readers
    cdef bint skips
    cdef uint64_t quick_fills
    cdef double claimed_at

    @cython.locals(slowest=uint64_t, taken=uint64_t, number=uint64_t,
                   slot=int, best=int, oldest=int)
    cdef int _choose(self) noexcept
    @cython.locals(reader=Post, taken=uint64_t)
    cdef uint64_t _held_by_readers(self) noexcept
    @cython.locals(reader=Post, slowest=uint64_t)
    cdef uint64_t _slowest(self) noexcept
    @cython.locals(slot=int, number=uint64_t, reader=Post, core=uint64_t)
    cdef int claim(self) noexcept
    @cython.locals(number=uint64_t)
    cdef uint64_t publish(self, int slot) noexcept
    @cython.locals(reader=Post)
    cdef void _wake_readers(self) noexcept

@cython.final
cdef class ReadingEnd(End):
    cdef Post writer
    cdef Board *board
    cdef Seat *seat
    cdef uint64_t cursor

    @cython.locals(slot=int, chosen=int, number=uint64_t, wanted=uint64_t)
    cdef int take(self) except -2
