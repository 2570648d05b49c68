"""Promise 9: memory that nothing uses goes back, and a small block holds no large amount."""

import contextlib
import ctypes
import random
import sys
import threading
import time

import pytest

import allocator_core as ac
from allocator_core.pool import giving_back
from allocator_core.system.host import PAGE
from allocator_core.system.waiting import wait_until
from allocator_core_aligned_malloc import AlignedMallocAllocator
from installing import run as run_program
from support import KIB, MIB, Ledger, eventually, held, kernel, read, run_python, write

RESIDENT = """
    import time
    def resident():
        with open("/proc/self/statm") as figures:
            return int(figures.read().split()[1]) * os.sysconf("SC_PAGESIZE")
    def threads():
        return len(os.listdir("/proc/self/task"))
"""


def run(source):
    return run_python(RESIDENT + source.replace("\n        ", "\n    "))


class Scribbler(AlignedMallocAllocator):
    """Spoils what it purges, so that a purge of bytes in use shows."""

    def __init__(self):
        super().__init__(huge_pages=False)
        self.purges = []

    def purge(self, handle, offset, size):
        assert (handle + offset) % PAGE == size % PAGE == 0
        self.purges.append(size)
        super().purge(handle, offset, size)
        for edge in (offset, offset + size - 1):
            ctypes.memset(handle + edge, 0xEE, 1)


def reserved(backend):
    """Without `stats`, which would do the pool's work for it."""
    return backend._pool.reserved_bytes


