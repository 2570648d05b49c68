"""What the rules observe of their own process, and the limits that they put on it."""

import contextlib
import gc
import os
import re
import resource
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from allocator_core.system.host import PAGE


class Footprint(NamedTuple):
    mapped: int
    resident: int


def footprint() -> Footprint:
    mapped, resident = Path("/proc/self/statm").read_text().split()[:2]
    return Footprint(int(mapped) * PAGE, int(resident) * PAGE)


def needed_bytes() -> int:
    """What is resident, less what `MADV_FREE` has left for the kernel to take."""
    return _total("smaps", "Rss") - _total("smaps", "LazyFree")


def shared_bytes() -> int:
    """What is resident of memfds, /dev/shm and shared anonymous mappings."""
    return _total("status", "RssShmem")


def _total(file: str, field: str) -> int:
    text = Path("/proc/self", file).read_text(errors="replace")
    return sum(map(int, re.findall(rf"^{field}:\s+(\d+) kB", text, re.MULTILINE))) << 10


def open_descriptors() -> int:
    gc.collect()
    return len(os.listdir("/proc/self/fd"))


class Limit(NamedTuple):
    """A resource limit. It makes a request fail where a huge one could wake the OOM killer."""

    kind: int
    value: int

    def after_opening(self, descriptors: int) -> "Limit":
        """The limit that leaves as much room as this one did before."""
        return Limit(self.kind, self.value + descriptors * (self.kind == resource.RLIMIT_NOFILE))


def addresses_left(size: int) -> Limit:
    return Limit(resource.RLIMIT_AS, footprint().mapped + size)


def descriptors_left(count: int) -> Limit:
    # The limit is on a descriptor's number, and the numbers in use have gaps.
    unused = [os.open(os.devnull, os.O_RDONLY) for _ in range(count + 1)]
    for descriptor in unused:
        os.close(descriptor)
    return Limit(resource.RLIMIT_NOFILE, unused[-1])


def files_of_at_most(size: int) -> Limit:
    return Limit(resource.RLIMIT_FSIZE, size)


@contextlib.contextmanager
def under(*limits: Limit) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for kind, value in limits:
            soft, hard = resource.getrlimit(kind)
            if soft == resource.RLIM_INFINITY or value < soft:
                resource.setrlimit(kind, (value, hard))
                stack.callback(resource.setrlimit, kind, (soft, hard))
        yield
