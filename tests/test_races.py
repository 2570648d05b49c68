"""Eight threads on the same regions. Any call may lose its race, and then must only say so."""

import ast
import contextlib
import gc
import importlib
import mmap
import os
import queue
import random
import threading
import time
import tracemalloc
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import allocator_core as ac
from support import (
    IS_FREE_THREADED,
    KIB,
    MIB,
    Ledger,
    eventually,
    kernel,
    read,
    sealed_memfd,
    write,
)
from together import THREADS, together

LOST = ac.RegionFreedError, ac.MappingError, ac.BackendUnavailableError, BufferError


class WorkerQueue(ac.Timeline):
    """Someone else's driver, whose commands run in order on a thread. An event is a future."""

    def __init__(self):
        super().__init__()
        self.worker = ThreadPoolExecutor(1)

    def enqueue_marker(self, wait_for):
        return self.worker.submit(int)

    def is_done(self, event):
        return event.done()

    def wait_for(self, event):
        event.result()


class QueuedBackend(ac.Backend):
    name = "queued"
    sources = ac.MemorySource.Malloc | ac.MemorySource.DmaBuf

    def __init__(self, allocator, **options):
        self.commands = WorkerQueue()
        super().__init__(allocator, timeline=self.commands, **options)

    def fill(self, count, region, value):
        def command(views):
            return self.commands.worker.submit(views[0][: 4 * count].view("u4").fill, value)

        self.submit(command, [region], [True])


@pytest.fixture(params=["host", "queued"])
def open_with_fill(request, open_backend):
    """Opens a backend whose kernels run on their callers' threads, or else later on another."""
    with contextlib.ExitStack() as opened:

        def open_one(allocator, **options):
            if request.param == "host":
                backend = open_backend("host", allocator, cache_seconds=0.002, **options)
                return backend, kernel(backend, "fill")
            backend = QueuedBackend(allocator, cache_seconds=0.002, **options)
            opened.enter_context(backend.commands.worker)
            return opened.enter_context(backend), backend.fill

        yield open_one


def race(backend, fill, regions, mappings, seed, closes):
    rng = random.Random(seed)
    for step in range(500):
        slot = rng.randrange(len(regions))
        region, mapping = regions[slot], mappings[slot]
        with contextlib.suppress(*LOST):
            match rng.randrange(13):
                case 0 | 1:
                    regions[slot] = backend.allocate(rng.choice([64, 4096, 100_000]))
                case 2:
                    region.free()
                case 3:
                    regions[slot] = region.subregion(0, 64)
                case 4:
                    mappings[slot] = region.map(rng.choice(["r", "rw"]))
                case 5:
                    with mapping as array:
                        zlib.crc32(array.base)  # It crashes if the memory has gone.
                case 6:
                    region.unmap()
                case 7:
                    zlib.crc32(np.asarray(region)[:64])
                case 8:
                    fill(16, region, step)
                case 9:
                    assert region.address != 0
                case 10:
                    assert region.source.name in repr(region) or "freed" in repr(region)
                case 11:
                    assert region.__dlpack_device__() == (1, 0)
                case 12:
                    rng.choice([backend.stats, backend.finish, backend.trim])()
        if closes and step == 350:
            backend.close()


@pytest.fixture(params=["plain", "tracemalloc"])
def observer(request):
    if request.param == "tracemalloc":
        tracemalloc.start()
    yield
    tracemalloc.stop()


@pytest.mark.usefixtures("observer")
@pytest.mark.parametrize("options", [{}, {"pool": False}], ids=str)
@pytest.mark.parametrize("closes", [False, True])
def test_threads_that_share_regions_free_each_one_once(open_with_fill, options, closes):
    ledger = Ledger()
    backend, fill = open_with_fill(ledger, **options)
    regions = [backend.allocate(64) for _ in range(3)]
    mappings = [region.map() for region in regions]
    together(lambda seed: race(backend, fill, regions, mappings, seed, closes and not seed))
    regions.clear()
    mappings.clear()
    gc.collect()  # With no GIL, what one thread made and another dropped may be waiting for this.
    backend._pool.check()
    assert backend.stats().live_regions == 0
    backend.close()
    eventually(lambda: not ledger.live)
    assert ledger.frees == len(ledger.requests)


def test_no_array_sees_another_threads_writes(open_backend):
    backend = open_backend("host", "aligned_malloc", cache_seconds=0.002)

    def work(seed):
        rng, arrays = random.Random(seed), [np.full(1, seed, "u1")] * 8
        with ac.use_for_numpy(backend):
            for _ in range(1000):
                slot = rng.randrange(len(arrays))
                assert (arrays[slot] == seed).all()
                arrays[slot] = np.full(int(2 ** rng.uniform(3, 18)), seed, "u1")

    together(work)
    assert backend.stats().live_regions == 0


