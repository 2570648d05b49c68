from cpython.object cimport PyObject

cdef extern from "numpy/arrayobject.h":
    ctypedef struct PyDataMemAllocator:
        void *ctx
        void *(*malloc)(void *ctx, size_t size) noexcept nogil
        void *(*calloc)(void *ctx, size_t count, size_t size) noexcept nogil
        void *(*realloc)(void *ctx, void *data, size_t size) noexcept nogil
        void (*free)(void *ctx, void *data, size_t size) noexcept nogil

    ctypedef struct PyDataMem_Handler:
        char name[127]
        unsigned char version
        PyDataMemAllocator allocator

    PyObject *PyDataMem_DefaultHandler
    object PyDataMem_SetHandler(object handler)
    int PyArray_ImportNumPyAPI() except -1

cdef extern from "Python.h":
    void *capsule_context "PyCapsule_GetContext" (PyObject *capsule) noexcept
    object PyCapsule_New(void *pointer, const char *name, void (*destroy)(PyObject *) noexcept)
