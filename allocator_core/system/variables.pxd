cimport cython
from cpython.object cimport PyObject

cdef extern from "Python.h":
    ctypedef struct PyFrameObject
    ctypedef struct PyCodeObject:
        int co_nlocalsplus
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
cdef bint is_in_a_variable(object subject) except -1
