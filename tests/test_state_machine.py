"""Random programs against a model of every word of memory and of the plugin's books.

CAMPAIGN_EXAMPLES=2000 runs it long, on new random programs.
"""

import dataclasses
import gc
import os
import random

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import allocator_core as ac
from support import kernel

UNKNOWN = -1
picks = st.integers(0, 1000)
values = st.integers(0, 1000)
has_regions = precondition(lambda self: self.handles)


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


@dataclasses.dataclass(eq=False)
class Handle:
    """A region, and what its words should be. `words` is a slice of `whole`."""

    region: ac.MemoryRegion
    whole: np.ndarray
    start: int
    words: np.ndarray
    mode: str | None = None
    array: np.ndarray | None = None

    def overlaps(self, other):
        ends = self.start + len(self.words), other.start + len(other.words)
        return self.whole is other.whole and max(self.start, other.start) < min(ends)


def assert_matches(actual, expected):
    known = expected != UNKNOWN
    assert (actual[known] == expected[known]).all()


class Program(RuleBasedStateMachine):
    def __init__(self, open_backend):
        super().__init__()
        self.open_backend = open_backend
        self.handles, self.stale_views, self.buffers, self.exports = [], [], [], []
        self.backend = None

    @initialize(seed=picks, limit=st.sampled_from([None, 300_000]), pool=st.booleans())
    def start(self, seed, limit, pool):
        self.options = {"limit": limit, "pool": pool or seed % 3 > 0}
        self.seed = seed
        self.open()

    def open(self):
        donor = self.open_backend()
        self.plugin = Flaky(donor.allocator, self.seed)
        shared = {"queue": donor.queue} if donor.name == "opencl" else {}
        self.backend = self.open_backend(self.plugin, **shared, **self.options)
        self.fill, self.add = kernel(self.backend, "fill"), kernel(self.backend, "add")
        self.other_queue = None

    def pick(self, number):
        return self.handles[number % len(self.handles)]

    def conflicts(self, handle, writes=True):
        return any(
            o.mode and o.overlaps(handle) and (writes or o.mode != "r") for o in self.handles
        )

    @rule(
        words=st.sampled_from([0, 1, 33, 256, 1024, 5000, 20_000]),
        align=st.sampled_from([0, 0, 512, 8192]),
    )
    def allocate(self, words, align):
        try:
            region = self.backend.allocate(4 * words, align)
        except (ac.OutOfMemoryError, InterruptedError):
            return
        whole = np.full(words, UNKNOWN, np.int64)
        self.handles.append(Handle(region, whole, 0, whole))

    @has_regions
    @rule(
        number=picks,
        start=st.sampled_from([0, 1, 32, 128, 1024]),
        words=st.sampled_from([1, 32, 200]),
    )
    def subregion(self, number, start, words):
        parent = self.pick(number)
        if start + words <= len(parent.words):
            region = parent.region.subregion(4 * start, 4 * words)
            part = parent.words[start : start + words]
            self.handles.append(Handle(region, parent.whole, parent.start + start, part))

    @has_regions
    @rule(
        number=picks,
        mode=st.sampled_from(["r", "rw", "discard"]),
        value=values,
        blocking=st.booleans(),
        stay=st.sampled_from([False, False, True]),
    )
    def map(self, number, mode, value, blocking, stay):
        handle = self.pick(number)
        if handle.mode or self.conflicts(handle, mode != "r"):
            with pytest.raises(ac.MappingError):
                handle.region.map(mode)
            return
        handle.array = handle.region.map(mode, blocking).array.view(np.uint32)
        handle.mode = mode
        if mode != "discard":
            assert_matches(handle.array, handle.words)
        if mode != "r":
            written = slice(None, None, 1 if mode == "discard" else 2)
            handle.array[written] = handle.words[written] = value
        if not stay:
            self.unmap(number)

    @has_regions
    @rule(number=picks)
    def unmap(self, number):
        handle = self.pick(number)
        if handle.mode:
            assert_matches(handle.array, handle.words)
        handle.region.unmap()
        handle.mode = handle.array = None

    @has_regions
    @rule(source=picks, output=picks, value=values, copy=st.booleans())
    def launch(self, source, output, value, copy):
        source, output = self.pick(source), self.pick(output)
        if not copy or (source.overlaps(output) and source is not output):
            source = None
        count = min(len(each.words) for each in (source, output) if each)
        regions = [each.region for each in (source, output) if each]
        launch = self.add if source else self.fill
        if any(self.conflicts(each) for each in (source, output) if each):
            with pytest.raises(ac.MappingError):
                launch(count, *regions, value)
            return
        try:
            launch(count, *regions, value)
        except (ac.OutOfMemoryError, InterruptedError):  # Staging needs memory too.
            return
        inputs = source.words[:count] if source else np.zeros(count, np.int64)
        output.words[:count] = np.where(inputs == UNKNOWN, UNKNOWN, inputs + value)

    @precondition(lambda self: self.handles and self.backend.name == "opencl")
    @rule(number=picks, value=values, other=st.booleans(), keep=st.booleans())
    def own_command(self, number, value, other, keep):
        import pyopencl as cl

        handle, queue = self.pick(number), self.backend.queue
        misaligned = 4 * handle.start % self.backend.view_alignment
        if self.conflicts(handle) or misaligned or not len(handle.words):
            return
        if other:
            queue = self.other_queue = self.other_queue or cl.CommandQueue(queue.context)
        # Ordering two queues of its own on one region is the caller's job.
        if any(whole is handle.whole and earlier != queue for whole, earlier, _ in self.buffers):
            self.backend.finish()
        buffer = handle.region.cl_buffer(queue)
        cl.enqueue_fill_buffer(queue, buffer, np.uint32(value), 0, buffer.size)
        handle.words[:] = value
        self.buffers.append((handle.whole, queue, buffer if keep else None))

    @has_regions
    @rule(number=picks)
    def export_and_free(self, number):
        handle = self.pick(number)
        alone = sum(other.whole is handle.whole for other in self.handles) == 1
        if (
            alone
            and handle.words is handle.whole
            and handle.region.source == ac.MemorySource.DmaBuf
        ):
            self.unmap(number)
            self.exports.append((os.dup(handle.region.fileno()), handle.words))
            self.let_go(number, explicit=True, keep_view=False)

    @has_regions
    @rule(number=picks, explicit=st.booleans(), keep_view=st.booleans())
    def let_go(self, number, explicit, keep_view):
        handle = self.pick(number)
        self.handles.remove(handle)
        if explicit:
            handle.region.free()
        alone = not any(other.whole is handle.whole for other in self.handles)
        if keep_view and explicit and alone and handle.mode in ("rw", "discard"):
            self.stale_views.append(handle.array)

    @rule()
    def scribble_on_stale_views(self):
        for view in self.stale_views:
            view[:] = 0xDEAD

    @rule(action=st.sampled_from(["trim", "finish", "stats", "collect", "drop holders"]))
    def housekeeping(self, action):
        if action == "collect":
            gc.collect(0)
        elif action == "drop holders":
            self.stale_views.clear()
            self.buffers = [(whole, queue, None) for whole, queue, _ in self.buffers]
        else:
            getattr(self.backend, action)()

    @rule(chance=st.integers(0, 3))
    def close_and_reopen(self, chance):
        if chance == 3:
            self.teardown()
            self.open()

    @invariant()
    def books_agree(self):
        self.backend._pool.check()
        assert self.backend._pool.reserved_bytes == sum(size for _, size in self.plugin.live)
        for descriptor, words in self.exports:
            exported = np.frombuffer(os.pread(descriptor, 1 << 20, 0).ljust(4, b"\0"), np.uint32)
            assert_matches(exported[: len(words)], words)
            assert not exported[len(words) :].any()

    def teardown(self):
        if self.backend is None:
            return
        for number in range(len(self.handles)):
            self.unmap(number)
        for number in range(len(self.handles)):
            self.map(number, "r", 0, blocking=True, stay=False)
        self.backend.close()
        self.scribble_on_stale_views()
        self.stale_views.clear()
        self.buffers.clear()
        self.handles.clear()
        while self.exports:
            os.close(self.exports.pop()[0])
        self.backend.close()
        assert (self.plugin.live, self.plugin.faults) == ([], [])


def test_random_programs_keep_every_promise(open_backend, setup):
    examples = int(os.environ.get("CAMPAIGN_EXAMPLES", "0"))
    run_state_machine_as_test(
        lambda: Program(lambda *arguments, **options: open_backend(setup, *arguments, **options)),
        settings=settings(
            max_examples=examples or 15,
            stateful_step_count=60,
            derandomize=not examples,
            deadline=None,
            database=None,
            suppress_health_check=list(HealthCheck),
        ),
    )
