"""How much memory the machine can give, so that a hopeless request never wakes the OOM killer."""

import collections
import contextlib
import mmap
import os
from collections.abc import Iterator

from allocator_core.errors import format_bytes
from allocator_core.system.arguments import byte_count

_MEMINFO = "/proc/meminfo"
_HUGE_PAGE_SIZE = "/sys/kernel/mm/transparent_hugepage/hpage_pmd_size"
_CGROUPS = "/sys/fs/cgroup"
_MEMBERSHIP = "/proc/self/cgroup"
_NO_LIMIT = 1 << 62
# A look is slow, so each one vouches for this much more than it was asked about.
_MARGIN_BYTES = 16 << 20
_unchecked_bytes = 0


def total_memory() -> int:
    """Memory and swap, as far as this process's cgroups allow them now."""
    figures = _meminfo()
    groups = list(_cgroups())
    memory = min([figures["MemTotal"], *(group.limit for group in groups)])
    if not figures["SwapTotal"]:
        return memory
    return memory + min([figures["SwapTotal"], *(group.swap_limit() for group in groups)])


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
    figures = _meminfo()
    memory, swap = figures["MemAvailable"], 0 if pinned else figures["SwapFree"]
    for group in _cgroups():
        if group.limit < figures["MemTotal"]:
            memory = min(memory, group.room(figures["SReclaimable"]))
        if swap:
            swap = min(swap, max(0, group.swap_limit() - group.swap_usage()))
    return memory + swap


class _Cgroup:
    """One level of the hierarchy, as it is now. A container's limits change while it runs."""

    def __init__(self, folder: str, is_version_1: bool) -> None:
        self._folder, self._is_version_1 = folder, is_version_1
        self.limit = self._number("limit_in_bytes" if is_version_1 else "max", _NO_LIMIT)

    def _number(self, name: str, default: int = 0) -> int:
        """A file is absent where its controller is off or hidden, and says "max" for no limit."""
        try:
            return int(_read(self._folder, f"memory.{name}"))
        except (OSError, ValueError):
            return default

    def room(self, reclaimable_on_machine: int) -> int:
        """The kernel drops cached files, dentries and inodes before it kills anything."""
        stat: dict[str, int] = collections.Counter()
        with contextlib.suppress(OSError):
            lines = map(str.split, _read(self._folder, "memory.stat").splitlines())
            stat.update({name: int(value) for name, value in lines})
        if not self._is_version_1:
            cached = stat["active_file"] + stat["inactive_file"] + stat["slab_reclaimable"]
            return self.limit - self._number("current") + cached
        # Version 1 doesn't say how much of a group's kernel memory can be reclaimed.
        kernel = min(self._number("kmem.usage_in_bytes"), reclaimable_on_machine)
        cached = stat["total_active_file"] + stat["total_inactive_file"] + kernel
        return self.limit - self._number("usage_in_bytes") + cached

    def swap_limit(self) -> int:
        if not self._is_version_1:
            return self._number("swap.max", _NO_LIMIT)
        with_memory = self._number("memsw.limit_in_bytes", _NO_LIMIT)
        return with_memory - self.limit if with_memory < _NO_LIMIT else _NO_LIMIT

    def swap_usage(self) -> int:
        if not self._is_version_1:
            return self._number("swap.current")
        return max(0, self._number("memsw.usage_in_bytes") - self._number("usage_in_bytes"))


def _read(*path: str) -> str:
    # Not through pathlib, whose import every process under `allocator-core run` would pay for.
    with open(os.path.join(*path)) as file:
        return file.read()


def _meminfo() -> dict[str, int]:
    """In bytes, and 0 for what a sandbox leaves out."""
    lines = map(str.split, _read(_MEMINFO).splitlines())
    return collections.Counter(
        {words[0].rstrip(":"): int(words[1]) << 10 for words in lines if words}
    )


def _cgroups() -> Iterator[_Cgroup]:
    """This process's cgroup, and those above it."""
    for line in _read(_MEMBERSHIP).splitlines() if os.path.exists(_MEMBERSHIP) else ():
        _, controllers, path = line.split(":", 2)
        if controllers in ("", "memory"):
            levels = [level for level in path.split("/") if level]
            for depth in range(len(levels), -1, -1):
                yield _Cgroup(
                    os.path.join(_CGROUPS, controllers, *levels[:depth]), bool(controllers)
                )
