cimport cython

cdef int export_buffer(object exporter, Py_buffer *buffer, int flags) except -1

cdef class BufferExporter:
    pass
