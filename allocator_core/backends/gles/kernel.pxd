cimport cython

from allocator_core.backends.gles.commands cimport Command, make_dispatch
from allocator_core.backends.gles.context cimport Context
from allocator_core.backends.gles.timeline cimport GLTimeline
from allocator_core.backends.parameters cimport sort_arguments
from allocator_core.backends.submission cimport submit
from allocator_core.backends.work_size cimport work_sizes
from allocator_core.regions.region cimport MemoryRegion, RegionSource

cdef object _Tensor
cdef long long _MOST_ITEMS_ON_AN_AXIS

@cython.final
cdef class Shader:
    cdef GLTimeline _timeline
    cdef Context context
    cdef readonly object _program
    cdef object _program_in_parts
    cdef tuple group
    cdef dict signatures

    cpdef Command enqueue(self, tuple groups, list targets, list values)

@cython.final
cdef class _Launch:
    cdef Shader shader
    cdef tuple groups
    cdef list targets, values

@cython.final
cdef class Kernel:
    cdef readonly object name
    cdef readonly Shader _shader
    cdef RegionSource _backend
    cdef object __weakref__

    @cython.locals(items=tuple, axis=int, count=cython.longlong, width=cython.longlong)
    cdef tuple _count_groups(self, object global_size, object local_size)
