cimport cython

from allocator_core.backends.gles.commands cimport Command, set_callers_commands_apart, take_error
from allocator_core.backends.gles.entry_points cimport ResetStatus, calls
from allocator_core.backends.gles.switching cimport Switch
from allocator_core.system.waiting cimport Lock

@cython.final
cdef class Context:
    cdef readonly object display, handle, renderer, extensions, offset_alignment, placeholder
    cdef public object largest_block
    cdef readonly list most_groups
    cdef dict _programs
    cdef public int buffers
    cdef readonly int loans
    cdef public size_t reset_status
    cdef readonly bint lost
    cdef readonly object is_finalizing
    cdef Lock lock
    cdef size_t partner
    cdef object generation
    cdef bint ended

    cdef int enter(self, Switch switch) except -1
    cdef bint _was_reset(self) noexcept
    cdef str _explain(self, unsigned code, object action)
    cpdef finish_partner(self)

@cython.final
cdef class Loan:
    cdef Context _context
    cdef list _switches

    cdef int _give_back(self) except -1
