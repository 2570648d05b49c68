cimport cython
from cpython.object cimport PyObject

from allocator_core.pool.blocks cimport Block

cdef struct Entry:
    void *data
    Entry *next_in_bucket
    Entry *next_spare
    Py_ssize_t size, capacity  # the array's, and the block's when last looked at
    int size_class
    bint borrowed  # the pool may cut off what the array doesn't use
    bint wasteful  # and that is much
    size_t resident  # so many bytes are known to have pages
    PyObject *block

@cython.final
cdef class BlockTable:
    cdef Entry **buckets
    cdef size_t mask, count

    cdef inline Entry **_bucket(self, void *data) noexcept
    @cython.locals(link="Entry **")
    cdef inline Entry **_link_to(self, void *data) noexcept
    cdef inline void _insert(self, Entry *entry) noexcept
    @cython.locals(old="Entry **", grown="Entry **", entry="Entry *", index=size_t, old_size=size_t)
    cdef bint _resize(self, size_t size) noexcept
    @cython.locals(entry="Entry *")
    cdef Entry *add(self, void *data, Block block) noexcept
    cdef Entry *find(self, void *data) noexcept
    cdef Block pop(self, Entry *entry)
