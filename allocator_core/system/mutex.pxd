cimport cython

from allocator_core.system cimport atomics
from allocator_core.system.clock cimport now
from allocator_core.system.waiting cimport back_off

cdef struct Mutex:
    unsigned held
    Mutex *previous
    Mutex *following

cdef Mutex _registry

cdef void enrol(Mutex *mutex) noexcept nogil
cdef void retire(Mutex *mutex) noexcept nogil
cdef void contend(Mutex *mutex) noexcept nogil
cdef void _hold_all() noexcept nogil
cdef void _release_all() noexcept nogil

# Inline, as they are on the hit path.
cdef inline void hold(Mutex *mutex) noexcept nogil:
    if atomics.exchange(&mutex.held, 1, atomics.ACQUIRE):
        contend(mutex)

cdef inline void let_go(Mutex *mutex) noexcept nogil:
    atomics.store(&mutex.held, 0, atomics.RELEASE)
