"""Random programs against a model of every word of memory and of the plugin's books.

CAMPAIGN_EXAMPLES=2000 runs it long, on new random programs.
"""

import copy
import dataclasses
import gc
import mmap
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
from support import kernel, placed, sealed_memfd

UNKNOWN = -1
OWNED_WORDS = 2048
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
    read_only: bool = False
    shared: bool = False

    def overlaps(self, other):
        ends = self.start + len(self.words), other.start + len(other.words)
        return self.whole is other.whole and max(self.start, other.start) < min(ends)


@dataclasses.dataclass(eq=False)
class Owner:
    """Someone else's memory, and what its words should be."""

    words: np.ndarray
    array: np.ndarray | None = None
    descriptor: int | None = None
    buffer: object = None


def assert_matches(actual, expected):
    known = expected != UNKNOWN
    assert (actual[known] == expected[known]).all()


class Program(RuleBasedStateMachine):
    def __init__(self, open_backend):
        super().__init__()
        self.open_backend = open_backend
        self.handles, self.stale_views, self.buffers, self.exports = [], [], [], []
        self.owners = []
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
        if donor.allocator_name == "GLBuffers":
            # These belong to one context, so the faults go into the backend's own allocator.
            self.backend = self.open_backend(**self.options)
            own = self.backend.allocator
            self.plugin.real = copy.copy(own)
            own.allocate, own.free = self.plugin.allocate, self.plugin.free
        else:
            self.backend = self.open_backend(self.plugin, **shared, **self.options)
        donor.close()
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
            changes = {"start": parent.start + start, "words": part, "mode": None, "array": None}
            self.handles.append(dataclasses.replace(parent, region=region, **changes))

    @rule(kind=st.sampled_from(["aligned", "misaligned", "heap", "descriptor", "cl_mem"]))
    def make_foreign_memory(self, kind):
        owner = Owner(np.zeros(OWNED_WORDS, np.int64))
        if kind == "descriptor":
            with sealed_memfd(owner.words) as descriptor:
                owner.descriptor = os.dup(descriptor)
            owner.array = np.frombuffer(mmap.mmap(owner.descriptor, 0), np.uint32)
        elif kind == "cl_mem" and self.backend.name == "opencl":
            import pyopencl as cl

            zeros = np.zeros(OWNED_WORDS, np.uint32)
            owner.buffer = cl.Buffer(self.backend.context, cl.mem_flags.COPY_HOST_PTR, 0, zeros)
        elif kind == "heap":
            owner.array = np.zeros(OWNED_WORDS, np.uint32)
        else:
            owner.array = placed(OWNED_WORDS, 4 * (kind == "misaligned"))
        self.owners.append(owner)
        self.import_memory(-1, "own", 0, OWNED_WORDS // 2)

    @precondition(lambda self: self.owners)
    @rule(
        number=picks,
        name=st.sampled_from(["own", "own", "array", "address", "read-only"]),
        start=st.sampled_from([0, 1, 32, 512, 1024]),
        words=st.sampled_from([1, 200, 1024]),
    )
    def import_memory(self, number, name, start, words):
        owner = self.owners[number % len(self.owners)]
        read_only = False
        if owner.buffer is not None:
            memory = (owner.buffer,)
        elif name == "own" and owner.descriptor is not None:
            memory = owner.descriptor, ac.MemorySource.DmaBuf
        elif name == "address":
            memory = owner.array.ctypes.data, ac.MemorySource.Malloc
        else:
            read_only = name == "read-only"
            memory = (owner.array.data.toreadonly() if read_only else owner.array,)
        region = self.backend.import_memory(*memory, offset=4 * start, size=4 * words)
        assert region.read_only == read_only
        part, shared = owner.words[start : start + words], owner.buffer is None
        self.handles.append(Handle(region, owner.words, start, part, None, None, read_only, shared))

    @precondition(lambda self: self.owners)
    @rule(number=picks, value=values)
    def owner_reads_and_writes(self, number, value):
        owner = self.owners[number % len(self.owners)]
        if any(handle.mode and handle.whole is owner.words for handle in self.handles):
            return
        self.backend.finish()
        array = owner.array
        if owner.buffer is not None:
            import pyopencl as cl

            array = np.empty(OWNED_WORDS, np.uint32)
            cl.enqueue_copy(self.backend.queue, array, owner.buffer)
        assert_matches(array, owner.words)
        array[::3] = owner.words[::3] = value
        if owner.buffer is not None:
            cl.enqueue_copy(self.backend.queue, owner.buffer, array)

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
        forbidden = handle.read_only and mode != "r"
        if handle.mode or forbidden or self.conflicts(handle, mode != "r"):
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
    @rule(source=picks, output=picks, value=values, adds=st.booleans())
    def launch(self, source, output, value, adds):
        source, output = self.pick(source), self.pick(output)
        if not adds or (source.overlaps(output) and source is not output):
            source = None
        count = min(len(each.words) for each in (source, output) if each)
        regions = [each.region for each in (source, output) if each]
        launch = self.add if source else self.fill
        if output.read_only or any(self.conflicts(each) for each in (source, output) if each):
            with pytest.raises((ac.MappingError, ValueError), match=r"mapped|read-only"):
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
        if handle.shared:
            misaligned = not handle.region.zero_copy
        if self.conflicts(handle) or misaligned or handle.read_only or not len(handle.words):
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
            if not handle.region.zero_copy:
                self.drop_buffers()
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
        alone = alone and not handle.region.imported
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
            self.drop_buffers()
        else:
            getattr(self.backend, action)()

    def drop_buffers(self):
        self.buffers = [(whole, queue, None) for whole, queue, _ in self.buffers]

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
        for number in range(len(self.owners)):
            self.owner_reads_and_writes(number, 0)
        self.backend.close()
        self.scribble_on_stale_views()
        self.stale_views.clear()
        self.buffers.clear()
        self.handles.clear()
        while self.owners:
            if (descriptor := self.owners.pop().descriptor) is not None:
                os.close(descriptor)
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
