"""Drops the pages that were written in a copy-on-write mapping, so that it shows the file again."""

import ctypes
import functools
import os
import resource

import numpy as np

from allocator_core.system import host, memfd

# Of an entry in /proc/self/pagemap. A page is a private copy if it is there, and not the file's.
_PRESENT_OR_SWAPPED, _THE_FILES = 3 << 62, 1 << 61
# A look takes 5 µs a MiB, even where a few bytes were used. Dropping costs only what was used.
_MOST_BYTES_LOOKED_AT = 128 << 20


def drop_written_pages(memory: host.HostMemory) -> None:
    if memory.size > _MOST_BYTES_LOOKED_AT or not kernel_shows_writes() or _is_written(memory):
        # `mlockall` copies every page of such a mapping, and forbids dropping them.
        host.libc.munlock(memory.address, memory.size)
        host.drop_pages(memory.address, memory.size)


def _is_written(memory: host.HostMemory) -> bool:
    """True also where there is no telling."""
    length = 8 * -(-memory.size // host.PAGE)
    try:
        descriptor = os.open("/proc/self/pagemap", os.O_RDONLY)
        try:
            entries = os.pread(descriptor, length, memory.address // host.PAGE * 8)
        finally:
            os.close(descriptor)
    except OSError:
        return True
    flags = np.frombuffer(entries, np.uint64) & np.uint64(_PRESENT_OR_SWAPPED | _THE_FILES)
    return len(entries) < length or bool(
        ((flags != 0) & (flags & np.uint64(_THE_FILES) == 0)).any()
    )


@functools.cache
def kernel_shows_writes() -> bool:
    """Whether a first write counts as a fault and shows in the pagemap. A sandbox's may not."""
    descriptor = memfd.create_memfd(host.PAGE)
    try:
        memory = host.map_copy_on_write(descriptor, host.PAGE)
    finally:
        os.close(descriptor)
    try:
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        ctypes.memset(memory.address, 1, 1)
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt != before and _is_written(memory)
    finally:
        memory.close()
