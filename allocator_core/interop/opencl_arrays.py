"""Makes `pyopencl.array` allocate from a backend."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pyopencl as cl

    from allocator_core.backends.base import Backend


def pyopencl_allocator(
    backend: Backend, queue: cl.CommandQueue | None = None
) -> Callable[[int], cl.Buffer]:
    """A callable for pyopencl's `allocator=`. Its arrays are safe on every queue."""
    from allocator_core.backends.opencl.backend import OpenCLBackend

    if not isinstance(backend, OpenCLBackend):
        raise TypeError(f"pyopencl needs a backend from open_backend('opencl'), not {backend!r}")
    if queue is not None:
        backend.add_queue(queue)
    return backend._array_allocator()
