"""Finds the user's line that led to a call."""

import enum
import os
import sys
import sysconfig
from types import FrameType
from typing import NamedTuple

_ALLOCATING_LIBRARIES = frozenset({"allocator_core", "numpy", "onnxruntime", "pyopencl", "pytools"})
_STANDARD_PLACES = (os.path.dirname(os.__file__) + os.sep, "<frozen ")
_PACKAGE_FOLDERS = frozenset({"site-packages", "dist-packages"})
_SCRIPTS = sysconfig.get_path("scripts") + os.sep
_MOST_REMEMBERED = 4096
UNKNOWN_LINE = "<unknown>", 0, ""


class _Origin(enum.Enum):
    PROGRAM = enum.auto()
    INSTALLED = enum.auto()
    PLUMBING = enum.auto()
    """The standard library, and the packages that only pass a request on to the pool."""


_PROGRAM, _INSTALLED = _Origin.PROGRAM, _Origin.INSTALLED  # An enum's attributes are slow.
_origins: dict[tuple[str, str], _Origin] = {}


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
    frame = sys._getframe()
    if frame.f_back is None:
        return UNKNOWN_LINE
    installed = None
    while (origin := _origin_of(frame)) is not _PROGRAM:
        if origin is _INSTALLED and installed is None:
            installed = frame
        if frame.f_back is None:
            frame = installed or frame
            break
        frame = frame.f_back
    code = frame.f_code
    return code.co_filename, frame.f_lineno or 0, code.co_qualname


def _origin_of(frame: FrameType) -> _Origin:
    module = frame.f_globals.get("__name__")
    key = module if type(module) is str else "", frame.f_code.co_filename
    origin = _origins.get(key)
    if origin is None:
        origin = _classify(*key)
        if len(_origins) < _MOST_REMEMBERED:
            _origins[key] = origin
    return origin


def _classify(module: str, file: str) -> _Origin:
    package = module.partition(".")[0]
    if file.startswith("<") and module != "__main__":
        # Generated code, such as a dataclass's methods, belongs to the module that it runs in.
        file = getattr(sys.modules.get(module), "__file__", None) or ""
    if package in _ALLOCATING_LIBRARIES or not file:
        return _Origin.PLUMBING
    if file.startswith(_SCRIPTS) or not _PACKAGE_FOLDERS.isdisjoint(file.split(os.sep)):
        return _Origin.INSTALLED
    return _Origin.PLUMBING if file.startswith(_STANDARD_PLACES) else _Origin.PROGRAM
