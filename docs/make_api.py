"""Writes api.md from the package's docstrings. `make docs` runs it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

PAGE = Path(__file__).with_name("api.md")
INTRODUCTION = """\
Generated from the docstrings by `make docs`. Import names from `allocator_core`, but the
conformance suites from `allocator_core.testing`, `AllocatorPlugin` from
`allocator_core.interop.dask`, and `open_session` and `run` from
`allocator_core.interop.onnxruntime`. The names for [PyTorch](pytorch.md) and
[GStreamer](gstreamer.md) are on their own pages. Returned types, such as `Stats`, need no import.\
"""
# Users import these from their own modules.
SEPARATE = [
    "interop.dask.AllocatorPlugin",
    "interop.onnxruntime.session.open_session",
    "interop.onnxruntime.binding.run",
    "testing.suite.AllocatorConformance",
    "testing.suite.BackendConformance",
]
# Users get these from a call and never import them.
RETURNED = [
    "backends.base.Stats",
    "backends.gles.backend.GLBuffer",
    "backends.gles.backend.GLESBackend",
    "backends.opencl.backend.OpenCLBackend",
    "backends.opencl.profiling.Timing",
    "diagnostics.recording.Copy",
    "diagnostics.recording.CopyTotal",
    "diagnostics.recording.LiveRegion",
    "diagnostics.recording.Usage",
    "diagnostics.call_site.Site",
    "system.host.HostMemory",
    "regions.pins.Mapping",
    "registry.PluginRecord",
    "sharing.channel.ends.Reader",
    "sharing.channel.ends.Writer",
    "sharing.channel.frames.Frame",
    "tensors.group.MemoryGroup",
]
# The other classes come only from the package's own calls, so their constructors aren't shown.
CONSTRUCTED = {
    *("AllocatorPlugin", "Backend", "ContextControl", "GLESBackend", "OpenCLBackend"),
    *("Storage", "Tensor", "TensorInfo", "Tracer"),
}
# Other modules of the package use these, which is why they have no underscore.
INTERNAL = {
    "AllocatorConformance": "conformance_runner pytest_generate_tests test_rule",
    "BackendConformance": "conformance_runner pytest_generate_tests test_rule",
    "AllocatorPlugin": "name setup teardown",
    "Backend": "export_cl_buffer export_gl_buffer inspect_buffer",
    "ContextControl": "runtime",
    "Memory": "give_back release",
    "MemoryRegion": "allocation block imported is_freed lease manager maps require_live start",
    "Storage": "access acquire faults_on_write hand_back native outlives_memory private_pages",
    "Trace": "causes rows_at sites tables",
}
# What these define is shown on their public subclass.
HIDDEN_BASES = ("RegionSource", "Importer", "Progress", "Recording")
# Of these classes, everything else is internal.
ONLY = {
    "HostMemory": "array",
    "Mapping": "array",
    "Timeline": "enqueue_marker is_done survives_fork take_prerequisites wait_for",
}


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
    if name in CONSTRUCTED:
        return name + signature(item["__init__"]).replace("()", "")
    return name + signature(item) if item.is_function else name


def members(name: str, item: Any) -> Iterator[tuple[str, Any]]:
    """Those for users. What a class inherits or merely overrides is on its public base's entry."""
    bases = [base for base in item.mro() if base.name not in HIDDEN_BASES]
    in_bases = {member_name for base in bases for member_name in base.all_members}
    shown = ONLY[name].split() if name in ONLY else item.all_members
    for member_name in sorted(set(shown) - set(INTERNAL.get(name, "").split())):
        member = item.all_members[member_name]
        is_on_base = member_name in in_bases and (member.inherited or not member.docstring)
        if not member_name.startswith("_") and not is_on_base:
            yield member_name, member


def section(name: str, item: Any) -> Iterator[str]:
    if not item.docstring:
        raise ValueError(f"{name} needs a docstring")
    yield f"## `{heading(name, item)}`"
    yield item.docstring.value
    if not item.is_class:
        return
    kinds = " ".join([*map(str, item.bases), *item.labels])
    is_record = any(kind in kinds for kind in ("NamedTuple", "dataclass", "enum."))
    for member_name, member in members(name, item):
        if member.docstring:
            text = member.docstring.value.replace("\n", "\n  ").replace("\n  \n", "\n\n")
            yield f"- **`{heading(member_name, member)}`**: {text}"
        elif is_record and member.is_attribute:
            yield f"- **`{member_name}`**"
        elif name != "TensorInfo" or member_name not in item["__init__"].parameters:
            raise ValueError(f"{name}.{member_name} needs a docstring, or a place in INTERNAL")


def render() -> str:
    package = griffe.load("allocator_core", search_paths=[PAGE.parents[1]], allow_inspection=False)
    items = {str(name): package[str(name)] for name in package.exports or ()}
    items |= {path.rpartition(".")[2]: package[path] for path in SEPARATE + RETURNED}
    parts = ["# API reference", INTRODUCTION]
    for name in sorted(items, key=str.lower):
        parts += section(name, items[name])
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
