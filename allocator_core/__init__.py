"""Pluggable custom allocators for NumPy, OpenCL and other processes.

PYTEST_DONT_REWRITE: pytest would warn that this was imported first, as under `allocator-core run`.
"""

import importlib
import sys
from typing import TYPE_CHECKING

from allocator_core.contract import Handle, ICustomAllocator, MemorySource, can_purge
from allocator_core.errors import (
    AllocatorError,
    BackendUnavailableError,
    KernelError,
    MappingError,
    MemoryCorruptionError,
    MemoryImportError,
    OutOfMemoryError,
    PluginError,
    RegionFreedError,
    SharingError,
)

if sys.maxsize < 1 << 32:
    raise ImportError(
        "allocator-core needs a 64-bit Python, and this one is 32-bit. On a Raspberry Pi, install "
        "the 64-bit system: a 64-bit kernel alone is not enough."
    )
from allocator_core.system import providers, unwinder

if TYPE_CHECKING:
    from allocator_core.access.storage import Memory, Storage
    from allocator_core.backends.base import Backend
    from allocator_core.backends.opencl.context import ContextControl
    from allocator_core.backends.opening import open_backend
    from allocator_core.diagnostics.trace import Trace, load_trace
    from allocator_core.diagnostics.tracer import Tracer
    from allocator_core.discovery import hookimpl
    from allocator_core.interop.numpy_arrays import use_for_numpy
    from allocator_core.interop.opencl_arrays import pyopencl_allocator
    from allocator_core.ordering.timeline import Timeline
    from allocator_core.planning.planner import Plan, plan_offsets
    from allocator_core.regions.manager import TRACEMALLOC_DOMAIN
    from allocator_core.regions.region import MemoryRegion
    from allocator_core.registry import list_plugins, load_allocator
    from allocator_core.sharing.channel import Channel
    from allocator_core.sharing.transfer import receive, send
    from allocator_core.system.machine import require_memory
    from allocator_core.system.memfd import create_memfd
    from allocator_core.tensors.info import DataLayout, DataType, TensorInfo
    from allocator_core.tensors.tensor import Tensor

# At once, as the program may go on to start GStreamer or to import pyopencl itself.
unwinder.keep_to_one()

# Python looks for pickling's hooks on the class, and `debug=True` is an option of every backend.
providers.provide(
    pickling=f"{__name__}.sharing.pickling",
    guards=f"{__name__}.diagnostics.guards",
)

# These names load on first use: a plugin's module, for one, needs none of them but `hookimpl`.
_ON_DEMAND: dict[str, str] = {
    "Backend": ".backends.base",
    "Channel": ".sharing.channel",
    "ContextControl": ".backends.opencl.context",
    "DataLayout": ".tensors.info",
    "DataType": ".tensors.info",
    "Memory": ".access.storage",
    "MemoryRegion": ".regions.region",
    "Plan": ".planning.planner",
    "Storage": ".access.storage",
    "TRACEMALLOC_DOMAIN": ".regions.manager",
    "Tensor": ".tensors.tensor",
    "TensorInfo": ".tensors.info",
    "Timeline": ".ordering.timeline",
    "Trace": ".diagnostics.trace",
    "Tracer": ".diagnostics.tracer",
    "create_memfd": ".system.memfd",
    "hookimpl": ".discovery",
    "list_plugins": ".registry",
    "load_allocator": ".registry",
    "load_trace": ".diagnostics.trace",
    "open_backend": ".backends.opening",
    "plan_offsets": ".planning.planner",
    "pyopencl_allocator": ".interop.opencl_arrays",
    "receive": ".sharing.transfer",
    "require_memory": ".system.machine",
    "send": ".sharing.transfer",
    "use_for_numpy": ".interop.numpy_arrays",
}
_WITHOUT_NUMPY = "hookimpl", "list_plugins", "load_allocator", "require_memory"

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _ON_DEMAND:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if name not in _WITHOUT_NUMPY:
            # Waits if another thread is importing it. Starting on `numpy.typing` would fail both.
            importlib.import_module("numpy")
        value = globals()[name] = getattr(importlib.import_module(_ON_DEMAND[name], __name__), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "TRACEMALLOC_DOMAIN",
    "AllocatorError",
    "Backend",
    "BackendUnavailableError",
    "Channel",
    "ContextControl",
    "DataLayout",
    "DataType",
    "Handle",
    "ICustomAllocator",
    "KernelError",
    "MappingError",
    "Memory",
    "MemoryCorruptionError",
    "MemoryImportError",
    "MemoryRegion",
    "MemorySource",
    "OutOfMemoryError",
    "Plan",
    "PluginError",
    "RegionFreedError",
    "SharingError",
    "Storage",
    "Tensor",
    "TensorInfo",
    "Timeline",
    "Trace",
    "Tracer",
    "can_purge",
    "create_memfd",
    "hookimpl",
    "list_plugins",
    "load_allocator",
    "load_trace",
    "open_backend",
    "plan_offsets",
    "pyopencl_allocator",
    "receive",
    "require_memory",
    "send",
    "use_for_numpy",
]
