"""Finds the user's line that led to a call."""

import functools
import os
import sys
import sysconfig
from typing import NamedTuple

_ALLOCATING_LIBRARIES = frozenset({"allocator_core", "numpy", "onnxruntime", "pyopencl", "pytools"})
_STANDARD_PLACES = (os.path.dirname(os.__file__) + os.sep, "<frozen ")
_PACKAGE_FOLDERS = frozenset({"site-packages", "dist-packages"})
_SCRIPTS = sysconfig.get_path("scripts") + os.sep
UNKNOWN_LINE = "<unknown>", 0, ""

# Plumbing is the standard library, and the packages that only pass a request on to the pool.
_PROGRAM, _INSTALLED, _PLUMBING = range(3)


class Site(NamedTuple):
    """A line of the user's program."""

    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line} in {self.function}" if self.line else self.file


def calling_line() -> tuple[str, int, str]:
    """The file, line and function of the innermost frame outside installed packages.

    A program may be installed itself. Then the innermost frame outside the plumbing counts.
    """
    frame, installed = sys._getframe().f_back, None
    if frame is None:
        return UNKNOWN_LINE
    while True:
        module = frame.f_globals.get("__name__")
        origin = _origin(module if type(module) is str else "", frame.f_code.co_filename)
        if origin == _PROGRAM:
            break
        if origin == _INSTALLED:
            installed = installed or frame
        if frame.f_back is None:
            frame = installed or frame
            break
        frame = frame.f_back
    code = frame.f_code
    return code.co_filename, frame.f_lineno or 0, code.co_qualname


@functools.lru_cache(4096)
def _origin(module: str, file: str) -> int:
    if file.startswith("<") and module != "__main__":
        # Generated code, such as a dataclass's methods, belongs to the module that it runs in.
        file = getattr(sys.modules.get(module), "__file__", None) or ""
    if module.partition(".")[0] in _ALLOCATING_LIBRARIES or not file:
        return _PLUMBING
    if file.startswith(_SCRIPTS) or not _PACKAGE_FOLDERS.isdisjoint(file.split(os.sep)):
        return _INSTALLED
    return _PLUMBING if file.startswith(_STANDARD_PLACES) else _PROGRAM
