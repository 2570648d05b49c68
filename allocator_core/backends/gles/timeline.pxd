cimport cython

from allocator_core.backends.gles.command_queue cimport CommandQueue
from allocator_core.backends.gles.commands cimport Command, Transfer
from allocator_core.backends.gles.context cimport Context
from allocator_core.ordering.timeline cimport Timeline

cdef class GLTimeline(Timeline):
    cdef readonly Context context
    cdef CommandQueue _queue
    cdef Command _last_transfer

    cdef Command push(self, Command command)
    cpdef Command enqueue(self, Command command)
    cpdef Command transfer(self, Transfer command)
    cdef bint _may_have_unseen_work(self) except -1
    @cython.locals(command=Command, earlier=Command)
    cpdef bint is_done(self, object event) except -1
    @cython.locals(command=Command)
    cpdef wait_for(self, object event)
    cdef int _wait(self, long long number, bint is_transfer) except -1
