"""Shared mappings of files that someone else made: finding the file, and where it holds data."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator

from allocator_core.system.address_space import Area, area_at, mapping_around

_IN_MEMORY = b"tmpfs", b"ramfs", b"hugetlbfs", b"devtmpfs"


def lies_on_disk(address: int) -> bool:
    with contextlib.suppress(OSError):
        area = area_at(address)
        return area is not None and area.inode != 0 and is_on_disk(area)
    return False


def is_on_disk(mapping: Area) -> bool:
    if mapping.major:
        return True
    # Btrfs, NFS and overlays have no device either. Memfds are on no listed filesystem.
    with open("/proc/self/mountinfo", "rb") as mounts:
        for mount in mounts:
            if mount.split()[2] == b"0:%d" % mapping.minor:
                return mount.partition(b" - ")[2].split()[0] not in _IN_MEMORY
    return False


@contextlib.contextmanager
def file_under(mapping: Area) -> Iterator[int | None]:
    """A descriptor with a position of its own, or None if there is no way to the file."""
    descriptor = None
    for path in _ways_to_file(mapping):
        with contextlib.suppress(OSError):
            status = os.stat(path)
            if stat.S_ISREG(status.st_mode) and status.st_ino == mapping.inode:
                descriptor = os.open(path, os.O_RDWR)
                break
    try:
        yield descriptor
    finally:
        if descriptor is not None:
            os.close(descriptor)


def _ways_to_file(mapping: Area) -> Iterator[str]:
    yield mapping.path
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if os.readlink(link := f"/proc/self/fd/{number}") == mapping.path:
                yield link
    piece = mapping_around(mapping.start)
    yield f"/proc/self/map_files/{piece.start:x}-{piece.stop:x}"  # Only for a privileged process.


def data_in(descriptor: int, start: int, stop: int) -> list[range]:
    """The parts of a range of a file that may hold other than zeros."""
    parts = []
    while start < stop:
        try:
            first = os.lseek(descriptor, start, os.SEEK_DATA)
        except OSError as error:
            if error.errno != errno.ENXIO:  # which says that only a hole is left
                raise
            break
        if first >= stop:
            break
        start = min(os.lseek(descriptor, first, os.SEEK_HOLE), stop)
        parts.append(range(first, start))
    return parts
