"""Memfds and their seals.

Python has both only if it was built against a recent C library, and conda's builds are not.
"""

import fcntl
import os

from allocator_core.system import host, machine

F_ADD_SEALS, F_GET_SEALS = 1033, 1034
SEAL_SHRINK, SEAL_GROW, SEAL_WRITE = 2, 4, 8
# Unlike a read-only descriptor, this holds against whoever reopens /proc/self/fd/N. Mappings that
# exist already stay writable.
SEAL_FUTURE_WRITE = 16

_CLOEXEC_AND_ALLOW_SEALING = 1 | 2
# A container may hide either.
_UDMABUF_PATHS = "/dev/udmabuf", "/sys/class/misc/udmabuf"


def create_memfd(
    size: int, contents: memoryview | None = None, *, huge_pages: bool | None = None
) -> int:
    """A descriptor of `size` bytes of shared memory, for the caller to close.

    Its pages are reserved and its size is sealed, so it can be imported and no access gets SIGBUS.
    It holds zeros, or starts with the bytes of `contents`. Huge pages make large ones quicker, but
    some kernels' udmabuf shows a device the wrong part of one. So unless `huge_pages` is given,
    they are asked for only where the kernel has no udmabuf.
    """
    machine.require_memory(size)
    descriptor = empty_memfd()
    try:
        if huge_pages or (huge_pages is None and size >= host.HUGE_PAGE and not _has_udmabuf()):
            host.give_huge_pages(descriptor, size)
        written = 0
        if contents is not None and (view := memoryview(contents)).nbytes:
            data = view.cast("B")[:size]
            # Writing spares the page faults that a mapping would cost.
            while written < len(data):
                written += os.write(descriptor, data[written:])
        if written < size:
            os.posix_fallocate(descriptor, 0, size)
        # Further seals stay possible: the owner may forbid writing before it shares the memory.
        fcntl.fcntl(descriptor, F_ADD_SEALS, SEAL_SHRINK | SEAL_GROW)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def _has_udmabuf() -> bool:
    return any(map(os.path.exists, _UDMABUF_PATHS))


def empty_memfd() -> int:
    return host.checked(host.libc.memfd_create(b"allocator-core", _CLOEXEC_AND_ALLOW_SEALING))
