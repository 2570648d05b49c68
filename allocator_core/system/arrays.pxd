# Lays ndarrays over memory through NumPy's C API, which takes a quarter of `np.ndarray`'s time.

from cpython.ref cimport Py_INCREF

from allocator_core.system cimport numpy_api

cdef extern from "numpy/arrayobject.h":
    enum: NPY_UINT8
    object PyArray_DescrFromType "(PyObject *) PyArray_DescrFromType" (int number)

# A writable array that keeps `base` alive: bytes, or as a `TensorInfo` that fits says.
cdef inline object array_on(object base, Py_ssize_t address, Py_ssize_t size, object info):
    cdef Py_ssize_t[64] shape, strides
    cdef tuple extents, steps
    cdef int rank = 1, axis
    numpy_api.PyArray_ImportNumPyAPI()
    if info is None:
        dtype, shape[0], strides[0] = PyArray_DescrFromType(NPY_UINT8), size, 1
    else:
        dtype, extents, steps = info.dtype, info.shape, info.strides
        address += <Py_ssize_t> info.offset
        rank = min(len(extents), 64)
        for axis in range(rank):
            shape[axis], strides[axis] = extents[axis], steps[axis]
    Py_INCREF(dtype)
    array = numpy_api.PyArray_NewFromDescr(
        &numpy_api.PyArray_Type, <void *> dtype, rank, shape, strides, <void *> address,
        numpy_api.NPY_ARRAY_WRITEABLE, NULL
    )
    Py_INCREF(base)
    numpy_api.PyArray_SetBaseObject(<void *> array, base)
    return array

cdef inline void make_read_only(object array) noexcept:
    numpy_api.PyArray_CLEARFLAGS(<void *> array, numpy_api.NPY_ARRAY_WRITEABLE)
