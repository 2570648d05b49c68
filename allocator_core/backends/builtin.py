"""Registers the built-in backends, the way a third party would."""

from collections.abc import Callable
from typing import Any

from allocator_core.backends.base import Backend
from allocator_core.backends.host import HostBackend
from allocator_core.discovery import hookimpl


def _opencl(*arguments: Any, **options: Any) -> Backend:
    # Listing plugins mustn't import pyopencl.
    from allocator_core.backends.opencl.backend import OpenCLBackend

    return OpenCLBackend(*arguments, **options)


def _gles(*arguments: Any, **options: Any) -> Backend:
    from allocator_core.backends.gles.backend import GLESBackend

    return GLESBackend(*arguments, **options)


@hookimpl
def allocator_core_backends() -> dict[str, Callable[..., Backend]]:
    return {"host": HostBackend, "opencl": _opencl, "gles": _gles}
