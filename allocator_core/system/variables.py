# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""Tells a variable's reference to an object from a library's, which a count can't.

It reads CPython's frames in place. `f_locals` is far slower, and before Python 3.13 it leaves a
copy that keeps each variable's value alive. Words are compared with the object's address, so one
that is tagged as borrowed, as from Python 3.14, never matches: the variable that lent it does.
"""

from __future__ import annotations

import sys
from typing import Any

import cython
from cython.cimports.allocator_core.system import atomics
from cython.cimports.cpython.object import PyObject
from cython.cimports.cpython.ref import Py_DECREF

if not cython.compiled:  # the .pxd has these
    PyFrameObject: Any = None
    PyEval_GetFrame: Any = None
    PyFrame_GetCode: Any = None
    PyCell_Check: Any = None
    PyCell_GET: Any = None
    PyDict_Next: Any = None


def _words_of(frame: Any) -> Any:
    """The interpreter's own frame. In a frame object, it comes after the header and `f_back`."""
    after_header = cython.cast(cython.pointer[PyObject], frame) + 1
    return cython.cast(cython.pointer[cython.p_size_t], after_header)[1]


def _find_first_variable() -> int:
    """Where a frame's variables start, which differs between versions. Negative if unknown."""
    # A compiled function has no frame, so the interpreter runs this one.
    probe = eval("lambda first, second: getframe()", {"getframe": sys._getframe})
    first, second = object(), object()
    frame = probe(first, second)
    words = _words_of(frame)
    # A frame that has returned lies within its frame object.
    offset = cython.cast(cython.size_t, words) - id(frame)
    size = type(frame).__basicsize__
    if not 0 < offset < size:
        return -1
    index = (size - offset) // cython.sizeof(cython.size_t)
    return index if words[index] == id(first) and words[index + 1] == id(second) else -1


_first_variable = _find_first_variable()


def _is_local(frame: Any, subject: object) -> bool:
    code = PyFrame_GetCode(cython.cast(cython.pointer[PyFrameObject], frame))
    count = code.co_nlocalsplus
    Py_DECREF(cython.cast(object, code))
    words = _words_of(frame) + _first_variable
    wanted = cython.cast(cython.pointer[PyObject], subject)
    for index in range(count):
        word = words[index]
        held = cython.cast(cython.pointer[PyObject], word)
        if held == wanted:
            return True
        if word and not word & 7 and PyCell_Check(held):
            with cython.critical_section(cython.cast(object, held)):
                held = PyCell_GET(held)
            if held == wanted:
                return True
    return False


def _is_global(frame: Any, subject: object) -> bool:
    """A `for` would raise if another thread added a global meanwhile."""
    names, wanted = frame.f_globals, cython.cast(cython.pointer[PyObject], subject)
    value = cython.declare(cython.pointer[PyObject])
    position, is_found = 0, False
    with cython.critical_section(names):
        while not is_found and PyDict_Next(
            names, cython.address(position), cython.NULL, cython.address(value)
        ):
            is_found = value == wanted
    return is_found


def is_in_a_variable(subject: object) -> bool:
    """Whether a function that this thread is running has it as a local or a global."""
    innermost = PyEval_GetFrame()
    if not innermost or _first_variable < 0:
        return False
    frame = cython.cast(object, innermost)
    while frame is not None:
        if _is_local(frame, subject) or _is_global(frame, subject):
            return True
        frame = frame.f_back
    return False


def is_counted_here(subject: object) -> bool:
    """With no GIL: whether this thread owns the object, whose first word names its owner.

    A count has a part that the owner keeps and one for all others. Any other thread may read the
    two as a reference moves between them, and miss it.
    """
    mine = object()
    owner = atomics.load(
        cython.cast(cython.p_size_t, cython.cast(cython.p_void, subject)), atomics.RELAXED
    )
    return bool(owner == cython.cast(cython.p_size_t, cython.cast(cython.p_void, mine))[0])
