from allocator_core.system.mutex cimport Mutex

cdef long _forks
cdef Mutex _enrolled

cpdef long fork_count() noexcept nogil
cdef void enrol(Mutex *mutex) noexcept nogil
cdef void retire(Mutex *mutex) noexcept nogil
cdef void _hold_mutexes() noexcept nogil
cdef void _release_mutexes() noexcept nogil
cdef void _count_fork() noexcept nogil
