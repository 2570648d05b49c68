cimport cython

from allocator_core.sharing.sockets cimport iovec, msghdr, socklen_t
from allocator_core.system.waiting cimport now, wait_for_descriptor

@cython.final
cdef class Message:
    cdef readonly object kind, size, descriptors
    cdef readonly bytes description
    cdef readonly bint is_repeat

@cython.final
cdef class Wire:
    cdef int socket, version
    cdef bint is_stream, lost_descriptors
    cdef list arrived

    @cython.locals(value=int, size=socklen_t)
    cdef int _option(self, int name) except? -1
    @cython.locals(data=bytes, sent=Py_ssize_t, count=Py_ssize_t)
    cpdef write(self, Message message, double deadline)
    @cython.locals(size=size_t, index=size_t, count=Py_ssize_t, flags=int)
    cdef Py_ssize_t _send(self, bytes data, Py_ssize_t start, object descriptors) except? -1
    @cython.locals(data=bytes)
    cpdef Message read(self, double deadline)
    @cython.locals(total=Py_ssize_t, data=bytearray)
    cdef bytes _read_stream(self, double deadline)
    cdef bytes _read_packet(self, double deadline)
    @cython.locals(data=bytes, count=Py_ssize_t, flags=int, code=int)
    cdef bytes _receive(self, Py_ssize_t most, int peek, double deadline, Py_ssize_t so_far)
    @cython.locals(index=size_t)
    cdef int _keep_descriptors(self, msghdr *packet) except -1
    cdef int _wait(self, int code, short events, double deadline, Py_ssize_t so_far) except -1

cdef void _point_at(msghdr *packet, iovec *piece, char *start, size_t size) noexcept
