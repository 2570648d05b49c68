"""Shared memory of our own, and what the kernel can be made to forbid on a descriptor."""

import contextlib
import fcntl
import os
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from allocator_core.errors import OutOfMemoryError, format_bytes
from allocator_core.memory import host, machine
from allocator_core.memory.upstream import is_exhaustion

# Unlike a read-only descriptor, this holds against whoever reopens /proc/self/fd/N. Mappings that
# exist already stay writable.
_F_SEAL_FUTURE_WRITE = 16
_WORTH_CHECKING_BYTES = 16 << 20


@contextlib.contextmanager
def new_memfd(size: int, contents: NDArray[np.uint8] | None = None) -> Iterator[int]:
    """Pages that exist and can't be taken away. The descriptor closes with the block."""
    descriptor = -1
    try:
        try:
            if size > _WORTH_CHECKING_BYTES and size > machine.available_memory():
                raise MemoryError("the machine has too little memory available")
            descriptor = os.memfd_create("allocator-core", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
            if contents is None:
                os.posix_fallocate(descriptor, 0, size)
            else:
                # Writing spares the page faults and the zeroing that a mapping would cost.
                written = 0
                while written < size:
                    written += os.write(descriptor, contents[written:].data)
            fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
        except (OSError, MemoryError) as error:
            if not is_exhaustion(error):
                raise
            raise OutOfMemoryError(
                f"cannot make {format_bytes(size)} of shared memory ({error}). Free regions."
            ) from None
        yield descriptor
    finally:
        if descriptor >= 0:
            os.close(descriptor)


def forbid_shrinking(descriptor: int) -> bool:
    """Tell whether a receiver can now rely on the size."""
    if _seal(descriptor, fcntl.F_SEAL_SHRINK, fcntl.F_SEAL_SHRINK):
        return host.is_shared_memory(descriptor)
    return host.is_dma_buf(descriptor)


def forbid_writing(descriptor: int) -> bool:
    """Tell whether a receiver now has no way to write."""
    if host.is_dma_buf(descriptor):
        # A dma-buf has no seals, but it can't be reopened either.
        return fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
    return _seal(descriptor, _F_SEAL_FUTURE_WRITE, _F_SEAL_FUTURE_WRITE | fcntl.F_SEAL_WRITE)


def _seal(descriptor: int, seal: int, sufficient: int) -> bool:
    try:
        if not fcntl.fcntl(descriptor, fcntl.F_GET_SEALS) & sufficient:
            fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, seal)
    except OSError:
        return False
    return True
