cimport cython

from allocator_core.backends.opencl.pyopencl_internals cimport address_in_loader, is_running

ctypedef void (*OnDestroy)(size_t buffer, void *word) noexcept nogil
ctypedef int (*SetDestructorCallback)(size_t buffer, OnDestroy callback, void *argument) noexcept nogil

cdef SetDestructorCallback _set_destructor_callback

cdef void _let_go(size_t buffer, void *holders) noexcept nogil

@cython.final
cdef class DestructorWatch:
    cdef int *holders
