"""Finds the user's line that led to a call."""

import os
import sys
from types import FrameType
from typing import NamedTuple

_LIBRARIES = frozenset({"allocator_core", "numpy", "onnxruntime", "pyopencl", "pytools"})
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
    """The file, line and function of the innermost frame outside libraries, or the outermost."""
    frame = sys._getframe()
    if frame.f_back is None:
        return "<unknown>", 0, ""
    while frame.f_back is not None and _is_library(frame):
        frame = frame.f_back
    code = frame.f_code
    return code.co_filename, frame.f_lineno or 0, code.co_qualname


def _is_library(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__")
    if type(module) is not str:
        return False
    known = _passed_over.get(module)
    if known is None:
        package = module.partition(".")[0]
        file = frame.f_code.co_filename
        known = package in _LIBRARIES or (
            package in _STANDARD_MODULES and file.startswith(_STANDARD_PLACES)
        )
        if len(_passed_over) < _MOST_REMEMBERED:
            _passed_over[module] = known
    return known
