"""What a plugin author implements."""

import abc
import enum
from typing import Any, TypeAlias

Handle: TypeAlias = Any
"""What `allocate` returns. Its kind follows from the allocator's `MemorySource`."""


class MemorySource(enum.IntFlag):
    """The kind of memory behind a handle, with Arm NN's names and values."""

    Undefined = 0
    """Never valid."""
    Malloc = 1
    """An address (`int`), or any writable contiguous buffer object."""
    DmaBuf = 2
    """A file descriptor (`int`) that can be mapped shared: a dma-buf or a memfd."""
    DmaBufProtected = 4
    """A file descriptor whose memory the host may never map."""
    Gralloc = 8
    """A `pyopencl.Buffer` of the backend's context."""


class ICustomAllocator(abc.ABC):
    """Gets and returns raw memory. Pooling, limits and lifetimes are the backend's job.

    Calls to one instance are serialised and never re-entered, so it needs no lock.
    """

    @abc.abstractmethod
    def allocate(self, size: int, alignment: int) -> Handle:
        """Return a handle to at least `size` bytes, where `size` is 1 or more.

        `alignment` is a power of two up to a page, or 0 for the allocator's choice. Report
        exhaustion with `MemoryError`, ENOMEM, ENOSPC, EMFILE or an OpenCL allocation failure.
        """

    @abc.abstractmethod
    def free(self, handle: Handle) -> None:
        """Take back the very object that `allocate` returned, once nothing uses its memory."""

    @abc.abstractmethod
    def GetMemorySourceType(self) -> MemorySource:
        """Say which one kind of handle `allocate` returns."""
