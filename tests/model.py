"""What test_state_machine.py expects of memory and of a plugin."""

import copy
import ctypes
import dataclasses
import random

import numpy as np

import allocator_core as ac
from support import MIB, kernel

UNKNOWN = -1


class Flaky(ac.ICustomAllocator):
    """A real allocator that fails at random, and checks how it is called."""

    def __init__(self, real, seed):
        self.real, self.rng, self.live, self.faults = real, random.Random(seed), [], []

    def allocate(self, size, alignment):
        luck = self.rng.random()
        if luck < 0.2:
            raise MemoryError if luck < 0.15 else InterruptedError
        self.live.append((self.real.allocate(size, alignment), size))
        return self.live[-1][0]

    def free(self, handle):
        entries = [entry for entry in self.live if entry[0] is handle]
        if len(entries) != 1:
            self.faults.append(handle)
            return
        self.live = [entry for entry in self.live if entry is not entries[0]]
        self.real.free(handle)

    def GetMemorySourceType(self):
        return self.real.GetMemorySourceType()


class Scribbler(Flaky):
    """Purged pages may hold anything afterwards."""

    capacity = 16 * MIB

    def purge(self, handle, offset, size):
        if any(live is handle and offset + size <= length for live, length in self.live):
            ctypes.memset(handle + offset, 0xDB, size)
        else:
            self.faults.append(handle)


class Side:
    """A backend on a flaky plugin. Two of them stand for two processes."""

    def __init__(self, open_backend, seed, purges=False, **options):
        donor = open_backend()
        self.purges = purges and donor.allocator_name == "aligned_malloc"
        self.plugin = (Scribbler if self.purges else Flaky)(donor.allocator, seed)
        shared = {"queue": donor.queue} if donor.name == "opencl" else {}
        if donor.allocator_name == "GLBuffers":
            # These belong to one context, so the faults go into the backend's own allocator.
            self.backend = open_backend(**options)
            own = self.backend.allocator
            self.plugin.real = copy.copy(own)
            own.allocate, own.free = self.plugin.allocate, self.plugin.free
        else:
            self.backend = open_backend(self.plugin, **shared, **options)
        donor.close()
        self.fill, self.add = kernel(self.backend, "fill"), kernel(self.backend, "add")

    def check_books(self):
        with self.backend._manager.timeline.lock:  # which keeps the background thread out
            self.backend._pool.check()
            reserved, given = self.backend._pool.reserved_bytes, sum(n for _, n in self.plugin.live)
        assert reserved <= given if self.purges else reserved == given

    def check_all_is_freed(self):
        self.backend.close()
        assert (self.plugin.live, self.plugin.faults) == ([], [])


@dataclasses.dataclass(eq=False)
class Whole:
    """One piece of memory, and what its words should be."""

    words: np.ndarray
    shared: bool = False  # with its owner, or by its descriptor
    sent: bool = False
    sealed: bool = False  # against writing by whoever receives it from now on


@dataclasses.dataclass(eq=False)
class Handle:
    """A region on `count` words of a whole."""

    side: Side
    region: ac.MemoryRegion
    whole: Whole
    start: int
    count: int
    read_only: bool = False
    mode: str | None = None
    array: np.ndarray | None = None
    step: int = 1  # between the words of a view

    @property
    def words(self):
        return self.whole.words[self.start : self.start + self.count : self.step]

    @property
    def has_descriptor(self):
        is_whole = self.count == len(self.whole.words)
        return is_whole and self.region.source == ac.MemorySource.DmaBuf

    def overlaps(self, other):
        """As far as one backend can know."""
        ends = self.start + self.count, other.start + other.count
        same = self.whole is other.whole and self.side is other.side
        return same and max(self.start, other.start) < min(ends)


@dataclasses.dataclass(eq=False)
class Owner:
    """Someone else's memory."""

    whole: Whole
    array: np.ndarray | None = None
    descriptor: int | None = None
    buffer: object = None


def assert_matches(actual, expected):
    known = expected != UNKNOWN
    assert (actual[known] == expected[known]).all()
