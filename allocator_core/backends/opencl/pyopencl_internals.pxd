from cpython.object cimport PyObject

ctypedef object (*Vectorcall)(object function, PyObject **arguments, size_t count, PyObject *names)
ctypedef void (*Destructor)(PyObject *instance) noexcept

cdef extern from "Python.h":
    ctypedef struct TypeSlots "PyTypeObject":
        Py_ssize_t tp_vectorcall_offset, tp_dictoffset
        void *tp_dealloc
    TypeSlots *type_of "Py_TYPE" (void *instance)
    object PyObject_Vectorcall(object function, PyObject **arguments, size_t count, PyObject *names)
    object PyMethod_New(object function, object first)

cdef dict _observed
cdef object _event
cdef Destructor _destroy

cdef size_t *_call_slot(object function) noexcept
cdef object _call_and_tell(object function, PyObject **arguments, size_t count, PyObject *names)
cdef void _destroy_before_attributes(PyObject *instance) noexcept
