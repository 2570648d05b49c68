# cython: language_level=3, annotation_typing=False, infer_types=True
"""Finds the user's line that led to a call."""

import os
import sys
from typing import Any, NamedTuple

import cython
from cython.cimports.allocator_core.system.python_api import code_of, current_frame

_LIBRARIES = frozenset({"allocator_core", "numpy", "pyopencl", "pytools"})
_STANDARD_MODULES = sys.stdlib_module_names
_STANDARD_PLACES = (os.path.dirname(os.__file__) + os.sep, "<frozen ")
_MOST_REMEMBERED = 4096
_passed_over: dict[str, bool] = {}


class Site(NamedTuple):
    """A line of the user's program."""

    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line} in {self.function}" if self.line else self.file


def calling_line() -> tuple[str, int, str]:
    """File, line and function of the innermost frame that isn't a library's, or else the outermost.

    Runs no Python code, but makes frame objects, which may start the collector unless it is off.
    """
    if not current_frame():
        return "<unknown>", 0, ""
    frame = cython.cast(object, current_frame())
    while _is_library(frame) and frame.f_back is not None:
        frame = frame.f_back
    code = code_of(cython.cast(cython.p_void, frame))
    return code.co_filename, frame.f_lineno or 0, code.co_qualname


def _is_library(frame: Any) -> bool:
    module = cython.cast(dict, frame.f_globals).get("__name__")
    if type(module) is not str:
        return False
    known = _passed_over.get(module)
    if known is None:
        package = module.partition(".")[0]
        file = code_of(cython.cast(cython.p_void, frame)).co_filename
        known = package in _LIBRARIES or (
            package in _STANDARD_MODULES and file.startswith(_STANDARD_PLACES)
        )
        if len(_passed_over) < _MOST_REMEMBERED:
            _passed_over[module] = known
    return known
