cimport cython
from cpython.object cimport PyObject

from allocator_core.system.free_threading cimport NO_GIL

cdef extern from "Python.h":
    ctypedef struct PyFrameObject
    ctypedef struct PyCodeObject:
        int co_nlocalsplus
    const Py_ssize_t PY_SSIZE_T_MAX
    Py_ssize_t Py_REFCNT(object subject) noexcept
    bint PyDict_Next(object mapping, Py_ssize_t *position, PyObject **key, PyObject **value) noexcept
    PyFrameObject *PyEval_GetFrame() noexcept
    PyCodeObject *PyFrame_GetCode(PyFrameObject *frame) noexcept
    bint PyCell_Check(PyObject *subject) noexcept
    PyObject *PyCell_GET(PyObject *cell) noexcept

cdef Py_ssize_t _first_variable

cdef size_t *_words_of(object frame) noexcept
@cython.locals(index=Py_ssize_t)
cdef Py_ssize_t _find_first_variable() except -2
@cython.locals(index=int, word=size_t)
cdef bint _is_local(object frame, object subject) except -1
@cython.locals(position=Py_ssize_t, is_found=bint)
cdef bint _is_global(object frame, object subject) except -1
cdef bint is_in_a_variable(object subject) except -1
cdef bint is_counted_here(object subject) noexcept

# No fewer than there are.
cdef inline Py_ssize_t references(object subject) noexcept:
    return PY_SSIZE_T_MAX if NO_GIL and not is_counted_here(subject) else Py_REFCNT(subject)
