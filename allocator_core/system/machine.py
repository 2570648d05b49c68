"""How much memory the machine can give, so that a hopeless request never wakes the OOM killer."""

import contextlib
import functools
import mmap
import os
from typing import NamedTuple

from allocator_core.errors import format_bytes
from allocator_core.system.arguments import byte_count

_MEMINFO = "/proc/meminfo"
_HUGE_PAGE_SIZE = "/sys/kernel/mm/transparent_hugepage/hpage_pmd_size"
_CGROUPS = "/sys/fs/cgroup"
_MEMBERSHIP = "/proc/self/cgroup"
# The limit, the usage, and the prefix of the figures in memory.stat that include subgroups.
_VERSION_1 = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"
_VERSION_2 = "memory.max", "memory.current", ""
# A look is slow, so each one vouches for this much more than it was asked about.
_MARGIN_BYTES = 16 << 20
_unchecked_bytes = 0


class _Cgroup(NamedTuple):
    limit: int
    usage_file: str
    prefix: str

    def room(self) -> int:
        """What it can still give. The kernel drops cached files before it kills anything."""
        lines = _read(os.path.dirname(self.usage_file), "memory.stat").splitlines()
        cache_names = f"{self.prefix}active_file", f"{self.prefix}inactive_file"
        cached = sum(int(value) for name, value in map(str.split, lines) if name in cache_names)
        return self.limit - int(_read(self.usage_file)) + cached


@functools.cache
def total_memory() -> int:
    """Memory and swap, or this process's cgroup limit if that is lower."""
    return min([_meminfo("MemTotal", "SwapTotal"), *(group.limit for group in _limited_cgroups())])


def huge_page_size() -> int:
    """A transparent huge page: 2 MiB over 4 KiB pages, 32 MiB over 16 KiB, 512 MiB over 64 KiB."""
    try:
        return int(_read(_HUGE_PAGE_SIZE))
    except OSError:
        # A sandbox may hide the file. One page of 8-byte table entries maps this much.
        return mmap.PAGESIZE // 8 * mmap.PAGESIZE


def require_memory(size: int, *, pinned: bool = False) -> None:
    """Raise `MemoryError` unless the machine and this process's cgroups have `size` bytes to spare.

    Call it before asking for pages that are all reserved at once, where the kernel would wake the
    OOM killer rather than refuse. Swap is no room for `pinned` pages, such as a dma-buf's.
    """
    global _unchecked_bytes
    size = byte_count(size, "size")
    unchecked = _unchecked_bytes = _unchecked_bytes + size  # Another thread may reset the global.
    if pinned or unchecked >= _MARGIN_BYTES:
        available = available_memory(pinned)
        if size + _MARGIN_BYTES > available:
            raise MemoryError(
                f"the machine has too little memory available: {format_bytes(max(available, 0))}, "
                f"for {format_bytes(size)} and a margin of {format_bytes(_MARGIN_BYTES)}"
            )
        _unchecked_bytes = 0


def available_memory(pinned: bool = False) -> int:
    amounts = [_meminfo("MemAvailable") if pinned else _meminfo("MemAvailable", "SwapFree")]
    for group in _limited_cgroups():
        # A sandbox may show the limit alone.
        with contextlib.suppress(FileNotFoundError):
            amounts.append(group.room())
    return min(amounts)


def _read(*path: str) -> str:
    # Not through pathlib, whose import every process under `allocator-core run` would pay for.
    with open(os.path.join(*path)) as file:
        return file.read()


def _meminfo(*names: str) -> int:
    text = _read(_MEMINFO)
    return sum(int(text.partition(f"{name}:")[2].partition("kB")[0] or 0) for name in names) << 10


@functools.cache
def _limited_cgroups() -> list[_Cgroup]:
    """This process's cgroup and those above it, where they allow less than the machine has."""
    groups = []
    for line in _read(_MEMBERSHIP).splitlines() if os.path.exists(_MEMBERSHIP) else ():
        _, controllers, path = line.split(":", 2)
        if controllers in ("", "memory"):
            limit, usage, prefix = _VERSION_1 if controllers else _VERSION_2
            levels = [level for level in path.split("/") if level]
            for depth in range(len(levels), -1, -1):
                folder = os.path.join(_CGROUPS, controllers, *levels[:depth])
                # The file is absent where the controller is off, and says "max" for no limit.
                with contextlib.suppress(OSError, ValueError):
                    groups.append(_Cgroup(int(_read(folder, limit)), f"{folder}/{usage}", prefix))
    return [group for group in groups if group.limit < _meminfo("MemTotal", "SwapTotal")]
