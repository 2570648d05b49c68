from libc.stdint cimport uint64_t

cdef extern from "<sys/eventfd.h>":
    int eventfd_read(int descriptor, uint64_t *value) noexcept nogil
    int eventfd_write(int descriptor, uint64_t value) noexcept nogil
