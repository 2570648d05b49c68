"""Tells whether OpenCL C may write through a `const` pointer, erring on the side of yes.

A compiler's own `-Wcast-qual` would be exact, but takes a second build and writes to stderr.
"""

import re

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_POINTER = re.compile(r"([\w\s]+)\*(?:\s*(?:const|restrict|__restrict)\b)*\s*(\w+)\s*[,;=)]")
_POINTER_CAST = re.compile(r"\(([\w\s]+)\*[\w\s]*\)[\s(&]*(\w+)")
_POINTER_TYPEDEF = re.compile(r"\btypedef\b[^;{]*\*")
_GLOBAL, _CONST = re.compile(r"\b(?:__)?global\b"), re.compile(r"\bconst\b")
_HARMLESS = re.compile(r"\b(?:const|(?:__)?(?:constant|local|private))\b")


def heeds_const(source: str, build_log: str) -> bool:
    """True if each cast to a writable pointer is of a name that is only ever declared as one."""
    source = _COMMENT.sub(" ", source)
    if "discards qualifiers" in build_log or _POINTER_TYPEDEF.search(source):
        return False
    declared = [(kind, name) for kind, name in _POINTER.findall(source) if _GLOBAL.search(kind)]
    writable = {name for _, name in declared} - {n for kind, n in declared if _CONST.search(kind)}
    casts = _POINTER_CAST.findall(source)
    return all(_HARMLESS.search(kind) or operand in writable for kind, operand in casts)
