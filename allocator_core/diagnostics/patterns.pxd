cimport cython

from allocator_core.pool.blocks cimport Block
from allocator_core.regions.coherence cimport begin_device_access, end_device_access, set_ticket
from allocator_core.pool.pool cimport Pool

cdef int fill(Pool pool, Block block, Py_ssize_t start, Py_ssize_t stop, int value) except -1
cdef tuple find_change(Pool pool, Block block, Py_ssize_t start, Py_ssize_t stop, int value)
cdef int _follow(Pool pool, Block block, object event) except -1
cdef tuple _changed(Block block, Py_ssize_t start, Py_ssize_t stop, int value, str writer)
cdef unsigned char *_bytes(Block block) noexcept
