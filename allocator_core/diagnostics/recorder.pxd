cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport int64_t

from allocator_core.diagnostics.tables cimport Curve, Life, Lives, Table
from allocator_core.pool.blocks cimport Block, Slab
from allocator_core.diagnostics.call_site cimport calling_line
from allocator_core.pool.observer cimport Observer
from allocator_core.pool.pool cimport Pool

cdef enum Event:
    ALLOCATED, FREED, SLAB_ADDED, SLAB_RELEASED, COPIED

@cython.final
cdef class Recorder(Observer):
    cdef Pool pool
    cdef Py_ssize_t history, slabs_seen
    cdef int64_t origin, now, peak_time, peak_bytes
    cdef bint failed
    cdef dict sites, causes, copy_rows
    cdef Lives regions, slabs
    cdef Table site_totals, copies, copy_totals
    cdef Curve curve

    cdef void _tick(self) noexcept
    cdef void _record(self, Event event, object subject, Py_ssize_t size) noexcept
    cdef int _add_region(self, Block block) except -1
    cdef int _add_slab(self, Slab slab) except -1
    cdef int _add_copy(self, str cause, Py_ssize_t size) except -1
    cdef Py_ssize_t _site(self) except -1
