# An EGL handle is a pointer, passed here as the integer of the same size.
cdef struct Calls:
    unsigned (*eglQueryAPI)() noexcept nogil
    unsigned (*eglBindAPI)(unsigned api) noexcept nogil
    size_t (*eglGetCurrentContext)() noexcept nogil
    size_t (*eglGetCurrentDisplay)() noexcept nogil
    size_t (*eglGetCurrentSurface)(int which) noexcept nogil
    unsigned (*eglMakeCurrent)(size_t display, size_t draw, size_t read, size_t context) noexcept nogil
    size_t (*eglCreateSyncKHR)(size_t display, unsigned kind, size_t attributes) noexcept nogil
    unsigned (*eglDestroySyncKHR)(size_t display, size_t sync) noexcept nogil
    int (*eglClientWaitSyncKHR)(size_t display, size_t sync, int flags, unsigned long long nanoseconds) noexcept nogil
    void (*glMemoryBarrier)(unsigned barriers) noexcept nogil
    void (*glUseProgram)(unsigned program) noexcept nogil
    void (*glBindBufferRange)(unsigned target, unsigned binding, unsigned name, Py_ssize_t offset, Py_ssize_t size) noexcept nogil
    void (*glDispatchCompute)(unsigned x, unsigned y, unsigned z) noexcept nogil

cdef Calls calls

cdef int _store(void *slot, object function) except -1
