cimport cython

from allocator_core.regions.region cimport MemoryRegion

cdef class Parameter:
    cdef readonly object label, layout, scalar
    cdef readonly bint takes_memory, takes_value, writable
    cdef readonly Py_ssize_t lanes
    cdef object _pack, _last_accepted

    cpdef check_elements(self, object stored)
    cpdef pack(self, object value)

cdef object _Tensor, _BOOL

@cython.locals(parameter=Parameter, index=Py_ssize_t, values=list, regions=list, writes=list)
cpdef tuple sort_arguments(list parameters, object arguments)
