cimport cython

from allocator_core.backends.opencl.pyopencl_internals cimport address_in_loader, event_status, is_running
from allocator_core.ordering.timeline cimport Timeline

ctypedef void (*OnComplete)(size_t event, int status, void *unused) noexcept nogil
ctypedef int (*SetEventCallback)(size_t event, int status, OnComplete callback, void *argument) noexcept nogil

cdef SetEventCallback _set_event_callback
cdef unsigned _completions
cdef double _SIGNAL_CHECK_SECONDS

cdef class Queues(Timeline):
    cdef readonly object main, ready, waiting, uploads, context, device, profiler
    cdef readonly object view_alignment, release_order_matters, is_rusticl
    cdef readonly dict others
    cdef readonly bint shares_buffers
    cdef list _dropped
    cdef public bint main_is_private
    cdef object flush, _transfers
    cdef set _failed
    cdef double _polling_seconds, _main_polling_seconds
    cdef unsigned long _main_thread
    cdef object __weakref__

    cpdef bint has_other_queues(self) except -1
    cpdef tuple side_queue(self, object after)
    cpdef download(self, object buffer, object offset, object host, object after, bint is_awaited=*)
    cpdef upload(self, object buffer, object offset, object host, object after)
    cdef object _upload(self, object queue, object buffer, object offset, object host)
    cdef int _note_transfer(self, object event, str kind, object host) except -1
    cpdef drop_finished_transfers(self)
    cpdef bint is_done(self, object event) except -1
    cdef int make_visible(self, object event) except -1
    cpdef wait_for(self, object event)

@cython.locals(deadline=double, next_check=double, running=bint)
cdef int poll_event(size_t event, double seconds) except -1
@cython.locals(seen=cython.uint)
cdef int sleep_until_ended(size_t event) except -1
cdef void _on_complete(size_t event, int status, void *unused) noexcept nogil
