"""How much memory the machine can give, so that a hopeless request never wakes the OOM killer."""

import contextlib
import functools
from pathlib import Path


@functools.cache
def total_memory() -> int:
    """Memory and swap, or this process's cgroup limit if that is lower."""
    limits = [_meminfo("MemTotal", "SwapTotal")]
    for limit_file in _cgroup_limit_files():
        # A file is absent where the controller is off, and says "max" where it sets no limit.
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(limit_file.read_text()))
    return min(limits)


def available_memory() -> int:
    return _meminfo("MemAvailable", "SwapFree")


def _meminfo(*names: str) -> int:
    lines = (line.partition(":") for line in Path("/proc/meminfo").read_text().splitlines())
    return sum(int(value.split()[0]) << 10 for name, _, value in lines if name in names)


def _cgroup_limit_files() -> list[Path]:
    files = []
    with contextlib.suppress(FileNotFoundError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers in ("", "memory"):
                name = "memory.limit_in_bytes" if controllers else "memory.max"
                folder = Path(group.lstrip("/"))
                root = Path("/sys/fs/cgroup", controllers)
                files += [root / level / name for level in (folder, *folder.parents)]
    return files
