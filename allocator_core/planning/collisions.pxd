cimport cython
from libc.stdint cimport int64_t


@cython.locals(
    count=int64_t, index=int64_t, block=int64_t, arrives=bint, events=int64_t[::1],
    bottom=int64_t[::1], top=int64_t[::1], bottoms=int64_t[::1], tops=int64_t[::1],
)
cdef _first_intruder(lower, upper, offsets, ends)

cdef void _add(int64_t[::1] tree, int64_t place, int64_t change) noexcept

@cython.locals(total=int64_t)
cdef int64_t _count_up_to(int64_t[::1] tree, int64_t place) noexcept
