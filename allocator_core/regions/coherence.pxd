cimport cython

from allocator_core.pool.blocks cimport Block
from allocator_core.pool.pool cimport Pool
from allocator_core.system.ranges cimport RangeSet

cdef int track(Block block) except -1
@cython.locals(alias=Block)
cdef int set_ticket(Block block, long long ticket) except -1
cdef int follow_events(Pool pool, Block block, list events) except -1
cdef int begin_device_access(Block block, bint writes) except -1
cdef int end_device_access(Pool pool, Block block) except -1
cdef int mark_newer(Block block, Py_ssize_t start, Py_ssize_t stop, bint on_host) except -1
@cython.locals(first=Py_ssize_t, last=Py_ssize_t)
cdef list download(Pool pool, Block block, Py_ssize_t start, Py_ssize_t stop)
@cython.locals(first=Py_ssize_t, last=Py_ssize_t)
cdef int upload(Pool pool, Block block, Py_ssize_t start, Py_ssize_t stop) except -1
cdef int _distrust_device(Pool pool, Block block, Py_ssize_t start, Py_ssize_t stop) except -1
cdef int _outlast_transfers(Pool pool, Block block) except -1
cdef int write_back(Pool pool, Block block, Py_ssize_t start, Py_ssize_t stop) except -1
cdef int publish(Pool pool, Block block, Py_ssize_t start, Py_ssize_t stop) except -1
cdef int catch_up_with_owner(Pool pool, Block block) except -1
@cython.locals(alias=Block)
cdef bint follow_exposed_alias(Pool pool, Block block) except -1
cdef object last_event(Pool pool, Block block)
cpdef count_copy(Pool pool, Py_ssize_t size, str cause)
