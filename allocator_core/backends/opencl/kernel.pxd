cimport cython

from allocator_core.backends.opencl.queues cimport Queues
from allocator_core.backends.parameters cimport sort_arguments
from allocator_core.regions.launch cimport submit
from allocator_core.regions.region cimport RegionSource

@cython.final
cdef class Kernel:
    cdef readonly object name, _kernel
    cdef RegionSource _backend
    cdef object _choose_group, _heeds_const
    cdef Queues _queues
    cdef list _parameters
    cdef object __weakref__

@cython.final
cdef class _Launch:
    cdef Kernel kernel
    cdef tuple items, group
    cdef list values

    @cython.locals(kernel=Kernel, queues=Queues, index=Py_ssize_t)
    cdef object enqueue(self, list views)
