cdef double now() noexcept nogil
cdef long long nanoseconds() noexcept nogil
