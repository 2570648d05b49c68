"""Pluggable custom allocators for NumPy, OpenCL and other processes."""

import importlib
from typing import TYPE_CHECKING

from allocator_core.contract import Handle, ICustomAllocator, MemorySource
from allocator_core.errors import (
    AllocatorError,
    BackendUnavailableError,
    KernelError,
    MappingError,
    MemoryImportError,
    OutOfMemoryError,
    PluginError,
    RegionFreedError,
)

if TYPE_CHECKING:
    from allocator_core.discovery import hookimpl
    from allocator_core.registry import list_plugins, load_allocator
    from allocator_core.tensors.info import DataLayout, DataType, TensorInfo
    from allocator_core.tensors.planning import Plan, plan_offsets

# These names load on first use: each brings in a library that many programs never need.
_ON_DEMAND: dict[str, str] = {
    "DataLayout": ".tensors.info",
    "DataType": ".tensors.info",
    "Plan": ".tensors.planning",
    "TensorInfo": ".tensors.info",
    "hookimpl": ".discovery",
    "list_plugins": ".registry",
    "load_allocator": ".registry",
    "plan_offsets": ".tensors.planning",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _ON_DEMAND:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(_ON_DEMAND[name], __name__), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "AllocatorError",
    "BackendUnavailableError",
    "DataLayout",
    "DataType",
    "Handle",
    "ICustomAllocator",
    "KernelError",
    "MappingError",
    "MemoryImportError",
    "MemorySource",
    "OutOfMemoryError",
    "Plan",
    "PluginError",
    "RegionFreedError",
    "TensorInfo",
    "hookimpl",
    "list_plugins",
    "load_allocator",
    "plan_offsets",
]
