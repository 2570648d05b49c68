from cpython.object cimport PyObject

cdef extern from "numpy/arrayobject.h":
    ctypedef struct PyDataMemAllocator:
        void *ctx
        void *(*malloc)(void *ctx, size_t size) noexcept
        void *(*calloc)(void *ctx, size_t count, size_t size) noexcept
        void *(*realloc)(void *ctx, void *data, size_t size) noexcept
        void (*free)(void *ctx, void *data, size_t size) noexcept

    ctypedef struct PyDataMem_Handler:
        char name[127]
        unsigned char version
        PyDataMemAllocator allocator

    PyObject *PyDataMem_DefaultHandler
    object PyDataMem_SetHandler(object handler)
    int PyArray_ImportNumPyAPI() except -1

cdef extern from "Python.h":
    ctypedef int PyGILState_STATE
    PyGILState_STATE PyGILState_Ensure() noexcept
    void PyGILState_Release(PyGILState_STATE state) noexcept
    void *PyGILState_GetThisThreadState() noexcept
    void *running_thread_state "_PyThreadState_UncheckedGet" () noexcept
    int Py_AddPendingCall(int (*call)(void *) except -1, void *argument) noexcept
    void *capsule_context "PyCapsule_GetContext" (PyObject *capsule) noexcept
    object PyCapsule_New(void *pointer, const char *name, void (*destroy)(PyObject *) noexcept)
