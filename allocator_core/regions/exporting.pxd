cimport cython

from allocator_core.regions.allocation cimport Allocation
from allocator_core.regions.coherence cimport (
    catch_up_with_owner, end_device_access, publish, write_back
)
from allocator_core.regions.manager cimport MemoryManager
from allocator_core.regions.claims cimport is_kept_from_device
from allocator_core.regions.pins cimport Pin
from allocator_core.system.atomics cimport increase

@cython.locals(manager=MemoryManager, allocation=Allocation)
cdef object share_descriptor(Pin pin, Py_ssize_t extent)

@cython.locals(manager=MemoryManager, allocation=Allocation)
cdef object expose(Pin pin)
