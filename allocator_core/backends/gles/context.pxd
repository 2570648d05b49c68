from allocator_core.backends.gles.entry_points cimport calls
from allocator_core.backends.gles.switching cimport Switch
from allocator_core.memory.timeline cimport Timeline

cdef unsigned _ALL_BARRIERS

cdef class Context(Timeline):
    cdef readonly object display, handle, renderer, extensions, offset_alignment
    cdef public object largest_block, _reset_status
    cdef readonly list most_groups, dropped_programs
    cdef public int users
    cdef object _partner, _unconfirmed, _is_finalizing
    cdef list _downloads
    cdef bint _lost, _ended

    cdef int _enter(self, Switch switch) except -1
    cpdef fence(self)
    cpdef _confirm_fences(self)
    cdef bint _was_reset(self) except -1
    cpdef refuse_if_lost(self)
    cpdef check(self, str action)
    cpdef bint is_done(self, object event) except -1
    cpdef wait_for(self, object event)