@pytest.mark.parametrize("allocator", ["aligned_malloc", "memfd"])
def test_no_region_sees_another_threads_commands(open_with_fill, allocator):
    backend, fill = open_with_fill(allocator)

    def work(seed):
        rng = random.Random(seed)
        for _ in range(100):
            words = rng.choice([16, 1000, 20_000])
            fill(words, backend.allocate(4 * words), 0xDEAD)
            region = backend.allocate(4 * words)
            write(region, seed) if rng.random() < 0.5 else fill(words, region, seed)
            assert (read(region) == seed).all()

    together(work)
    assert backend.stats().live_regions == 0


def test_threads_that_import_the_same_memory_let_go_of_it(open_backend):
    backend = open_backend("host", "memfd", cache_seconds=0.002)
    pages, imports = mmap.mmap(-1, 64 * KIB), [None] * 3

    def work(seed):
        rng = random.Random(seed)
        for _ in range(500):
            slot, offset = rng.randrange(len(imports)), rng.randrange(8) * 4 * KIB
            memory = rng.choice([(pages,), (descriptor, ac.MemorySource.DmaBuf)])
            region, imports[slot] = imports[slot], backend.import_memory(*memory, offset=offset)
            with contextlib.suppress(*LOST):
                if region is not None and rng.random() < 0.5:
                    assert not read(region).any()
                    region.free()

    with sealed_memfd(np.zeros(16 * KIB)) as descriptor:
        together(work)
    imports.clear()
    backend.trim()
    pages.close()  # which raises while any export is left


def test_a_descriptor_comes_back_while_its_region_is_dropped(open_backend):
    backend, exported = open_backend("host", "memfd"), [None] * THREADS

    def work(seed):
        for value in range(100):
            region = backend.allocate(4 * KIB)
            write(region, value)
            exported[seed] = region
            descriptor = os.dup(region.fileno())
            del region
            exported[seed - 1] = None
            again = backend.import_memory(descriptor, ac.MemorySource.DmaBuf, size=4 * KIB)
            os.close(descriptor)
            assert (read(again) == value).all()

    together(work)
    exported.clear()
    assert backend.stats().live_regions == 0


def test_backends_on_one_plugin_open_run_out_and_close_side_by_side():
    ledger = Ledger(capacity=4 * MIB)

    def work(seed):
        for _ in range(5):
            with ac.open_backend("host", ledger) as backend, contextlib.suppress(MemoryError):
                regions = [backend.allocate(300 * KIB) for _ in range(3)]
                for region in regions:
                    write(region, seed)
                assert all((read(region) == seed).all() for region in regions)

    together(work)
    eventually(lambda: not ledger.live)


@contextlib.contextmanager
def dropped_here(make):
    """What `make` returns on another thread, which then blocks, is dropped on this one."""
    made, finished = queue.SimpleQueue(), threading.Event()
    maker = threading.Thread(target=lambda: (made.put(make()), finished.wait()))
    maker.start()
    eventually(lambda: made.qsize() and finished._cond._waiters)
    made.get()
    try:
        yield
    finally:
        finished.set()
        maker.join()


@pytest.mark.parametrize("view_of", [np.asarray, np.from_dlpack, memoryview])
def test_a_view_ends_when_it_is_dropped_on_another_thread(open_backend, view_of):
    backend = open_backend("host")
    region = backend.allocate(64)
    with dropped_here(lambda: view_of(region)[4:]):
        kernel(backend, "fill")(16, region, 7)
    assert (read(region) == 7).all()


def test_memory_that_is_dropped_on_another_thread_counts_before_exhaustion(open_backend):
    backend = open_backend("host", limit=MIB)
    with dropped_here(lambda: np.asarray(backend.allocate(MIB))[4:]):
        assert backend.allocate(MIB).size == MIB


def test_free_gives_an_import_back_while_the_thread_that_made_it_is_blocked(open_backend):
    backend, theirs = open_backend("host"), bytearray(4096)
    with ThreadPoolExecutor(1) as maker:
        region = maker.submit(backend.import_memory, theirs).result()
        part, again = region.subregion(0, 64), maker.submit(backend.import_memory, theirs).result()
        time.sleep(0.02)
        again.free()
        region.free()
        with pytest.raises(BufferError):
            theirs.clear()
        part.free()
        theirs.clear()


def test_a_freed_imports_lease_may_be_collected_after_the_import_has_gone(open_backend):
    backend = open_backend("host")
    with ThreadPoolExecutor(1) as maker, sealed_memfd([1]) as descriptor:
        region = maker.submit(backend.import_memory, descriptor, ac.MemorySource.DmaBuf).result()
        time.sleep(0.02)
        region.free()
        backend.trim()
        gc.collect()
        assert read(backend.import_memory(descriptor, ac.MemorySource.DmaBuf)).tolist() == [1]


