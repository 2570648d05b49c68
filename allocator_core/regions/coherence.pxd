cimport cython

from allocator_core.regions.allocation cimport Allocation
from allocator_core.regions.manager cimport MemoryManager
from allocator_core.system.atomics cimport increase
from allocator_core.system.ranges cimport RangeSet

cdef int track(Allocation allocation) except -1
@cython.locals(alias=Allocation)
cdef int set_ticket(Allocation allocation, long long ticket) except -1
cpdef int follow_events(MemoryManager manager, Allocation allocation, list events) except -1
cpdef int begin_device_access(Allocation allocation, bint writes) except -1
cpdef int end_device_access(MemoryManager manager, Allocation allocation) except -1
cdef int mark_newer(Allocation allocation, Py_ssize_t start, Py_ssize_t stop, bint on_host) except -1
@cython.locals(first=Py_ssize_t, last=Py_ssize_t)
cdef list download(MemoryManager manager, Allocation allocation, Py_ssize_t start, Py_ssize_t stop)
@cython.locals(first=Py_ssize_t, last=Py_ssize_t)
cdef int upload(MemoryManager manager, Allocation allocation, Py_ssize_t start, Py_ssize_t stop) except -1
cdef int _distrust_device(MemoryManager manager, Allocation allocation, Py_ssize_t start, Py_ssize_t stop) except -1
cdef int _outlast_transfers(MemoryManager manager, Allocation allocation) except -1
cdef int write_back(MemoryManager manager, Allocation allocation, Py_ssize_t start, Py_ssize_t stop) except -1
cdef int publish(MemoryManager manager, Allocation allocation, Py_ssize_t start, Py_ssize_t stop) except -1
cdef int catch_up_with_owner(MemoryManager manager, Allocation allocation) except -1
@cython.locals(alias=Allocation)
cdef bint follow_exposed_alias(MemoryManager manager, Allocation allocation) except -1
cdef object last_event(MemoryManager manager, Allocation allocation)
cpdef count_copy(MemoryManager manager, Py_ssize_t size, str cause)
@cython.locals(alias=Allocation)
cdef int await_alias_caches(MemoryManager manager, Allocation allocation) except -1
