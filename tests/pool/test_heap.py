"""Purged pages stay gone, huge pages stay where they pay, and holes cost no time."""

import ctypes
import mmap
import random
import re
import time
from pathlib import Path

import numpy as np
import pytest

import allocator_core as ac
from allocator_core.system.host import HUGE_PAGE, PAGE
from allocator_core_aligned_malloc import AlignedMallocAllocator
from support import KIB, MIB, Ledger, flagged_mappings

MADV_COLLAPSE = 25
libc = ctypes.CDLL(None)
libc.madvise.argtypes = ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int
libc.mincore.argtypes = ctypes.c_size_t, ctypes.c_size_t, ctypes.c_char_p
SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")
needs_huge_pages = pytest.mark.skipif(
    HUGE_PAGE != 2 * MIB or not SETTING.exists() or "[never]" in SETTING.read_text(),
    reason="no transparent huge pages of 2 MiB",
)


class Recorded(AlignedMallocAllocator):
    def __init__(self, **options):
        super().__init__(**options)
        self.ranges = []

    def allocate(self, size, alignment):
        address = super().allocate(size, alignment)
        self.ranges.append(range(address, address + size))
        return address

    def free(self, handle):
        self.ranges = [each for each in self.ranges if each.start != handle]
        super().free(handle)

    def purge(self, handle, offset, size):
        super().purge(handle, offset, size)


class ThirdParty(ac.ICustomAllocator):
    """Asks for huge pages on all of its memory, as `always` does for any plugin."""

    def __init__(self, is_shared=False):
        self.ranges, self.is_shared = [], is_shared

    def allocate(self, size, alignment):
        pages = mmap.mmap(-1, size, flags=mmap.MAP_SHARED if self.is_shared else mmap.MAP_PRIVATE)
        pages.madvise(mmap.MADV_HUGEPAGE)
        address = np.frombuffer(pages, np.uint8).ctypes.data
        self.ranges.append(range(address, address + size))
        return pages

    def purge(self, handle, offset, size):
        handle.madvise(mmap.MADV_REMOVE if self.is_shared else mmap.MADV_DONTNEED, offset, size)

    def free(self, handle):
        address = np.frombuffer(handle, np.uint8).ctypes.data
        self.ranges = [each for each in self.ranges if each.start != address]
        handle.close()

    def GetMemorySourceType(self):
        return ac.MemorySource.Malloc


def kernel_figures(plugin, name):
    """One figure of smaps, in bytes, for each mapping of the plugin's memory."""
    pattern = rf"(?ms)^([0-9a-f]+)-([0-9a-f]+) .*?^{name}: +(\d+) kB"
    return [
        int(size) * KIB
        for start, stop, size in re.findall(pattern, Path("/proc/self/smaps").read_text())
        if any(int(start, 16) < each.stop and each.start < int(stop, 16) for each in plugin.ranges)
    ]


def resident_bytes(plugin):
    """Not from smaps, where a small slab's mapping merges with any that lies beside it."""
    total = 0
    for each in plugin.ranges:
        states = ctypes.create_string_buffer(-(-len(each) // PAGE))
        assert libc.mincore(each.start, len(each), states) == 0
        total += PAGE * np.count_nonzero(np.frombuffer(states, np.uint8) & 1)
    return total


def collapse_as_khugepaged_would(plugin):
    for each in plugin.ranges:
        for address in each[-each.start % HUGE_PAGE : -HUGE_PAGE : HUGE_PAGE]:
            libc.madvise(address, HUGE_PAGE, MADV_COLLAPSE)


@needs_huge_pages
@pytest.mark.parametrize("make", [Recorded, ThirdParty, lambda: ThirdParty(is_shared=True)])
@pytest.mark.guest
def test_resident_memory_stays_within_reserved_memory(open_backend, make):
    backend = open_backend("host", plugin := make(), cache_seconds=None)
    rng, kept = random.Random(0), []
    with ac.use_for_numpy(backend):
        for _ in range(3):
            kept += [np.ones(rng.randint(70, 900) * KIB, np.uint8) for _ in range(80)][::8]
            backend.trim()
        kept.append(np.ones(9 * MIB, np.uint8))
    collapse_as_khugepaged_would(plugin)
    assert 0 < resident_bytes(plugin) <= backend.stats().reserved_bytes + 2 * MIB
    assert all(each.all() for each in kept)


@needs_huge_pages
@pytest.mark.parametrize("size", [300 * KIB, 40 * MIB])
@pytest.mark.parametrize("huge_pages", [True, False])
def test_memory_in_use_gets_huge_pages_if_the_plugin_does(open_backend, size, huge_pages):
    if not huge_pages and "[always]" in SETTING.read_text():
        pytest.skip("all memory gets them")
    backend = open_backend("host", plugin := Recorded(huge_pages=huge_pages))
    _regions = [backend.allocate(size) for _ in range(80 * MIB // size)]
    eligible = sum(
        len(addresses)
        for addresses, flags in flagged_mappings()
        if "hg" in flags and addresses.start in plugin.ranges[0]
    )
    assert eligible >= 60 * MIB if huge_pages else eligible == 0


@needs_huge_pages
def test_scattered_purges_take_few_mappings(open_backend):
    backend = open_backend("host", plugin := Recorded(), cache_seconds=None)
    backend.allocate(2 << 30)
    regions = [backend.allocate(4 * MIB) for _ in range(500)]
    del regions[::2]
    backend.trim()
    regions += [backend.allocate(2 * MIB + PAGE) for _ in range(250)]
    assert len(kernel_figures(plugin, "Rss")) <= 260 * len(plugin.ranges)


@pytest.mark.parametrize(
    ("holes", "later"), [((8, 4800), (4800, 7200)), ((8200, 8256), (8384, 8448))]
)
@pytest.mark.parametrize("plugin", [lambda: None, Ledger])
def test_growth_among_many_holes_takes_linear_time(open_backend, plugin, holes, later):
    def seconds_each(count):
        rng, backend = random.Random(0), open_backend("host", plugin(), cache_seconds=None)
        regions = [backend.allocate(rng.randint(*holes)) for _ in range(count)]
        del regions[::2]
        sizes, started = [rng.randint(*later) for _ in range(count // 4)], time.thread_time()
        regions += map(backend.allocate, sizes)
        return (time.thread_time() - started) / count

    assert seconds_each(64_000) < 5 * seconds_each(4000)