def test_an_idle_backend_gives_everything_back(open_backend, setup):
    backend = open_backend(setup, cache_seconds=0.02)
    regions = [backend.allocate(size) for size in (100, 5000, MIB, 8 * MIB)]
    kernel(backend, "fill")(MIB // 4, regions[2], 1)
    del regions
    eventually(lambda: not reserved(backend))


@pytest.mark.parametrize("plugin", [Scribbler, Ledger, lambda: Ledger(ac.MemorySource.DmaBuf)])
def test_unused_sizes_go_back_while_others_stay_in_use(open_backend, plugin):
    backend = open_backend("host", plugin(), cache_seconds=0.1)
    backend.allocate(200 * MIB)
    deadline = time.monotonic() + 10
    while reserved(backend) > 4 * MIB:
        for size in (100, 200 * KIB, MIB):
            write(backend.allocate(size), 1)
        assert time.monotonic() < deadline


@pytest.mark.parametrize("plugin", [Scribbler, Ledger])
def test_what_is_in_steady_use_stays_cached(open_backend, plugin):
    backend = open_backend("host", plugin(), cache_seconds=0.5)

    def calls_after(seconds):
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            backend.allocate(4 * MIB)
        return backend.stats().upstream_allocations, len(getattr(backend.allocator, "purges", ()))

    assert calls_after(0.01) == calls_after(1.2)


def test_cache_seconds_none_keeps_the_cache_until_trim(open_backend):
    kept, swept = (open_backend("host", cache_seconds=seconds) for seconds in (None, 0))
    kept.allocate(MIB), swept.allocate(MIB)
    eventually(lambda: not reserved(swept))
    assert reserved(kept) == MIB
    kept.trim()
    assert not reserved(kept)


@pytest.mark.parametrize(
    ("seconds", "error"), [(-1, ValueError), (float("nan"), ValueError), ("2", TypeError)]
)
def test_a_bad_cache_seconds_is_named(seconds, error):
    with pytest.raises(error, match="cache_seconds"):
        ac.open_backend("host", cache_seconds=seconds)


def test_resident_memory_follows_live_memory_with_no_call():
    run("""
        backend, before = ac.open_backend("host", cache_seconds=0.05), resident()
        with ac.use_for_numpy(backend):
            arrays = [np.ones(count) for count in [MIB, 50, 3000, 70_000] * 40]
        kept = arrays[1::4] + arrays[3::8]
        del arrays
        eventually(lambda: resident() - before < sum(each.nbytes for each in kept) + 8 * MIB)
        assert all(each.all() for each in kept)
    """)


def test_the_cache_limit_holds_with_no_further_call(open_backend):
    backend = open_backend("host", cache_limit=4 * MIB, cache_seconds=None)
    backend.allocate(64 * MIB)
    eventually(lambda: reserved(backend) <= 4 * MIB)


def test_a_cached_import_goes_back_too():
    run("""
        backend = ac.open_backend("host", cache_seconds=0.02)
        before = open_descriptors()
        with sealed_memfd(range(100)) as descriptor:
            backend.import_memory(descriptor, ac.MemorySource.DmaBuf)
        eventually(lambda: open_descriptors() == before)
    """)


@pytest.mark.guest
def test_the_thread_exists_only_while_something_is_cached():
    run("""
        backend = ac.open_backend("host", cache_seconds=0.3)
        before, region = threads(), backend.allocate(MIB)
        assert threads() == before
        del region
        assert threads() == before + 1
        eventually(lambda: threads() == before)
        assert not backend._pool.reserved_bytes
    """)


@pytest.mark.guest
def test_the_thread_is_gone_during_a_fork_and_back_after_it():
    run("""
        from allocator_core.system import lifecycle
        backend, counts = ac.open_backend("host", cache_seconds=0.2), []
        count = lambda: (time.sleep(0.01), counts.append(threads()))
        if sys.version_info >= (3, 12):  # These count the threads for a warning, after every hook.
            os.register_at_fork(after_in_parent=count)
        else:
            lifecycle.at_fork(before=count)
        for _ in range(2):  # The first may also stop another library's threads.
            backend.allocate(MIB)
            if not os.fork():
                backend.allocate(2 * MIB)
                eventually(lambda: not backend._pool.reserved_bytes)
                os._exit(0)
            assert os.wait()[1] == 0
        assert counts[-1] == 1
        eventually(lambda: not backend._pool.reserved_bytes)
    """)


@pytest.mark.guest
def test_the_thread_does_not_delay_exit():
    run_python("b = ac.open_backend('host', cache_seconds=1000); b.allocate(MIB)", timeout=60)


@pytest.mark.parametrize("small", [1, 8000, 100 * KIB, 2 * MIB])
@pytest.mark.parametrize("setup", ["host-aligned_malloc", "host-memfd", "opencl-cl_mem", "host"])
def test_a_small_block_never_holds_a_large_idle_slab(open_backend, setup, small):
    backend = open_backend(setup, Ledger() if setup == "host" else None)
    backend.allocate(200 * MIB)
    _kept = backend.allocate(small)
    backend.trim()
    assert backend.stats().reserved_bytes <= 2 * small + MIB


@pytest.mark.parametrize(("small", "large"), [(140 * KIB, 17), (MIB, 21), (9 * MIB, 200)])
def test_without_purge_an_idle_slab_takes_no_block_far_below_its_size(open_backend, small, large):
    backend = open_backend("host", Ledger())
    backend.allocate(large * MIB)
    _kept = backend.allocate(small)
    backend.trim()
    assert backend.stats().reserved_bytes < large * MIB // 4


@pytest.mark.parametrize("plugin", [lambda: None, Ledger])
def test_one_live_byte_does_not_make_half_the_limit_fail(open_backend, plugin):
    backend = open_backend("host", plugin(), limit=100 * MIB)
    backend.allocate(50 * MIB)
    _kept = backend.allocate(1)
    assert backend.allocate(99 * MIB).size == 99 * MIB


@pytest.mark.parametrize("kept", [200_000, 5 * MIB])
def test_without_purge_a_lesser_block_does_not_hold_most_of_the_limit(open_backend, kept):
    backend = open_backend("host", Ledger(), limit=40 * MIB)
    backend.allocate(30 * MIB)
    _kept = backend.allocate(kept)
    assert backend.allocate(31 * MIB).size == 31 * MIB


@pytest.mark.parametrize("seed", range(6))
def test_with_purge_a_request_fits_within_nine_tenths_of_the_limit(open_backend, seed):
    rng, live, limit = random.Random(seed), {}, 32 * MIB
    backend = open_backend("host", Scribbler(), limit=limit, cache_seconds=0.01)
    for step in range(1500):
        size = 4 * int(2 ** rng.uniform(0, 22))
        while sum(region.size for region in live.values()) + size > 0.9 * limit:
            value = rng.choice(list(live))
            with live.pop(value).map("r") as data:
                assert set(data.view("u4")[[0, -1]]) == {value}
            del data
        live[step] = backend.allocate(size, rng.choice([0, 0, 0, 1024, 64 * KIB]))
        with live[step].map() as data:
            data.view("u4")[[0, -1]] = step
        del data
        if step % 50 == 0:
            backend._pool.check()
    assert backend.stats().peak_reserved_bytes <= limit


def test_the_error_names_fragmentation_only_when_that_is_the_cause(open_backend):
    backend = open_backend("host", Ledger(), limit=8 * MIB)
    regions = [backend.allocate(MIB) for _ in range(8)]
    regions.clear()
    regions = [backend.allocate(MIB // 2) for _ in range(16)]
    with pytest.raises(ac.OutOfMemoryError) as full:
        backend.allocate(2 * MIB)
    del regions[::2]
    with pytest.raises(ac.OutOfMemoryError, match=r"fragmentation: 4\.0 MiB is unused"):
        backend.allocate(2 * MIB)
    assert "fragmentation" not in str(full.value)


def test_backends_that_share_an_allocator_give_up_each_others_cache(open_backend):
    ledger = Ledger(capacity=10 * MIB)
    first, second = (open_backend("host", ledger, cache_seconds=None) for _ in range(2))
    first.allocate(8 * MIB)
    assert second.allocate(8 * MIB).size == 8 * MIB
    assert not reserved(first)


def test_private_memory_stays_reusable_after_a_fork():
    run("""
        backend = ac.open_backend("host", cache_seconds=None)
        with ac.use_for_numpy(backend):
            for _ in range(10):
                work = [np.ones(MIB // 8) for _ in range(8)]
                if not os.fork():
                    del work
                    work = [np.zeros(MIB // 8) for _ in range(8)]
                    os._exit(backend.stats().peak_reserved_bytes > 9 * MIB)
                assert os.wait()[1] == 0 and all(each.all() for each in work)
                del work
        assert backend.stats().peak_reserved_bytes <= 9 * MIB
    """)


@pytest.mark.parametrize("make", ["np.zeros", "np.empty"])
def test_an_untouched_array_does_not_raise_the_later_peak(make):
    run(f"""
        before, peak = resident(), 0
        with ac.use_for_numpy(ac.open_backend("host", cache_seconds=None)):
            {make}(400 * MIB, np.uint8)
            grown = np.empty(0)
            for _ in range(100):
                grown = np.concatenate([grown, np.ones(50_000)])
                peak = max(peak, resident() - before)
        assert peak < 3 * grown.nbytes, peak / grown.nbytes
    """)


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("options", ["", "pool=False", "cache_seconds=None"])
def test_dropped_descriptors_close_at_once_by_the_limit_as_it_is_now(when, options):
    run_python(f"""
        import resource
        lower = lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        {when == "before"} and lower()
        backend, live = ac.open_backend("host", "memfd", {options}), []
        lower()
        try:
            while True:
                live.append(backend.allocate(100))
        except ac.OutOfMemoryError:
            live.clear()
        assert open_descriptors() < 40
    """)


def test_pages_that_a_driver_may_have_pinned_are_never_purged(open_backend):
    plugin = Scribbler()
    backend = open_backend("opencl--discrete", plugin)
    regions = [backend.allocate(size) for size in (8 * MIB, MIB)]
    del regions[0]
    backend.trim()
    assert not plugin.purges
    assert backend.stats().reserved_bytes == MIB


@pytest.mark.unified_memory
def test_pages_under_a_queued_command_are_not_purged(open_backend):
    backend = open_backend("opencl", Scribbler(), cache_seconds=0.01)
    source, result, add = backend.allocate(MIB), backend.allocate(MIB), kernel(backend, "add")
    write(source, 5)
    with held(backend.queue):
        add(MIB // 4, source, result, 1)
        del source
        time.sleep(0.1)
        assert reserved(backend) == 2 * MIB
    assert set(read(result)) == {6}
    eventually(lambda: reserved(backend) == MIB)


@pytest.mark.unified_memory
@pytest.mark.parametrize("is_stuck", [False, True])
def test_growth_waits_a_little_for_free_pages_that_commands_still_use(
    open_backend, monkeypatch, is_stuck
):
    backend = open_backend("opencl", cache_seconds=None)
    regions, fill = [backend.allocate(16 * MIB) for _ in range(8)], kernel(backend, "fill")
    fill(16, regions[0], 1)
    backend.finish()
    with held(backend.queue) as let_go:
        for index in range(0, 8, 2):
            fill(16, regions[index], 1)
        del regions[::2]
        if not is_stuck:
            monkeypatch.setattr(giving_back, "wait_until", once_waiting(let_go))
        regions.append(backend.allocate(60 * MIB))
        assert (reserved(backend) > 1.2 * 128 * MIB) == is_stuck


def once_waiting(action):
    def wait(condition, _seconds):
        action()
        return wait_until(condition, 10)

    return wait


def test_a_purge_that_fails_is_reported_and_loses_nothing(open_backend, monkeypatch):
    class Failing(Scribbler):
        def purge(self, handle, offset, size):
            if self.purges:
                raise RuntimeError("no")
            super().purge(handle, offset, size)

    heard = []
    monkeypatch.setattr(sys, "unraisablehook", lambda event: heard.append(event.exc_type))
    backend = open_backend("host", Failing())
    kept, dropped = backend.allocate(MIB), backend.allocate(MIB)
    write(kept, 3)
    del dropped
    backend.trim()
    write(backend.allocate(MIB), 4)
    assert (heard, set(read(kept))) == ([RuntimeError], {3})


def test_a_slab_that_expires_under_a_command_goes_back_after_it(open_backend):
    ledger = Ledger()
    backend = open_backend("opencl", ledger, cache_seconds=0.02)
    region, fill = backend.allocate(MIB), kernel(backend, "fill")
    with held(backend.queue):
        fill(16, region, 1)
        del region
        eventually(lambda: not backend._pool.figures()["idle_slabs"])
        time.sleep(0.05)
        assert ledger.live
    eventually(lambda: not ledger.live)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_plugin_that_exits_in_a_sweep_stops_no_other_backends(open_backend):
    class Exiting(Ledger):
        def free(self, handle):
            super().free(handle)
            sys.exit()

    exiting = open_backend("host", Exiting(), cache_seconds=0.01)
    other = open_backend("host", Ledger(), cache_seconds=0.2)
    other.allocate(100)
    exiting.allocate(100)
    eventually(lambda: not reserved(other))


def test_closing_inside_a_purge_leaves_the_new_array_its_memory():
    run_python(
        """
        from allocator_core_aligned_malloc import AlignedMallocAllocator
        class Closing(AlignedMallocAllocator):
            is_armed = False
            def purge(self, handle, offset, size):
                if self.is_armed:
                    backend.close()  # as a finaliser might
                    raise OSError("no purge")
        backend = ac.open_backend("host", Closing(), cache_seconds=None)
        with ac.use_for_numpy(backend):
            first, fence = np.ones(16 * MIB, "u1"), backend.allocate(MIB)
            del first
            backend.stats()
            backend.allocator.is_armed = True
            second = np.empty(20 * MIB, "u1")
        assert backend._pool.closed
        second[::PAGE] = 1
        """,
        noise=r"(?s)Exception ignored.*no purge\n",
    )


def test_the_limit_holds_against_a_thread_that_allocates_while_the_pool_grows(open_backend):
    regions, rivals = [], []

    def take_the_rest():
        with contextlib.suppress(ac.OutOfMemoryError):
            regions.append(backend.allocate(MIB))

    class Slow(AlignedMallocAllocator):
        def allocate(self, size, alignment):
            if regions and not rivals:
                rivals.append(threading.Thread(target=take_the_rest))
                rivals[0].start()
                rivals[0].join(0.2)
            return super().allocate(size, alignment)

        def purge(self, handle, offset, size):
            super().purge(handle, offset, size)

    backend = open_backend("host", Slow(), limit=2 * MIB)
    regions.append(backend.allocate(MIB))
    regions.append(backend.allocate(100))
    rivals[0].join()
    assert reserved(backend) <= 2 * MIB


@pytest.mark.parametrize("options", ["cache_seconds=0.05", "cache_seconds=None"])
def test_slabs_that_came_from_malloc_reach_the_kernel(options):
    run_python(f"""
        import ctypes, mmap, time

        libc = ctypes.CDLL(None)
        libc.aligned_alloc.restype = ctypes.c_void_p

        class Heap(ac.ICustomAllocator):
            def allocate(self, size, alignment):
                return ctypes.memset(libc.aligned_alloc(mmap.PAGESIZE, size), 1, size)

            def free(self, handle):
                libc.free(ctypes.c_void_p(handle))

            def GetMemorySourceType(self):
                return ac.MemorySource.Malloc

        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * mmap.PAGESIZE

        backend = ac.open_backend("host", Heap(), {options})
        np.ones(16 << 20, np.uint8)  # From now on glibc serves such sizes from its heap.
        before = resident()
        regions = [backend.allocate(5 << 20) for _ in range(16)]
        del regions[:-1]
        if {"None" in options}:
            backend.trim()
        deadline = time.monotonic() + 5
        while resident() - before > 32 << 20:
            assert time.monotonic() < deadline
            time.sleep(0.01)
    """)


@pytest.mark.guest
def test_tracemalloc_can_stop_while_a_sweep_is_due():
    run_python("""
        import tracemalloc
        backend = ac.open_backend("host", cache_seconds=0.05)
        tracemalloc.start()
        backend.allocate(100)
        sys.setswitchinterval(10)  # so that the background thread is left waiting for the GIL
        deadline = time.monotonic() + 0.3
        while time.monotonic() < deadline:
            pass
        tracemalloc.stop()
        eventually(lambda: not backend._pool.reserved_bytes)
    """)


@pytest.mark.guest
def test_sweeps_go_on_under_tracemalloc():
    run("""
        import tracemalloc
        tracemalloc.start()
        backend, before = ac.open_backend("host", cache_seconds=0.02), threads()
        for _ in range(2):
            backend.allocate(100)
            eventually(lambda: not backend._pool.reserved_bytes and threads() == before)
        backend.allocate(100)
    """)


def test_a_crash_in_a_sweep_is_reported():
    done = run_program(
        sys.executable,
        "-Xfaulthandler",
        "-c",
        "import ctypes, time, allocator_core as ac\n"
        "backend = ac.open_backend('host', cache_seconds=0.01)\n"
        "backend.allocator.free = backend.allocator.purge = lambda *_: ctypes.string_at(8, 1)\n"
        "backend.allocate(100)\n"
        "time.sleep(10)",
    )
    assert "Segmentation fault" in done.stderr


@pytest.mark.parametrize("seed", range(20))
def test_without_purge_thumbnails_do_not_hold_the_slabs_of_frames(open_backend, seed):
    rng, thumbnails = random.Random(seed), []
    backend = open_backend("host", Ledger(), cache_seconds=None)
    frame, ratio = 2 ** rng.uniform(19, 23), 2 ** rng.uniform(1.1, 6)
    variation, rounds = rng.choice([0, 0.3]), rng.choice([1, 4])
    for _ in range(rounds):
        frames = []
        for _ in range(60 // rounds):
            size = frame * rng.uniform(1 - variation, 1 + variation)
            frames.append(backend.allocate(int(size)))
            backend.allocate(int(size / 3) * (seed % 2))
            thumbnails.append(backend.allocate(int(size / ratio)))
    del frames
    backend.trim()
    assert backend.stats().reserved_bytes <= 3 * backend.stats().live_bytes + 2 * MIB


@pytest.mark.parametrize("earlier_work", [False, True])
@pytest.mark.parametrize("ratio", [4, 8, 64])
@pytest.mark.parametrize("frame", [48 * KIB, MIB])
def test_without_purge_sizes_stay_apart_at_any_scale_and_after_other_work(
    open_backend, frame, ratio, earlier_work
):
    rng, backend = random.Random(0), open_backend("host", Ledger(), cache_seconds=None)
    live = [None] * 60
    for _ in range(1500 * earlier_work):
        live[rng.randrange(60)] = backend.allocate(int(2 ** rng.uniform(16, 23)))
    live = [backend.allocate(size) for size in [frame, frame // ratio] * (200 * MIB // frame)]
    del live[::2]
    backend.trim()
    assert backend.stats().reserved_bytes <= 3 * backend.stats().live_bytes + 2 * MIB


def test_the_limit_counts_the_whole_pages_of_many_small_descriptors(open_backend, monkeypatch):
    monkeypatch.setattr("allocator_core.pool.supply._MANY_SLABS", 8)
    backend, live = open_backend("host-memfd", limit=16 * PAGE), []
    with contextlib.suppress(ac.OutOfMemoryError):
        while len(live) < 100:
            live.append(backend.allocate(100))
    assert 16 <= len(live) <= 16 + 8
