cimport cython

cdef class Interval:
    cdef Py_ssize_t start, stop

@cython.final
cdef class Intervals:
    cdef list tiers
    cdef unsigned int filled
    cdef Py_ssize_t count

    @cython.locals(members=list)
    cpdef add(self, Interval member)
    @cython.locals(members=list)
    cpdef remove(self, Interval member)
    @cython.locals(members=list, member=Interval, left=cython.uint, bound=Py_ssize_t)
    cpdef list overlapping(self, Py_ssize_t start, Py_ssize_t stop)

cdef int _tier(Interval member) noexcept

@cython.locals(low=Py_ssize_t, high=Py_ssize_t, middle=Py_ssize_t)
cdef Py_ssize_t _count_before(list members, Py_ssize_t position) noexcept
