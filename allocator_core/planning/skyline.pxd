cimport cython
from libc.stdint cimport int64_t

cdef int64_t NEVER, _MOST_VISITS


@cython.final
cdef class _Waiting:
    cdef int64_t leaves, visits_left
    cdef int64_t[::1] latest_lower, earliest_upper, first_rank, least_size

    @cython.locals(left=int64_t)
    cdef void _sum_up(self, int64_t node) noexcept
    @cython.locals(node=int64_t)
    cdef void remove(self, int64_t leaf) noexcept
    cdef int64_t first_within(self, int64_t start, int64_t end) noexcept
    @cython.locals(rank=int64_t, child=int64_t)
    cdef int64_t search(
        self, int64_t start, int64_t end, int64_t room, int64_t node, int64_t best
    ) noexcept


@cython.final
cdef class _Obstacles:
    cdef _Waiting tree
    cdef int64_t[::1] lower, upper, bottom, top, leaf_of

    @cython.locals(rank=int64_t)
    cdef int64_t lowest_over(self, int64_t start, int64_t end, int64_t floor) noexcept
    @cython.locals(rank=int64_t, bottom=int64_t)
    cdef int64_t ceiling(self, int64_t start, int64_t end, int64_t floor) noexcept


cdef int64_t _round_up(int64_t offset, int64_t alignment) noexcept


@cython.final
cdef class _Ledges:
    cdef int64_t leaves
    cdef int64_t[::1] end, previous, least_height

    @cython.locals(height=int64_t)
    cdef int64_t height(self, int64_t start) noexcept
    @cython.locals(node=int64_t)
    cdef int64_t lowest(self) noexcept
    cdef void split(self, int64_t start, int64_t step) noexcept
    cdef int64_t lower_neighbour(self, int64_t start) noexcept
    cdef void lift_part(self, int64_t start, int64_t lower, int64_t upper, int64_t height) noexcept
    @cython.locals(following=int64_t)
    cdef void lift(self, int64_t start, int64_t height) noexcept
    cdef void _link(self, int64_t start, int64_t following) noexcept
    @cython.locals(node=int64_t)
    cdef void _set_height(self, int64_t start, int64_t height) noexcept


cdef class Skyline:
    cdef object _blocks, _block_at_leaf, _leaf_of_block

    @cython.locals(
        waiting=_Waiting, ledges=_Ledges, start=int64_t, end=int64_t, rank=int64_t,
        leaf_of=int64_t[::1], lowers=int64_t[::1], uppers=int64_t[::1], sizes=int64_t[::1],
        alignments=int64_t[::1], offsets=int64_t[::1], obstacles=_Obstacles, obstacle=int64_t,
        floor=int64_t, ceiling=int64_t, top=int64_t,
    )
    cpdef fill(self, order)


@cython.locals(room=int64_t, rank=int64_t)
cdef int64_t _filler(
    _Waiting waiting, int64_t start, int64_t end, int64_t floor, int64_t ceiling,
    int64_t[::1] sizes, int64_t[::1] alignments,
) noexcept

@cython.locals(neighbour=int64_t)
cdef void _rise_under(_Ledges ledges, int64_t start, _Obstacles obstacles, int64_t rank) noexcept
