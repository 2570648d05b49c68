"""Reads OpenCL C for what a driver doesn't tell. In doubt, each answer is the safe one."""

import re

_LITERAL_OR_COMMENT = re.compile(
    r"""("(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*')|//[^\n]*|/\*.*?\*/""", re.DOTALL
)
_SEES_ITS_GROUP = re.compile(
    r"get_(?:enqueued_)?local_|get_group_id|get_num_groups|work_group|sub_group|barrier"
    r"|\b(?:__)?local\b"
    # What a trial run would repeat, or whose outcome follows the order of the work items.
    r"|printf|\batom(?:ic)?_"
    # What could hide any of those from this search.
    r"|\b(?:include|import|asm)|\#\#|%:|\?\?|\b__(?!(?:kernel|global|constant|private|attribute__)\b)"
)
_DIRECTIVE = re.compile(r"^[ \t]*#.*", re.MULTILINE)
_INNERMOST_BRACKETS = re.compile(r"\([^(){}]*\)|\{[^(){}]*\}")
_STATIC_VARIABLE = re.compile(r"\b(?:static|extern)\b(?![^;=(]*constant\b)[^;=({]*[;=]")
# Nothing, a type, a constant that is no pointer, or a prototype.
_HARMLESS_DECLARATION = re.compile(
    r"\A\s*\Z|\btypedef\b|\A\s*(?:struct|union|enum)\b[^=]*<block>\s*\Z"
    r"|\A[^*]*\b(?:__)?const(?:ant)?\b[^*=]*=|\A[^=]*\w\s+\**(?!__attribute__)\w+\s*<call>\s*\Z"
)

_POINTER = re.compile(r"([\w\s]+)\*(?:\s*(?:const|restrict|__restrict)\b)*\s*(\w+)\s*[,;=)]")
_POINTER_CAST = re.compile(r"\(([\w\s]+)\*[\w\s]*\)[\s(&]*(\w+)")
# A type that ends in a star, as in a macro's argument or body. No product ends so.
_POINTER_TYPE = re.compile(
    r"\*(?:\s|\b(?:const|volatile|restrict|__restrict)\b)*(?:[),]|__attribute__|\Z)"
)
_HIDES_A_CAST = re.compile(
    r"\btypedef\b[^;{]*\*|\bunion\b[^;{]*\{[^}]*\*|\bdiagnostic\b"
    r"""|\#\s*include\b(?!\s*[<"]pyopencl-)"""
)
_HIDES_CONST = re.compile(r"(?:\btypedef\b[^;{]*|^[ \t]*\#.*)\bconst\b", re.MULTILINE)
_GLOBAL, _CONST = re.compile(r"\b(?:__)?global\b"), re.compile(r"\bconst\b")
_HARMLESS = re.compile(r"\b(?:const|(?:__)?(?:constant|local|private))\b")

_TYPEDEF = re.compile(r"\btypedef\s+((?:unsigned\s+)?\w+)\s+(\w+)\s*;")
_MACRO_OR_STRUCT = re.compile(r"#\s*define\s+(\w+)|\}\s*(\w+)\s*;")
_INCLUDE = re.compile(r"#\s*include\b")


def _without_comments(source: str) -> str:
    spliced = re.sub(r"\\[ \t]*\n", "", re.sub(r"\r\n?", "\n", source))
    return _LITERAL_OR_COMMENT.sub(lambda match: match[1] or " ", spliced)


def typedefs(source: str) -> dict[str, str]:
    """Each alias with the type behind it, but for those that the preprocessor could change."""
    code = _without_comments(source)
    if _INCLUDE.search(code):
        return {}
    unsure = {macro or struct for macro, struct in _MACRO_OR_STRUCT.findall(code)}
    found: dict[str, str] = {}
    for written, alias in _TYPEDEF.findall(code):
        target = found.get(written, " ".join(written.split()))
        if written in unsure or found.setdefault(alias, target) != target:
            unsure.add(alias)
    return {alias: target for alias, target in found.items() if alias not in unsure}


def heeds_const(source: str, build_log: str) -> bool:
    """True if each cast to a writable pointer is of a name that is only ever declared as one.

    A compiler's own `-Wcast-qual` would be exact, but takes a second build and writes to stderr.
    """
    source = _without_comments(source)
    if "discards qualifiers" in build_log or _HIDES_A_CAST.search(source):
        return False
    declared = [(kind, name) for kind, name in _POINTER.findall(source) if _GLOBAL.search(kind)]
    writable = {name for _, name in declared} - {n for kind, n in declared if _CONST.search(kind)}
    if _HIDES_CONST.search(source):
        writable.clear()
    # In a macro, a name can stand for any other.
    if not all(_casts_only(set(), directive) for directive in _DIRECTIVE.findall(source)):
        return False
    return _casts_only(writable, source)


def _casts_only(writable: set[str], code: str) -> bool:
    casts = _POINTER_CAST.findall(code)
    are_harmless = all(_HARMLESS.search(kind) or operand in writable for kind, operand in casts)
    return are_harmless and not _POINTER_TYPE.search(_POINTER_CAST.sub("", code))


def is_tunable(source: str) -> bool:
    """Whether the text shows that no kernel in it can tell one local size from another.

    Comparing the outputs of trial runs would prove that only for the data at hand.
    """
    code = _without_comments(source)
    return "??/" not in source and not _SEES_ITS_GROUP.search(code) and not _keeps_state(code)


def _keeps_state(code: str) -> bool:
    """Whether the program may have variables of its own, which trial runs would change.

    The text decides, because NVIDIA's driver has them and reports their size as 0.
    """
    if _STATIC_VARIABLE.search(code):
        return True
    outermost, count = _DIRECTIVE.sub("", code), 1
    while count:
        outermost, count = _INNERMOST_BRACKETS.subn(_stand_in, outermost)
    pieces = re.sub(r"<call>\s*<block>", "<body>;", outermost).split(";")
    declarations = [each for each in pieces if "=" in each or not each.endswith("<body>")]
    return not all(_HARMLESS_DECLARATION.search(each) for each in declarations)


def _stand_in(brackets: re.Match[str]) -> str:
    return "<block>" if brackets[0].startswith("{") else "<call>"
