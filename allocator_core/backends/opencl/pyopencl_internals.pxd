from cpython.object cimport PyObject

ctypedef object (*Vectorcall)(object function, PyObject **arguments, size_t count, PyObject *names)
ctypedef int (*GetEventInfo)(size_t event, unsigned query, size_t size, void *answer, size_t *answered) noexcept nogil
ctypedef int (*SetKernelArg)(size_t kernel, unsigned index, size_t size, const char *value) noexcept nogil

cdef extern from "Python.h":
    ctypedef struct TypeSlots "PyTypeObject":
        Py_ssize_t tp_vectorcall_offset
    TypeSlots *type_of "Py_TYPE" (void *instance)
    object PyObject_Vectorcall(object function, PyObject **arguments, size_t count, PyObject *names)
    object PyMethod_New(object function, object first)

cdef dict _observed
cdef unsigned _EXECUTION_STATUS
cdef GetEventInfo _get_event_info
cdef SetKernelArg _set_kernel_arg

cpdef size_t address_in_loader(str name) except 0
cdef int event_status(size_t event) noexcept nogil
cpdef bint is_running(object event) except -1
cdef size_t *_call_slot(object function) noexcept
cdef object _call_and_tell(object function, PyObject **arguments, size_t count, PyObject *names)
