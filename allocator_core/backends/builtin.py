"""Registers the built-in backends, the way a third party would."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from allocator_core.discovery import hookimpl

if TYPE_CHECKING:
    from allocator_core.backends.base import Backend


# Looking up a plugin mustn't import NumPy or a driver.
def _host(*arguments: Any, **options: Any) -> Backend:
    from allocator_core.backends.host import HostBackend

    return HostBackend(*arguments, **options)


def _opencl(*arguments: Any, **options: Any) -> Backend:
    from allocator_core.backends.opencl.backend import OpenCLBackend

    return OpenCLBackend(*arguments, **options)


def _gles(*arguments: Any, **options: Any) -> Backend:
    from allocator_core.backends.gles.backend import GLESBackend

    return GLESBackend(*arguments, **options)


def _cuda(*arguments: Any, **options: Any) -> Backend:
    from allocator_core.backends.cuda_backend import CudaBackend

    return CudaBackend(*arguments, **options)


@hookimpl
def allocator_core_backends() -> dict[str, Callable[..., Backend]]:
    return {"host": _host, "opencl": _opencl, "gles": _gles, "cuda": _cuda}
