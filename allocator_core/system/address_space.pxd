cimport cython
from libc.stdint cimport uint32_t, uint64_t

cdef extern from "<sys/ioctl.h>":
    int ioctl(int descriptor, unsigned long request, void *argument) noexcept
cdef extern from "<sys/sysmacros.h>":
    uint64_t makedev(unsigned int major, unsigned int minor) noexcept

# The kernel's `struct procmap_query`, which older headers lack.
cdef struct Query:
    uint64_t size, query_flags, address
    uint64_t start, stop, flags, page_size, offset, inode
    uint32_t major, minor, name_size, build_id_size
    uint64_t name_address, build_id_address

@cython.final
cdef class AddressSpace:
    cdef int descriptor
    cdef bint is_open, found_read_only
    cdef Query area

    cdef void close(self) noexcept
    @cython.locals(reached=size_t, read_only=bint, here=object, place=object, file=tuple)
    cdef object survey(self, size_t start, size_t size)
    cdef bint _look_up(self, size_t address) except -1
    cdef bint _read_up_to(self, size_t address) except -1

cdef bint is_past_end_of_file(size_t address) noexcept
