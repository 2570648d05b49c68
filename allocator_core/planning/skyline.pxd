cimport cython
from libc.stdint cimport int64_t

cdef int64_t NEVER


@cython.final
cdef class _Waiting:
    cdef int64_t leaves
    cdef int64_t[::1] latest_lower, earliest_upper, first_rank

    @cython.locals(left=int64_t)
    cdef void _sum_up(self, int64_t node) noexcept
    @cython.locals(node=int64_t)
    cdef void remove(self, int64_t leaf) noexcept
    @cython.locals(rank=int64_t, child=int64_t)
    cdef int64_t first_within(self, int64_t start, int64_t end, int64_t node, int64_t best) noexcept


@cython.final
cdef class _Ledges:
    cdef int64_t leaves
    cdef int64_t[::1] end, previous, least_height

    @cython.locals(height=int64_t)
    cdef int64_t height(self, int64_t start) noexcept
    @cython.locals(node=int64_t)
    cdef int64_t lowest(self) noexcept
    cdef void split(self, int64_t start, int64_t step) noexcept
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
        offsets=int64_t[::1],
    )
    cpdef fill(self, order)
