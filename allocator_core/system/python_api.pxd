cdef extern from "Python.h":
    int PyTraceMalloc_Track(unsigned int domain, size_t key, size_t size) noexcept
    int PyTraceMalloc_Untrack(unsigned int domain, size_t key) noexcept nogil
    int Py_AddPendingCall(int (*call)(void *) except -1, void *argument) noexcept
    void *PyEval_GetFrame() noexcept
    int PyGC_Disable() noexcept
    int PyGC_Enable() noexcept
    int PyGILState_Check() noexcept nogil
