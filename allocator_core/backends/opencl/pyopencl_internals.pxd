from cpython.object cimport PyObject

ctypedef object (*Vectorcall)(object function, PyObject **arguments, size_t count, PyObject *names)

cdef extern from "Python.h":
    ctypedef struct TypeSlots "PyTypeObject":
        Py_ssize_t tp_vectorcall_offset
    TypeSlots *type_of "Py_TYPE" (void *instance)
    object PyObject_Vectorcall(object function, PyObject **arguments, size_t count, PyObject *names)
    object PyMethod_New(object function, object first)

cdef dict _observed

cpdef size_t address_in_loader(str name) except 0
cdef size_t *_call_slot(object function) noexcept
cdef object _call_and_tell(object function, PyObject **arguments, size_t count, PyObject *names)
