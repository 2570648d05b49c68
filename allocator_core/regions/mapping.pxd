cimport cython
from cpython.object cimport PyObject

from allocator_core.regions.claims cimport Claim
from allocator_core.regions.pins cimport Pin, make_array
from allocator_core.system.arrays cimport array_on, make_read_only

cdef extern from "Python.h":
    object PyCapsule_New(void *pointer, const char *name, void (*destroy)(PyObject *) noexcept)
    void *capsule_pointer "PyCapsule_GetPointer" (PyObject *capsule, const char *name) noexcept

@cython.final
cdef class Mapping:
    cdef object safety_net
    cdef Claim claim
    cdef Pin pin
    cdef object info, taken

    @cython.locals(pin=Pin)
    cdef object _array(self)

cdef object safety_net(Claim claim)
@cython.locals(claim=Claim)
cdef void _end_if_unwinding(PyObject *capsule) noexcept
