cimport cython

from allocator_core.system.mutex cimport Mutex, hold, let_go
from allocator_core.system.waiting cimport enrol, now, sleep_on, wait_until, wake_on

cdef struct Schedule:
    Mutex mutex
    double due  # infinite while no chore has anything to do
    unsigned changes  # what the thread sleeps on
    int holds  # forks in progress, and the exit
    bint running
    long thread_id

cdef Schedule _schedule
# Unlike an ordinary global, this is never dropped.
cdef list _chores, _inherited

cdef void wake_within(double seconds) noexcept nogil
@cython.locals(is_news=bint, starts=bint)
cdef void _change(double due, int holds) noexcept nogil
cdef bint _is_tracing_unsafe() noexcept nogil
cdef bint _start_python_thread() noexcept
@cython.locals(changes=cython.uint, ends=bint)
cdef void *_serve(void *has_thread_state) noexcept nogil
@cython.locals(delay=double, soonest=double)
cdef void _run_chores() noexcept
cdef int _resume_after_fork(void *caller) except -1
