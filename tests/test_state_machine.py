"""Random programs against a model of every word of memory and of the plugins' books.

CAMPAIGN_EXAMPLES=2000 runs it long, on new random programs.
"""

import contextlib
import dataclasses
import functools
import gc
import mmap
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import seed as seeded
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
from model import UNKNOWN, Handle, Owner, Side, Whole, assert_matches
from support import placed, sealed_memfd

pytestmark = pytest.mark.profiles
OWNED_WORDS = 2048
picks = st.integers(0, 1000)
values = st.integers(0, 1000)
has_regions = precondition(lambda self: self.handles)


def open_memfds():
    links = []
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            links.append(os.readlink(f"/proc/self/fd/{name}"))
    return sum("memfd:allocator-core" in link for link in links)


class Program(RuleBasedStateMachine):
    """`main` is the backend under test, and `peer` is the host at the other end of a socket."""

    def __init__(self, open_backend, on_dma_bufs=False):
        super().__init__()
        self.open_backend, self.on_dma_bufs = open_backend, on_dma_bufs
        self.handles, self.stale_views, self.buffers, self.exports = [], [], [], []
        self.owners, self.in_flight, self.views = [], [], []
        self.backend = None

    @initialize(seed=picks, limit=st.sampled_from([None, 300_000]), pool=st.booleans())
    def start(self, seed, limit, pool):
        self.options = {"limit": limit, "pool": pool or seed % 3 > 0}
        self.options |= {"purges": seed % 4 != 1, "cache_seconds": 2 if seed % 2 else 0.002}
        self.seed = seed
        self.open()

    def open(self):
        gc.collect()
        self.memfds = open_memfds()
        self.main = Side(self.open_backend, self.seed, **self.options)
        self.backend, self.other_queue = self.main.backend, None
        self.open_peer()
        self.sending_end, self.receiving_end = socket.socketpair()

    def open_peer(self):
        self.peer = Side(lambda allocator="memfd": ac.open_backend("host", allocator), self.seed)

    def pick(self, number):
        return self.handles[number % len(self.handles)]

    def conflicts(self, handle, writes=True):
        return any(
            o.mode and o.overlaps(handle) and (writes or o.mode != "r") for o in self.handles
        )

    def races(self, handle, writes=True):
        """Whether the host is in the way of a command."""
        views = [view for view in self.views if writes or not view.read_only]
        return self.conflicts(handle, writes) or any(map(handle.overlaps, views))

    def may_race(self, handle):
        """A GPU driver's map lasts until the last map or view that overlaps it has ended."""
        import pyopencl as cl

        if self.backend.name != "opencl" or self.backend.device.type & cl.device_type.CPU:
            return False
        others = [other for other in self.handles if other.mode] + self.views
        return any(other.whole is handle.whole for other in others)

    def is_mapped(self, whole):
        mapped = [handle for handle in self.handles if handle.mode] + self.views
        return any(handle.whole is whole for handle in mapped)

    def is_alone(self, handle):
        others = [other.whole for other in self.handles + self.views if other is not handle]
        return handle.whole not in others + self.in_flight

    def take_turn(self, handle):
        """Two sides take turns on what they share by their own arrangement, and this is it."""
        if handle.whole.sent:
            other_side = self.peer if handle.side is self.main else self.main
            for number, other in enumerate(self.handles):
                if other.whole is handle.whole and other.side is other_side:
                    self.unmap(number)
            self.views = [v for v in self.views if (v.whole, v.side) != (handle.whole, other_side)]
            if self.on_dma_bufs and other_side is self.main:
                self.end_own_commands(handle.whole)
            other_side.backend.finish()

    def end_own_commands(self, whole):
        """A dma-buf stays acquired for those until its buffer is dropped and it is mapped."""
        self.drop_buffers()
        for other in self.handles:
            if other.whole is whole and other.side is self.main:
                with other.region.subregion(0, 0).map("r"):
                    pass
        self.backend.trim()

    @rule(
        words=st.sampled_from([0, 1, 33, 256, 1024, 5000, 20_000]),
        align=st.sampled_from([0, 0, 512, 8192]),
        at_peer=st.sampled_from([False, False, False, True]),
    )
    def allocate(self, words, align, at_peer):
        side = self.peer if at_peer else self.main
        try:
            region = side.backend.allocate(4 * words, align)
        except (ac.OutOfMemoryError, InterruptedError):
            return
        self.handles.append(Handle(side, region, Whole(np.full(words, UNKNOWN)), 0, words))

    @has_regions
    @rule(
        number=picks,
        start=st.sampled_from([0, 1, 32, 128, 1024]),
        words=st.sampled_from([1, 32, 200]),
    )
    def subregion(self, number, start, words):
        parent = self.pick(number)
        if start + words <= parent.count:
            region = parent.region.subregion(4 * start, 4 * words)
            changes = {"start": parent.start + start, "count": words, "mode": None, "array": None}
            self.handles.append(dataclasses.replace(parent, region=region, **changes))

    @has_regions
    @rule(number=picks, width=st.sampled_from([1, 8, 32]), first=st.integers(-4, 4), rows=picks)
    def slice_and_reshape(self, number, width, first, rows):
        parent = self.pick(number)
        count = parent.count - parent.count % width
        key = slice(first, first + rows)
        chosen = np.arange(count).reshape(-1, width)[key].ravel()
        if chosen.size:
            tensor = ac.Tensor(ac.TensorInfo(4 * parent.count, np.uint8), parent.region)
            region = tensor.view(np.uint32)[:count].reshape(-1, width)[key].reshape(-1).region
            place = {"start": parent.start + int(chosen[0]), "count": chosen.size}
            self.handles.append(
                dataclasses.replace(parent, region=region, mode=None, array=None, **place)
            )

    @has_regions
    @rule(
        number=picks,
        view_of=st.sampled_from([np.asarray, np.from_dlpack]),
        key=st.sampled_from([np.s_[:], np.s_[:], np.s_[:40], np.s_[20::3]]),
        value=st.none() | values,
        stay=st.booleans(),
    )
    def view(self, number, view_of, key, value, stay):
        handle = self.pick(number)
        chosen = range(handle.start, handle.start + handle.count)[key]
        if not chosen:
            return
        self.take_turn(handle)
        array = view_of(ac.Tensor(ac.TensorInfo(handle.count, np.uint32), handle.region)[key])
        place = {"start": chosen[0], "count": chosen[-1] + 1 - chosen[0], "step": chosen.step}
        view = dataclasses.replace(handle, region=None, mode=None, array=array, **place)
        assert_matches(array, view.words)
        if handle.read_only and view_of is np.from_dlpack:
            if not self.is_mapped(handle.whole):  # The region's live arrays share their pages.
                array[:] = 0xDEAD  # which nobody else may see
            return
        assert array.flags.writeable != handle.read_only
        self.views.append(view)
        self.use_view(-1, value, stay)

    @precondition(lambda self: self.views)
    @rule(number=picks, value=st.none() | values, stay=st.booleans())
    def use_view(self, number, value, stay):
        view = self.views[number % len(self.views)]
        assert_matches(view.array, view.words)
        if value is not None and not view.read_only:
            view.array[::2] = view.words[::2] = value
        if not stay:
            self.views.remove(view)

    @has_regions
    @rule(number=picks, value=values, writes=st.booleans())
    def view_between_kernels(self, number, value, writes):
        self.launch(number, number, value, adds=False)
        self.view(number, np.asarray, np.s_[:], value + 1 if writes else None, stay=False)
        self.write_and_read_everywhere(number, value, by_kernel=True)

    @rule(kind=st.sampled_from(["aligned", "misaligned", "heap", "descriptor", "cl_mem"]))
    def make_foreign_memory(self, kind):
        owner = Owner(Whole(np.zeros(OWNED_WORDS, np.int64)))
        if kind == "descriptor":
            with sealed_memfd(owner.whole.words) as descriptor:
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
        owner.whole.shared = owner.buffer is None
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
        if name == "address" and owner.buffer is None:
            read_only = region.read_only  # as it is under a map or view of a read-only import
        assert region.read_only == read_only
        self.handles.append(Handle(self.main, region, owner.whole, start, words, read_only))

    @precondition(lambda self: self.owners)
    @rule(number=picks, value=values)
    def owner_reads_and_writes(self, number, value):
        owner = self.owners[number % len(self.owners)]
        if self.is_mapped(owner.whole):
            return
        self.backend.finish()
        array = owner.array
        if owner.buffer is not None:
            import pyopencl as cl

            array = np.empty(OWNED_WORDS, np.uint32)
            cl.enqueue_copy(self.backend.queue, array, owner.buffer)
        assert_matches(array, owner.whole.words)
        array[::3] = owner.whole.words[::3] = value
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
        is_taken = handle.mode and (handle.mode, mode) != ("r", "r")
        if is_taken or forbidden or self.conflicts(handle, mode != "r"):
            with pytest.raises(ac.MappingError):
                handle.region.map(mode)
            return
        self.take_turn(handle)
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
        if (
            not adds
            or source.side is not output.side
            or (source.overlaps(output) and source is not output)
        ):
            source = None
        count = min(each.count for each in (source, output) if each)
        if output.read_only and not count and output.side.backend.name == "host":
            return  # There it is the write that is refused, and an empty launch makes none.
        regions = [each.region for each in (source, output) if each]
        launch = output.side.add if source else output.side.fill
        source_is_const = source and (source.read_only or source.side.backend.name != "host")
        if (
            output.read_only
            or self.races(output)
            or (source and self.races(source, writes=not source_is_const))
        ):
            with pytest.raises((ac.MappingError, ValueError), match=r"mapped|read-only"):
                launch(count, *regions, value)
            return
        for each in filter(None, (source, output)):
            self.take_turn(each)
        try:
            launch(count, *regions, value)
        except (ac.OutOfMemoryError, InterruptedError):  # Staging needs memory too.
            return
        except ac.MappingError:
            assert self.may_race(output) or (source and self.may_race(source))
            return
        inputs = source.words[:count] if source else np.zeros(count, np.int64)
        output.words[:count] = np.where(inputs == UNKNOWN, UNKNOWN, inputs + value)

    @precondition(lambda self: self.handles and self.backend.name == "opencl")
    @rule(number=picks, value=values, other=st.booleans(), keep=st.booleans())
    def own_command(self, number, value, other, keep):
        import pyopencl as cl

        handle, queue = self.pick(number), self.backend.queue
        misaligned = 4 * handle.start % self.backend.view_alignment
        if handle.whole.shared:
            misaligned = not handle.region.zero_copy
        if self.races(handle) or misaligned or handle.read_only or not handle.count:
            return
        if handle.side is not self.main or self.may_race(handle):
            return
        self.take_turn(handle)
        if other:
            queue = self.other_queue = self.other_queue or cl.CommandQueue(queue.context)
        # Ordering two queues of its own on one region is the caller's job.
        if any(whole is handle.whole and earlier != queue for whole, earlier, _ in self.buffers):
            self.backend.finish()
        try:
            buffer = handle.region.cl_buffer(queue)
        except ac.MappingError as error:
            if "takes this buffer whole" not in str(error) or not self.is_mapped(handle.whole):
                raise
            return
        cl.enqueue_fill_buffer(queue, buffer, np.uint32(value), 0, buffer.size)
        handle.words[:] = value
        self.buffers.append((handle.whole, queue, buffer if keep else None))

    @has_regions
    @rule(number=picks)
    def export_and_free(self, number):
        handle = self.pick(number)
        if self.is_alone(handle) and handle.has_descriptor:
            if not handle.region.zero_copy:
                self.drop_buffers()
            self.unmap(number)
            if handle.whole.sent:  # `fileno` waits only the first time
                self.backend.finish()
            self.exports.append((os.dup(handle.region.fileno()), handle.words))
            self.let_go(number, explicit=True, keep_view=False)

    @has_regions
    @rule(
        number=picks,
        as_tensor=st.booleans(),
        read_only=st.sampled_from([False, False, True]),
        at_once=st.booleans(),
    )
    def send(self, number, as_tensor, read_only, at_once):
        handle = self.pick(number)
        item = handle.region
        read_only = read_only and not self.on_dma_bufs  # which can't be sealed
        if as_tensor:
            item = ac.Tensor(ac.TensorInfo((handle.count,), np.uint32), item)
        if self.conflicts(handle, writes=False):
            with pytest.raises(ac.MappingError, match="mapped"):
                ac.send(self.sending_end, item, read_only=read_only)
            return
        self.take_turn(handle)
        is_in_place = handle.region.zero_copy
        if not is_in_place:
            self.drop_buffers()
        copied = handle.side.backend.stats().copied_bytes
        ac.send(self.sending_end, item, read_only=read_only)
        copied = handle.side.backend.stats().copied_bytes - copied
        if handle.count and handle.has_descriptor:
            whole = handle.whole
            assert not (copied and is_in_place)
        else:
            whole = Whole(handle.words.copy())
            assert copied >= 4 * handle.count
        if handle.count:
            whole.shared = whole.sent = True
            whole.sealed |= read_only
        self.in_flight.append(whole)
        if at_once:
            while self.in_flight:
                self.receive(at_peer=handle.side is self.main)
            if whole.sent:
                # With no turn taken: `send` itself has waited for the sender's commands.
                with self.handles[-1].region.subregion(0, 4 * handle.count).map("r") as array:
                    assert_matches(array.view(np.uint32), whole.words)

    @precondition(lambda self: self.in_flight)
    @rule(at_peer=st.booleans())
    def receive(self, at_peer):
        side, whole = self.peer if at_peer else self.main, self.in_flight.pop(0)
        try:
            item = ac.receive(self.receiving_end, side.backend, timeout=0)
        except (ac.OutOfMemoryError, InterruptedError):
            assert not len(whole.words)  # Only an empty region comes from the plugin.
            return
        region = item.region if isinstance(item, ac.Tensor) else item
        assert (region.size, region.read_only) == (4 * len(whole.words), whole.sealed)
        self.handles.append(Handle(side, region, whole, 0, len(whole.words), whole.sealed))

    @rule(at_peer=st.booleans(), read_only=st.booleans(), value=values)
    def send_a_result(self, at_peer, read_only, value):
        """The steps of a pipeline, which chance seldom puts in a row."""
        before = len(self.handles)
        self.allocate(20_000, 0, at_peer)
        if len(self.handles) > before:
            self.launch(-1, -1, value, adds=False)
            self.send(-1, as_tensor=True, read_only=read_only, at_once=True)
            self.write_and_read_everywhere(before, value + 1, by_kernel=value % 2)

    @has_regions
    @rule(number=picks, value=values, by_kernel=st.booleans())
    def write_and_read_everywhere(self, number, value, by_kernel):
        if by_kernel:
            self.launch(number, number, value, adds=True)
        else:
            self.map(number, "rw", value, blocking=True, stay=False)
        for index, other in enumerate(self.handles):
            if other.whole is self.pick(number).whole:
                self.map(index, "r", 0, blocking=True, stay=False)

    @rule(chance=st.integers(0, 2))
    def replace_peer(self, chance):
        if chance == 2:
            self.peer.backend.close()
            self.handles = [handle for handle in self.handles if handle.side is self.main]
            self.views = [view for view in self.views if view.side is self.main]
            self.stale_views.clear()
            self.peer.check_all_is_freed()
            self.open_peer()

    @has_regions
    @rule(number=picks, explicit=st.booleans(), keep_view=st.booleans())
    def let_go(self, number, explicit, keep_view):
        handle = self.pick(number)
        self.handles.remove(handle)
        if explicit:
            handle.region.free()
        alone = self.is_alone(handle) and not handle.region.imported
        if keep_view and explicit and alone and handle.mode in ("rw", "discard"):
            self.stale_views.append(handle.array)

    @rule()
    def scribble_on_stale_views(self):
        for view in self.stale_views:
            view[:] = 0xDEAD

    @rule(action=st.sampled_from(["trim", "finish", "stats", "collect", "drop holders", "idle"]))
    def housekeeping(self, action):
        if action == "collect":
            gc.collect(0)
        elif action == "idle":
            time.sleep(0.01)  # for a short `cache_seconds` to pass
        elif action == "drop holders":
            self.stale_views.clear()
            self.drop_buffers()
        else:
            for side in self.main, self.peer:
                getattr(side.backend, action)()

    @precondition(lambda self: self.main.purges)
    @rule(value=values, trims=st.booleans())
    def purge_between_neighbours(self, value, trims):
        first = len(self.handles)
        for _ in range(3):
            self.allocate(20_000, 0, at_peer=False)
        for number in range(first, len(self.handles)):
            self.launch(number, number, value, adds=False)
        if len(self.handles) > first + 1:
            self.view(first, np.asarray, np.s_[:], value + 1, stay=True)
            for _ in range(2):
                self.let_go(first, explicit=True, keep_view=False)
            self.housekeeping("trim" if trims else "idle")
            self.use_view(-1, None, stay=False)

    def drop_buffers(self):
        self.buffers = [(whole, queue, None) for whole, queue, _ in self.buffers]

    @rule(chance=st.integers(0, 3))
    def close_and_reopen(self, chance):
        if chance == 3:
            self.teardown()
            self.open()

    @invariant()
    def books_agree(self):
        self.main.check_books()
        self.peer.check_books()
        for descriptor, words in self.exports:
            exported = np.frombuffer(os.pread(descriptor, 1 << 20, 0).ljust(4, b"\0"), np.uint32)
            assert_matches(exported[: len(words)], words)
            assert not exported[len(words) :].any()

    def teardown(self):
        if self.backend is None:
            return
        while self.in_flight:
            self.receive(at_peer=len(self.in_flight) % 2)
        while self.views:
            self.use_view(0, None, stay=False)
        for number in range(len(self.handles)):
            self.unmap(number)
        for number in range(len(self.handles)):
            self.map(number, "r", 0, blocking=True, stay=False)
        for number in range(len(self.owners)):
            self.owner_reads_and_writes(number, 0)
        self.sending_end.close()
        self.receiving_end.close()
        self.backend.close()
        self.peer.backend.close()
        self.scribble_on_stale_views()
        self.stale_views.clear()
        self.buffers.clear()
        self.handles.clear()
        while self.owners:
            if (descriptor := self.owners.pop().descriptor) is not None:
                os.close(descriptor)
        while self.exports:
            os.close(self.exports.pop()[0])
        self.main.check_all_is_freed()
        self.peer.check_all_is_freed()
        gc.collect()
        self.check_descriptors()

    def check_descriptors(self):
        assert open_memfds() <= self.memfds


