cimport cython

from allocator_core.backends.opencl.pyopencl_internals cimport address_in_loader
from allocator_core.system.waiting cimport sleep_on, wake_on

ctypedef void (*OnComplete)(size_t event, int status, void *unused) noexcept nogil
ctypedef void (*OnDestroy)(size_t buffer, void *word) noexcept nogil
ctypedef int (*GetEventInfo)(size_t event, unsigned query, size_t size, void *answer, size_t *answered) noexcept nogil
ctypedef int (*SetEventCallback)(size_t event, int status, OnComplete callback, void *argument) noexcept nogil
ctypedef int (*SetDestructorCallback)(size_t buffer, OnDestroy callback, void *argument) noexcept nogil

cdef GetEventInfo _get_event_info
cdef SetEventCallback _set_event_callback
cdef SetDestructorCallback _set_destructor_callback
cdef unsigned _EXECUTION_STATUS, _completions
cdef double _SIGNAL_CHECK_SECONDS

cdef bint _is_running(size_t event) noexcept nogil
@cython.locals(deadline=double, next_check=double, running=bint)
cdef int poll_event(size_t event, double seconds) except -1
@cython.locals(seen=cython.uint)
cdef int sleep_until_ended(size_t event) except -1
cdef void _on_complete(size_t event, int status, void *unused) noexcept nogil
cdef void _let_go(size_t buffer, void *holders) noexcept nogil

@cython.final
cdef class DestructorWatch:
    cdef int *holders
