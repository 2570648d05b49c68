"""Shared memory of our own, and what the kernel can be made to forbid on a descriptor."""

import contextlib
import fcntl
import os
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from allocator_core.errors import OutOfMemoryError, format_bytes
from allocator_core.pool.upstream import is_exhaustion
from allocator_core.sharing.sockets import Descriptor
from allocator_core.system import host, memfd


@contextlib.contextmanager
def new_memfd(size: int, contents: NDArray[np.uint8] | None = None) -> Iterator[int]:
    """Pages that exist and can't be taken away. The descriptor closes with the block."""
    try:
        descriptor = memfd.create_memfd(size, None if contents is None else contents.data)
    except (OSError, MemoryError) as error:
        if not is_exhaustion(error):
            raise
        raise OutOfMemoryError(
            f"cannot make {format_bytes(size)} of shared memory ({error}). Free regions."
        ) from None
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def sparse_memfd(size: int) -> Descriptor:
    """A page of it takes memory only once it is used."""
    descriptor = Descriptor(memfd.empty_memfd())
    os.ftruncate(descriptor.fileno(), size)
    fcntl.fcntl(descriptor, memfd.F_ADD_SEALS, memfd.SEAL_SHRINK | memfd.SEAL_GROW)
    return descriptor


def forbid_shrinking(descriptor: int) -> bool:
    """Tell whether a receiver can now rely on the size."""
    if _seal(descriptor, memfd.SEAL_SHRINK, memfd.SEAL_SHRINK):
        return host.is_shared_memory(descriptor)
    return host.is_dma_buf(descriptor)


def forbid_writing(descriptor: int) -> bool:
    """Tell whether a receiver now has no way to write."""
    if host.is_dma_buf(descriptor):
        # A dma-buf has no seals, but it can't be reopened either.
        return fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
    return _seal(descriptor, memfd.SEAL_FUTURE_WRITE, memfd.SEAL_FUTURE_WRITE | memfd.SEAL_WRITE)


def _seal(descriptor: int, seal: int, sufficient: int) -> bool:
    try:
        if not fcntl.fcntl(descriptor, memfd.F_GET_SEALS) & sufficient:
            fcntl.fcntl(descriptor, memfd.F_ADD_SEALS, seal)
    except OSError:
        return False
    return True
