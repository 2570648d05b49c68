# Asks whether pages are resident, for code that may not have the GIL.

from posix.mman cimport mincore

cdef extern from "<unistd.h>":
    int getpagesize() noexcept nogil

cdef inline bint is_resident(size_t address) noexcept nogil:
    cdef unsigned char state = 1
    mincore(<void *>(address & -getpagesize()), 1, &state)
    return state & 1

# An estimate, from one page in each.
cdef inline int resident_eighths(size_t address, size_t size) noexcept nogil:
    cdef int count = 0, index
    for index in range(8):
        count += is_resident(address + size // 16 * (2 * index + 1))
    return count
