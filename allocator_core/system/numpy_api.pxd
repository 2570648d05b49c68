from cpython.object cimport PyObject, PyTypeObject

cdef extern from "numpy/arrayobject.h":
    PyTypeObject PyArray_Type
    enum: NPY_ARRAY_WRITEABLE
    int PyArray_ImportNumPyAPI() except -1
    # These two take over a reference to `dtype` and to `base`.
    object PyArray_NewFromDescr(
        PyTypeObject *kind, void *dtype, int rank, Py_ssize_t *shape, Py_ssize_t *strides,
        void *data, int flags, PyObject *parent
    )
    int PyArray_SetBaseObject(void *array, object base) except -1
    void PyArray_CLEARFLAGS(void *array, int flags) noexcept
