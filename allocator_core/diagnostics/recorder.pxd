cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport int64_t

from allocator_core.diagnostics.tables cimport Curve, Life, Lives, Table
from allocator_core.pool.attachment cimport Attachment
from allocator_core.pool.blocks cimport Block, Place, origin_of, place_of
from allocator_core.pool.pool cimport Pool
from allocator_core.system.waiting cimport Lock

cdef enum Event:
    ALLOCATED, UNTRACED, FREED, SLAB_ADDED, SLAB_RELEASED, COPIED, SWEPT

@cython.final
cdef class Recorder(Attachment):
    cdef Pool pool
    cdef Lock lock
    cdef Py_ssize_t history, slabs_seen
    cdef int64_t origin, now, peak_time, peak_bytes, traced_bytes, untraced_bytes
    cdef bint failed, is_stopped, was_collecting
    cdef dict sites, causes, copy_rows
    cdef Lives regions, slabs
    cdef Table site_totals, copies, copy_totals
    cdef Curve curve

    @cython.locals(started=double)
    cdef void _enter(self) noexcept
    cdef void _leave(self) noexcept
    cdef void _tick(self) noexcept
    cdef void _record(self, Event event, object subject, Py_ssize_t size, tuple line) noexcept
    @cython.locals(most=int64_t, live_bytes=int64_t)
    cdef int _add(self, Event event, object subject, Py_ssize_t size, tuple line) except -1
    cdef int _add_region(self, Block *block, tuple line, int64_t live_bytes) except -1
    cdef Py_ssize_t _add_slab(self, object slab) except -1
    cdef int _add_copy(self, str cause, Py_ssize_t size, tuple line) except -1
    cdef Py_ssize_t _site(self, tuple line) except -1
