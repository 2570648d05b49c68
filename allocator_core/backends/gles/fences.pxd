from allocator_core.backends.gles.entry_points cimport calls

cdef unsigned _FENCE
cdef int _SATISFIED

cdef int _wait(size_t display, size_t sync, unsigned long long nanoseconds) noexcept
cpdef destroy_dropped_fences()
