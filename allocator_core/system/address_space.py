"""Asks the kernel what lies at an address of this process."""

from __future__ import annotations

import contextlib
import fcntl
import os
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from allocator_core.errors import MemoryImportError, format_bytes
from allocator_core.system.host import HostMemory, is_past_end_of_file

MAPS = "/proc/self/maps"
_PROCMAP_QUERY = 0xC0686611
# The kernel's `struct procmap_query`: its size, flags and an address in, and an `Area` out.
_QUESTION, _ANSWER = struct.Struct("=3Q80x"), struct.Struct("=24x3Q8x2Q2I24x")
_READABLE, _WRITABLE, _SHARED = 1, 2, 8


class Area(NamedTuple):
    """One mapping."""

    start: int
    stop: int
    flags: int
    offset: int
    inode: int
    major: int
    minor: int
    path: str = ""
    """Only from `shared_mappings`. It ends in " (deleted)" once the file has no name."""


def survey(start: int, size: int) -> tuple[Any, bool]:
    """A range's place, and whether some of it is read-only. Raises unless all is readable.

    The place is None unless a file lies under the range. Then it is the file and the offset in it,
    the file being None unless the range shares one run of its pages.
    """
    reached, read_only, place = start, False, None
    while reached < start + size:
        area = area_at(reached)
        if area is None or not area.flags & _READABLE:
            raise unreadable(start, size, reached)
        read_only = read_only or not area.flags & _WRITABLE
        here: Any = (None, 0) if area.inode else None
        if area.inode and area.flags & _SHARED:
            file = os.makedev(area.major, area.minor), area.inode
            here = file, area.offset + start - area.start
        place = here if reached == start or here == place else (None, 0)
        reached = area.stop
    if place is not None and is_past_end_of_file(start + size - 1):
        raise cut_short(start, size)
    return place, read_only


def writable_bytes(start: int) -> int:
    """How many bytes from `start` on are mapped for reading and writing, with no gap."""
    reached = start
    while (area := area_at(reached)) is not None and area.flags & _WRITABLE:
        reached = area.stop
    return reached - start


def area_at(address: int) -> Area | None:
    """Linux 6.11 answers for one address. Before that, the whole list has to be read."""
    question = _QUESTION.pack(_QUESTION.size, 0, address)
    with open(MAPS, "rb", buffering=0) as maps, contextlib.suppress(OSError):
        return Area(*_ANSWER.unpack(fcntl.ioctl(maps, _PROCMAP_QUERY, question)))
    area = next((area for area in _areas() if area.stop > address), None)
    return area if area is not None and area.start <= address else None


def _areas() -> Iterator[Area]:
    with open(MAPS, "rb") as lines:
        for line in lines:
            bounds, access, offset, device, inode, *name = line.rstrip(b"\n").split(maxsplit=5)
            start, stop = (int(bound, 16) for bound in bounds.split(b"-"))
            major, minor = (int(number, 16) for number in device.split(b":"))
            flags = (
                _READABLE * (b"r" in access)
                | _WRITABLE * (b"w" in access)
                | _SHARED * (b"s" in access)
            )
            path = os.fsdecode(b"".join(name))
            yield Area(start, stop, flags, int(offset, 16), int(inode), major, minor, path)


def mapping_around(address: int) -> range:
    """The addresses of the mapping that holds this one. Empty where that can't be told."""
    try:
        area = area_at(address)
    except OSError:
        return range(0)
    return range(0) if area is None else range(area.start, area.stop)


def shared_mappings() -> list[Area]:
    """The mappings whose pages a fork doesn't copy, each whole though advice has split it."""
    found: list[Area] = []
    for area in (area for area in _areas() if area.flags & _SHARED):
        if found and area == _continuation(found[-1], area.stop):
            found[-1] = found[-1]._replace(stop=area.stop)
        else:
            found.append(area)
    return found


def _continuation(area: Area, stop: int) -> Area:
    return area._replace(start=area.stop, stop=stop, offset=area.offset + area.stop - area.start)


class MappedFile(HostMemory):
    """A caller's mapping of a file, which anyone may have truncated since its last use."""

    bracketed = True

    def begin_access(self, mode: str) -> None:
        if is_past_end_of_file(self.address + self.size - 1):
            raise cut_short(self.address, self.size)

    begin_commands = begin_access


def name_at(address: int) -> str:
    """The name of the file that is mapped at an address, or else nothing."""
    area = area_at(address)
    if area is None:
        return ""
    try:
        return os.readlink(f"/proc/self/map_files/{area.start:x}-{area.stop:x}")
    except OSError:
        return ""


def cut_short(start: int, size: int) -> MemoryImportError:
    return MemoryImportError(
        f"cannot use {format_bytes(size)} at {start:#x}: the file that is mapped there is too "
        "short, as when it has been truncated or saved anew. Map it again."
    )


def unreadable(start: int, size: int, reached: int) -> MemoryImportError:
    return MemoryImportError(
        f"cannot import {format_bytes(size)} at {start:#x}: "
        f"this process has no readable memory at {reached:#x}."
    )