def test_a_launch_is_refused_while_another_thread_keeps_replacing_its_view(open_backend):
    backend, has_view, is_over = open_backend("host"), threading.Event(), threading.Event()
    region = backend.allocate(64)

    def look():
        while not is_over.wait(0.001):
            _view = np.asarray(region)
            has_view.set()

    with ThreadPoolExecutor(1) as other:
        other.submit(look)
        has_view.wait()
        try:
            with pytest.raises(ac.MappingError):
                kernel(backend, "fill")(16, region, 7)
        finally:
            is_over.set()


def test_a_launch_is_refused_though_its_view_is_replaced_during_each_collection(open_backend):
    """As by another thread, whenever a collection takes longer than a turn of its loop."""
    backend = open_backend("host")
    region, fill = backend.allocate(64), kernel(backend, "fill")
    views, turns = [np.asarray(region)], iter(range(200))

    def replace(phase, _):
        views[0] = None if next(turns, None) is None else np.asarray(region)

    gc.callbacks.append(replace)
    try:
        with pytest.raises(ac.MappingError, match="A view of them is alive"):
            fill(16, region, 7)
    finally:
        gc.callbacks.remove(replace)


class Cycle:
    """Garbage whose finaliser is `action`."""

    def __init__(self, action):
        self.action, self.cycle = action, self

    def __del__(self):
        self.action()


@pytest.fixture
def no_automatic_collection():
    gc.disable()
    yield
    gc.enable()


def test_a_map_waits_for_a_kernel_that_started_while_garbage_was_collected(
    open_backend, no_automatic_collection
):
    backend, is_running = open_backend("host"), threading.Event()
    region = backend.allocate(64)

    def slow_fill(_, out):
        is_running.set()
        time.sleep(0.2)
        out[:] = 7

    def start_kernel():
        region.unmap()
        other.submit(backend.kernel(slow_fill), 1, region)
        is_running.wait()

    with ThreadPoolExecutor(1) as other:
        region.map("rw")
        Cycle(start_kernel)
        with region.subregion(0, 64).map("r") as array:
            assert (array == 7).all()


def test_exhaustion_waits_for_a_collection_that_is_under_way(open_backend, no_automatic_collection):
    backend, is_inside = open_backend("host", limit=MIB), threading.Event()
    Cycle(lambda: (is_inside.set(), time.sleep(0.1)))
    collector = threading.Thread(target=gc.collect)
    collector.start()
    is_inside.wait()
    Cycle(backend.allocate(MIB).unmap)
    assert backend.allocate(MIB).size == MIB
    collector.join()


@pytest.mark.parametrize("call", ["allocate", "array", "launch"])
def test_the_garbage_that_a_refusal_collects_is_finalised_with_no_lock_held(
    open_backend, no_automatic_collection, call
):
    if call == "launch" and not IS_FREE_THREADED:
        pytest.skip("a dropped view has ended")
    backend, seen = open_backend("host", limit=MIB), []
    region, fill = backend.allocate(MIB), kernel(backend, "fill")
    calls = {
        "allocate": lambda: backend.allocate(MIB),
        "array": lambda: np.empty(MIB, "u1"),
        "launch": lambda: fill(16, region, 7),
    }
    with ThreadPoolExecutor(1) as other:
        _view = other.submit(np.asarray, region).result()
        Cycle(lambda: seen.append(other.submit(backend.trim).exception(1)))
        with pytest.raises((MemoryError, ac.MappingError)), ac.use_for_numpy(backend):
            calls[call]()
        assert seen == [None]


def test_a_backend_may_close_while_a_refusal_collects(open_backend, no_automatic_collection):
    backend = open_backend("host", limit=MIB)
    _region = backend.allocate(MIB)
    with ThreadPoolExecutor(1) as other:
        Cycle(lambda: other.submit(backend.close).result(1))
        with pytest.raises(ac.BackendUnavailableError):
            backend.allocate(MIB)


def test_the_collector_tracks_no_class_that_says_no_gc():
    """It could clear what such an object refers to before that object's finaliser has run."""
    package, has_gc = Path(ac.__file__).parent, 1 << 14
    classes = [
        getattr(importlib.import_module(f"allocator_core.{folder}.{path.stem}"), node.name)
        for folder in ("access", "imports", "regions", "sharing.channel")
        for path in (package / folder.replace(".", "/")).glob("*.py")
        for node in ast.parse(path.read_text()).body
        if "cython.no_gc" in map(ast.unparse, getattr(node, "decorator_list", ()))
    ]
    assert len(classes) > 20
    assert [each for each in classes if each.__flags__ & has_gc] == []


def test_nothing_jumps_out_of_a_critical_section():
    """Cython 3.3 would leak a reference to the section's object."""
    sources = [path.read_text() for path in Path(ac.__file__).parent.rglob("*.py")]
    sections = [
        node
        for source in sources
        if "critical_section" in source
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.With) and "critical_section" in ast.unparse(node.items[0])
    ]
    assert sections
    for section in sections:
        jumps = ast.Return, ast.Break, ast.Continue
        assert not any(isinstance(node, jumps) for node in ast.walk(section)), ast.unparse(section)
