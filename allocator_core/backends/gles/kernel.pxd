cimport cython

from allocator_core.backends.gles.context cimport Context
from allocator_core.backends.gles.entry_points cimport calls
from allocator_core.memory.region cimport MemoryRegion

cdef unsigned _STORAGE

@cython.final
cdef class Shader:
    cdef Context _context
    cdef readonly object _program
    cdef object _program_in_parts
    cdef tuple group
    cdef dict signatures

    cpdef enqueue(self, list groups, list targets, list values)

cdef int _bind(unsigned binding, object view) except -1
cdef int _dispatch_groups(unsigned x, unsigned y, unsigned z) noexcept

@cython.final
cdef class Kernel:
    cdef readonly object name
    cdef readonly Shader _shader
    cdef object _submit
    cdef Context _context
    cdef object __weakref__

    @cython.locals(items=tuple, axis=int, count=cython.longlong, width=cython.longlong)
    cdef list _count_groups(self, object global_size, object local_size)
