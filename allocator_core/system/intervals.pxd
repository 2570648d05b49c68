cimport cython

@cython.no_gc
cdef class Interval:
    cdef readonly Py_ssize_t start, stop
    cdef Interval _left, _right
    cdef Py_ssize_t _reach

@cython.final
cdef class Intervals:
    cdef Interval _root
    cdef readonly Py_ssize_t count

    cpdef add(self, Interval member)
    cpdef remove(self, Interval member)
    cpdef list members(self)
    cpdef list overlapping(self, Py_ssize_t start, Py_ssize_t stop)
    cpdef first_overlapping(self, Py_ssize_t start, Py_ssize_t stop)
    @cython.locals(node=Interval, covered=Py_ssize_t, following=Py_ssize_t)
    cpdef list gaps(self, Py_ssize_t start, Py_ssize_t stop)

cdef bint _precedes(Interval first, Interval second) noexcept
@cython.locals(mixed=cython.ulonglong)
cdef unsigned long long _rank(Interval node) noexcept
cdef Interval _updated(Interval node)
@cython.locals(child=Interval)
cdef Interval _with(Interval node, Interval member)
cdef Interval _without(Interval node, Interval member)
cdef Interval _joined(Interval left, Interval right)
cdef int _list_all(Interval node, list found) except -1
@cython.locals(first=Interval)
cdef Interval _search(Interval node, Py_ssize_t start, Py_ssize_t stop, list found)

@cython.final
cdef class RangeSet:
    cdef list _edges

    cpdef assign(self, Py_ssize_t start, Py_ssize_t stop, bint member)
    @cython.locals(index=Py_ssize_t)
    cpdef list within(self, Py_ssize_t start, Py_ssize_t stop)
