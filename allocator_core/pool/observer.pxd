cimport cython

from allocator_core.system.python_api cimport PyTraceMalloc_Track, PyTraceMalloc_Untrack

cdef enum:
    _DOMAIN = 0x616C6C6F

cdef class Observer:
    cdef Observer following

    cdef void allocated(self, object block) noexcept
    cdef void freed(self, object block) noexcept
    cdef void slab_added(self, object slab) noexcept
    cdef void slab_released(self, object slab) noexcept
    cdef void copied(self, Py_ssize_t size, str cause) noexcept
    cdef void closing(self) noexcept

cdef class Observed:
    cdef Observer observer
    cdef Untracker untracker

    @cython.final
    cdef void attach(self, Observer observer) noexcept
    @cython.final
    @cython.locals(earlier=Observer)
    cdef void forget(self, Observer observer) noexcept
    @cython.final
    cdef void untrack_when_freed(self, object block) noexcept

@cython.final
cdef class Untracker(Observer):
    cdef Observed subject
    cdef set blocks

    cdef void _untrack(self, object block) noexcept

# Inline, as it is on the hit path.
cdef inline void show_in_tracemalloc(Observed pool, object block, size_t size) noexcept:
    if PyTraceMalloc_Track(_DOMAIN, <size_t> <void *> block, size) == 0:
        pool.untrack_when_freed(block)
