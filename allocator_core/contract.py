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
    OpaqueFd = 16
    """A file descriptor for device memory that the host can't map, as CUDA and Vulkan export."""


class ICustomAllocator(abc.ABC):
    """Gets and returns raw memory. Pooling, limits and lifetimes are the backend's job.

    Calls to one instance are serialised and never re-entered, so it needs no lock. `free` and
    `purge` may come on a background thread. The three abstract methods are all that it needs.
    """

    capacity: int | None = None
    """The bytes that it can give in all. It replaces the machine's memory as the bound.

    A property or an instance attribute works too. It is read once, when a backend opens.
    """

    reusable: bool = True
    """`False` makes every region one `allocate` and one `free`, with no pooling between them.

    An allocator that wipes or counts needs that. It is read once, when a backend opens.
    """

    device_uuid: bytes | None = None
    """For `OpaqueFd` memory, its GPU's UUID, of 16 bytes. A backend on another GPU refuses it."""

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

    def purge(self, handle: Handle, offset: int, size: int) -> None:  # noqa: B027 - optional
        """Give up the pages of a free part of `handle`, which stays valid. Optional.

        The part is whole pages, and what it holds afterwards doesn't matter. An allocator that
        purges is asked for large, mostly untouched handles: 512 MiB or more, and less after a
        refusal. Without it, only whole handles go back. `can_purge` says when it counts.
        """


def can_purge(allocator: ICustomAllocator) -> bool:
    """Say whether a backend will call this allocator's `purge`.

    It does for `Malloc` memory, if `purge` is defined at or below the class that defines
    `allocate`: an inherited `purge` knows nothing of the handles of a subclass's own `allocate`.
    """
    if allocator.GetMemorySourceType() != MemorySource.Malloc:
        return False
    for ancestor in type(allocator).__mro__:
        if "purge" in vars(ancestor):
            return ancestor is not ICustomAllocator
        if "allocate" in vars(ancestor):
            break
    return False
