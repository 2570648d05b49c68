"""Reads and adapts GLSL source, for what a driver can't tell or do."""

import re
from typing import NamedTuple

from allocator_core.errors import KernelError

FIRST_GROUP = "allocator_core_first_group"
ALL_GROUPS = "allocator_core_all_groups"

_COMMENT = re.compile(r"//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_DIRECTIVE = re.compile(r"^[ \t]*#[ \t]*(\w*)(?:\\\n|[^\n])*", re.MULTILINE)
_VARIABLE = re.compile(r"(\w+)\s*(?:\[\s*(\w*)[^\]]*\]\s*)?$")


class Declaration(NamedTuple):
    """A storage block or a uniform, which the compiler may go on to remove as unused."""

    name: str
    has_slot: bool
    """Whether it states a binding or a location."""
    slot: int | None
    """That, where it is a plain number."""
    readonly: bool = False
    length: int = 1


def with_entry_point(source: str, name: str) -> str:
    """The source as a compiler wants it: the version on the first line, and a `main`."""
    code = _without_comments(source)
    if not re.match(r"\s*#\s*version\b", code):
        raise KernelError(
            "a kernel of the gles backend is a GLSL compute shader, which starts with "
            "'#version 310 es'. OpenCL C needs open_backend('opencl')."
        )
    if not isinstance(name, str) or not re.search(rf"\bvoid\s+{re.escape(name)}\s*\(", code):
        raise KernelError(f"the source has no function 'void {name}()'.")
    start = code.index("#")
    version, _, rest = code[start:].partition("\n")
    # The blank lines move below the version, so that the log's line numbers stay the caller's.
    code = version + "\n" * (code.count("\n", 0, start) + 1) + rest
    return code if name == "main" else f"{code}\nvoid main() {{ {name}(); }}\n"


def _without_comments(source: str) -> str:
    plain = source.removeprefix("\ufeff").replace("\r\n", "\n")
    return _COMMENT.sub(lambda comment: " " + "\n" * comment[0].count("\n"), plain)


def declarations(code: str) -> tuple[list[Declaration], list[Declaration]]:
    """The storage blocks and the uniforms, in the order written. Macros are not expanded."""
    blocks, uniforms = [], []
    # No qualifier reaches across a directive, so a conditional `readonly` doesn't count.
    for statement in re.split("[;{}]", _DIRECTIVE.sub(";", code)):
        qualifiers, *rest = re.split(r"\b(buffer|uniform)\b", statement, maxsplit=1)
        if not rest or not rest[1].strip():
            continue
        keyword, names = rest
        slot = re.search(r"\b(?:binding|location)\s*=\s*(?:([1-9]\d*|0)[uU]?\s*[,)])?", statement)
        number = int(slot[1]) if slot and slot[1] else None
        if keyword == "buffer":
            readonly = "readonly" in f"{qualifiers} {names}".replace(")", " ").split()
            blocks.append(Declaration(names.split()[-1], bool(slot), number, readonly))
            continue
        for variable in filter(None, map(_VARIABLE.search, names.split(","))):
            length = int(variable[2]) if (variable[2] or "").isdecimal() else 1
            uniforms.append(Declaration(variable[1], bool(slot), number, length=length))
    return blocks, uniforms


def has_conditions(code: str) -> bool:
    return any(directive[1].startswith("if") for directive in _DIRECTIVE.finditer(code))


def in_parts(code: str, group: tuple[int, ...]) -> str:
    """The same shader, for a launch made of several dispatches that each begin at `FIRST_GROUP`."""
    shifted = {
        "gl_WorkGroupID": f"(gl_WorkGroupID + {FIRST_GROUP})",
        "gl_GlobalInvocationID": f"(gl_GlobalInvocationID + {FIRST_GROUP} * uvec3{group})",
        "gl_NumWorkGroups": ALL_GROUPS,
    }
    # Declarations must follow every #extension, and lie outside every #if.
    place = depth = 0
    pending = False
    for directive in _DIRECTIVE.finditer(code):
        depth += directive[1].startswith("if") - (directive[1] == "endif")
        pending = pending or directive[1] in ("version", "extension")
        if pending and not depth:
            place, pending = directive.end(), False
    head, body = (
        re.sub(rf"\b(?:{'|'.join(shifted)})\b", lambda name: shifted[name[0]], part)
        for part in (code[:place], code[place:])
    )
    return f"{head}\nuniform highp uvec3 {FIRST_GROUP}, {ALL_GROUPS};{body}"
