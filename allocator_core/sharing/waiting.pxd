cimport cython

from allocator_core.system.clock cimport now
from allocator_core.sharing.system cimport pollfd

cpdef double deadline_after(object timeout) except -1
@cython.locals(milliseconds=int, index=int)
cdef bint poll_until(pollfd *watch, int count, double deadline) noexcept
cdef bint wait_for_descriptor(int descriptor, short events, double deadline) except -1
