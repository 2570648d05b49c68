cimport cython

from allocator_core.regions.allocation cimport Allocation
from allocator_core.regions.coherence cimport mark_newer
from allocator_core.system.ranges cimport RangeSet

@cython.locals(in_step=RangeSet, first=Py_ssize_t, last=Py_ssize_t, end=Py_ssize_t)
cdef list take_fingerprints(Allocation allocation, Py_ssize_t start, Py_ssize_t stop)
@cython.locals(first=Py_ssize_t, last=Py_ssize_t)
cdef int mark_changes(Allocation allocation, Py_ssize_t start, Py_ssize_t stop, list fingerprints) except -1
cdef object _digest(Allocation allocation, Py_ssize_t start, Py_ssize_t stop)
