cimport cython

from allocator_core.backends.gles.entry_points cimport SetMatrices, SetVectors, calls

cdef unsigned _STORAGE, _SOURCE, _TARGET, _READ, _READ_ONCE, _ALL_BARRIERS, _OUT_OF_MEMORY, _INVALID_OPERATION
cdef unsigned _FENCE, _WRITTEN_ONCE
cdef int _TIMEOUT, _SLICE_NANOSECONDS
cdef bint _is_forked

cpdef Py_ssize_t whole_words(Py_ssize_t size) noexcept
cdef unsigned take_error() noexcept nogil
cdef void set_callers_commands_apart() noexcept nogil

cdef class Command:
    cdef public long long number
    cdef public object failure, prerequisites
    cdef size_t display, fence

    cdef long execute(self) except -1
    cdef void make_fence(self, size_t display) noexcept
    cpdef bint is_reached(self) noexcept
    @cython.locals(reached=bint)
    cpdef wait(self)
    cdef bint _ask(self, unsigned long long nanoseconds) noexcept nogil

cdef class Dispatch(Command):
    cdef unsigned program, x, y, z
    cdef list bindings, uniforms

    @cython.locals(index=cython.uint, name=cython.uint, offset=Py_ssize_t, size=Py_ssize_t, setter=size_t, location=int, length=int, values=bytes)
    cdef long execute(self) except -1

cdef class Copy(Command):
    cdef unsigned target, source
    cdef Py_ssize_t target_offset, source_offset, size

    cdef long execute(self) except -1

cdef class Transfer(Command):
    cdef readonly unsigned name
    cdef readonly Py_ssize_t offset, size
    cdef void *host

    cdef void make_fence(self, size_t display) noexcept

cdef class Upload(Transfer):
    cdef long execute(self) except -1

cdef class IndirectUpload(Upload):
    cdef long execute(self) except -1

cdef class Download(Transfer):
    cdef public object keep
    cdef readonly bint is_small_part
    cdef readonly object after

    cdef long execute(self) except -1
    cdef bint _copy_to(self, unsigned scratch) noexcept nogil
    cdef unsigned _read(self, unsigned name, Py_ssize_t offset) noexcept nogil
