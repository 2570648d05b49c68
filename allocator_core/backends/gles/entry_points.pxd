# An EGL handle is a pointer, passed here as the integer of the same size.
cdef struct Calls:
    unsigned (*eglQueryAPI)() noexcept nogil
    unsigned (*eglBindAPI)(unsigned api) noexcept nogil
    size_t (*eglGetCurrentContext)() noexcept nogil
    size_t (*eglGetCurrentDisplay)() noexcept nogil
    size_t (*eglGetCurrentSurface)(int which) noexcept nogil
    unsigned (*eglMakeCurrent)(size_t display, size_t draw, size_t read, size_t context) noexcept nogil
    size_t (*eglCreateSyncKHR)(size_t display, unsigned kind, const int *attributes) noexcept nogil
    int (*eglClientWaitSyncKHR)(size_t display, size_t sync, int flags, unsigned long long nanoseconds) noexcept nogil
    unsigned (*eglDestroySyncKHR)(size_t display, size_t sync) noexcept nogil
    unsigned (*glGetError)() noexcept nogil
    void (*glFlush)() noexcept nogil
    void (*glFinish)() noexcept nogil
    void (*glGenBuffers)(int count, unsigned *names) noexcept nogil
    void (*glDeleteBuffers)(int count, const unsigned *names) noexcept nogil
    void (*glBufferData)(unsigned target, Py_ssize_t size, void *data, unsigned usage) noexcept nogil
    void (*glBindBuffer)(unsigned target, unsigned name) noexcept nogil
    void (*glBufferSubData)(unsigned target, Py_ssize_t offset, Py_ssize_t size, void *data) noexcept nogil
    void (*glCopyBufferSubData)(unsigned source, unsigned target, Py_ssize_t source_offset, Py_ssize_t target_offset, Py_ssize_t size) noexcept nogil
    void *(*glMapBufferRange)(unsigned target, Py_ssize_t offset, Py_ssize_t size, unsigned access) noexcept nogil
    unsigned char (*glUnmapBuffer)(unsigned target) noexcept nogil
    void (*glMemoryBarrier)(unsigned barriers) noexcept nogil
    void (*glUseProgram)(unsigned program) noexcept nogil
    void (*glBindBufferRange)(unsigned target, unsigned binding, unsigned name, Py_ssize_t offset, Py_ssize_t size) noexcept nogil
    void (*glDispatchCompute)(unsigned x, unsigned y, unsigned z) noexcept nogil

ctypedef unsigned (*ResetStatus)() noexcept nogil
ctypedef void (*SetVectors)(int location, int count, const char *values) noexcept nogil
ctypedef void (*SetMatrices)(int location, int count, unsigned char transposed, const char *values) noexcept nogil

cdef Calls calls

cdef int _store(void *slot, object function) except -1