@pytest.fixture
def _no_search_for_queues(monkeypatch):
    """Each side's context is new, and a pass over the suite's heap would take most of the time."""
    monkeypatch.setattr("allocator_core.backends.opencl.queue_watch.notice_existing", id)


@pytest.mark.usefixtures("_no_search_for_queues")
def test_random_programs_keep_every_promise(open_backend, setup):
    from profiles import PROFILES  # Not at the top, as pyopencl would turn the GIL on.

    examples = int(os.environ.get("CAMPAIGN_EXAMPLES", "0"))
    on_profile = any(name in setup for name in PROFILES)
    on_dma_bufs = setup.endswith("dmabuf")
    run_state_machine_as_test(
        lambda: Program(functools.partial(open_backend, setup), on_dma_bufs),
        settings=settings(
            max_examples=examples or (8 if on_profile else 15),
            stateful_step_count=60,
            derandomize=not examples,
            deadline=None,
            database=None,
            suppress_health_check=list(HealthCheck),
        ),
    )


@pytest.mark.parametrize("setup", ["host-aligned_malloc", "host-memfd"])
def test_random_programs_keep_every_promise_on_eight_threads(open_backend, setup):
    """Each has backends of its own. For threads on the same regions, see test_races.py."""

    class OneOfMany(Program):
        def check_descriptors(self):
            """They can be counted only once every thread is done."""

    def run(number):
        program = seeded(number)(lambda: OneOfMany(functools.partial(open_backend, setup)))
        run_state_machine_as_test(program, settings=limits)

    limits = settings(
        max_examples=int(os.environ.get("CAMPAIGN_EXAMPLES", "2")),
        stateful_step_count=60,
        phases=[Phase.generate],  # Shrinking a failure that depends on timing would bury it.
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    before = open_memfds()
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(run, range(8)))
    assert open_memfds() <= before
