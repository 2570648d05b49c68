"""Which local sizes a kernel may be given, and which are worth a try."""

import itertools
import math
import re

import pyopencl as cl

Size = tuple[int, ...]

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
_RAPID_TOTALS = (32, 128, 256, 512)


def is_tunable(source: str) -> bool:
    """Whether the text shows that no kernel in it can tell one local size from another.

    Comparing the outputs of trial runs would prove that only for the data at hand.
    """
    spliced = re.sub(r"\\[ \t]*\n", "", re.sub(r"\r\n?", "\n", source))
    code = _LITERAL_OR_COMMENT.sub(lambda match: match[1] or " ", spliced)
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


def fits(group: Size, kernel: cl.Kernel, device: cl.Device) -> bool:
    most: int = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device)
    axes = zip(group, device.max_work_item_sizes, strict=False)
    return math.prod(group) <= most and all(count <= bound for count, bound in axes)


def candidates(level: str, items: Size, kernel: cl.Kernel, device: cl.Device) -> list[Size]:
    """Local sizes that divide `items`. Each level's include those of the level below."""
    divisors = [
        [count for count in range(1, min(length, bound) + 1) if length % count == 0]
        for length, bound in zip(items, device.max_work_item_sizes, strict=False)
    ]
    groups = [group for group in itertools.product(*divisors) if fits(group, kernel, device)]
    if level == "exhaustive":
        return groups
    shapes = [(total, total) for total in _RAPID_TOTALS]
    if level == "normal":
        shapes += [(16 << power, width) for power in range(7) for width in (4, 16, 64, 1024)]
    return list(dict.fromkeys(_nearest(groups, total, width) for total, width in shapes))


def _nearest(groups: list[Size], total: int, width: int) -> Size:
    """The group nearest to `total` work items, and then to `width` of them on the first axis."""
    return min(
        groups, key=lambda g: (abs(math.log(math.prod(g) / total)), abs(math.log(g[0] / width)))
    )
