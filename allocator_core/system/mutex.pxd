# A mutex for C structs, which threads take with or without the GIL. Its holder runs no Python
# code, takes no other lock and never blocks. So waiting for it is safe anywhere, in a finaliser
# too, and needs no wake-up. `waiting.enrol` has forks wait for it.

from allocator_core.system cimport atomics
from allocator_core.system.waiting cimport Mutex, back_off, now

cdef inline void hold(Mutex *mutex) noexcept nogil:
    if atomics.exchange(&mutex.held, 1, atomics.ACQUIRE):
        _contend(mutex)

cdef inline void let_go(Mutex *mutex) noexcept nogil:
    atomics.store(&mutex.held, 0, atomics.RELEASE)

cdef inline void _contend(Mutex *mutex) noexcept nogil:
    cdef double started = now()
    while atomics.load(&mutex.held, atomics.RELAXED) or atomics.exchange(&mutex.held, 1, atomics.ACQUIRE):
        if now() - started > 1e-6:
            back_off(now() - started, 100e-6)
