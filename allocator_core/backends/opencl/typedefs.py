"""Finds the other names that OpenCL C source gives to types. A driver reports only the name."""

import re

_COMMENT = re.compile(r"//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_TYPEDEF = re.compile(r"\btypedef\s+((?:unsigned\s+)?\w+)\s+(\w+)\s*;")
_MACRO_OR_STRUCT = re.compile(r"#\s*define\s+(\w+)|\}\s*(\w+)\s*;")
_INCLUDE = re.compile(r"#\s*include\b")


def typedefs(source: str) -> dict[str, str]:
    """Each alias with the type behind it, but for those that the preprocessor could change."""
    code = _COMMENT.sub(" ", source)
    if _INCLUDE.search(code):
        return {}
    unsure = {macro or struct for macro, struct in _MACRO_OR_STRUCT.findall(code)}
    found: dict[str, str] = {}
    for written, alias in _TYPEDEF.findall(code):
        target = found.get(written, " ".join(written.split()))
        if written in unsure or found.setdefault(alias, target) != target:
            unsure.add(alias)
    return {alias: target for alias, target in found.items() if alias not in unsure}
