cdef extern from *:
    int leading_zeros "__builtin_clzll" (unsigned long long) noexcept nogil
    int trailing_zeros "__builtin_ctzll" (unsigned long long) noexcept nogil
