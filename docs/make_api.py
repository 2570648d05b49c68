"""Writes api.md from the package's docstrings. `make docs` runs it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

PAGE = Path(__file__).with_name("api.md")
# Users get these from a call and never import them.
RETURNED = [
    "backends.base.Stats",
    "backends.gles.backend.GLESBackend",
    "backends.opencl.backend.OpenCLBackend",
    "memory.mapping.Mapping",
    "registry.PluginRecord",
    "tensors.group.MemoryGroup",
]


def signature(function: Any) -> str:
    parts = []
    for parameter in function.parameters:
        stars = {"var_positional": "*", "var_keyword": "**"}.get(parameter.kind.name, "")
        if parameter.kind.name == "keyword_only" and not any(p.startswith("*") for p in parts):
            parts.append("*")
        if parameter.name not in ("self", "cls"):
            default = "" if stars or parameter.default is None else f"={parameter.default}"
            parts.append(f"{stars}{parameter.name}{default}")
    return f"({', '.join(parts)})"


def heading(name: str, item: Any) -> str:
    if item.is_class and "__init__" in item.members:
        return name + signature(item["__init__"]).replace("()", "")
    return name + signature(item) if item.is_function else name


def section(name: str, item: Any) -> Iterator[str]:
    yield f"## `{heading(name, item)}`"
    if item.docstring:
        yield item.docstring.value
    if not item.is_class:
        return
    kinds = " ".join([*map(str, item.bases), *item.labels])
    is_record = any(kind in kinds for kind in ("NamedTuple", "dataclass", "enum."))
    for member_name, member in sorted(item.all_members.items()):
        # What a class inherits from a public one is on that one's entry.
        inherited = member.inherited and member.final_target.parent.name != "RegionSource"
        if member_name.startswith("_") or inherited or (member.inherited and name != "Backend"):
            continue
        if member.docstring:
            text = member.docstring.value.replace("\n", "\n  ").replace("\n  \n", "\n\n")
            yield f"- **`{heading(member_name, member)}`**: {text}"
        elif is_record and member.is_attribute:
            yield f"- **`{heading(member_name, member)}`**"


def render() -> str:
    package = griffe.load("allocator_core", search_paths=[PAGE.parents[1]], allow_inspection=False)
    items = {str(name): package[str(name)] for name in package.exports or ()}
    items |= {path.rpartition(".")[2]: package[path] for path in RETURNED}
    parts = ["# API reference", "Generated from the docstrings by `make docs`."]
    for name in sorted(items, key=str.lower):
        parts += section(name, items[name])
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
