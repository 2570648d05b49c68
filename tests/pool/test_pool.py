import gc
import itertools
import mmap
import os
import random
import re
import runpy
import threading
from pathlib import Path

import numpy as np
import pytest

import allocator_core as ac
from support import KIB, MIB, PAGE, Ledger, kernel, open_descriptors, read, run_python, write

WORKLOADS = runpy.run_path(Path(__file__).parents[2] / "benchmarks" / "workloads.py")
SOURCES = [ac.MemorySource.Malloc, ac.MemorySource.DmaBuf]


@pytest.fixture(params=SOURCES, ids=lambda source: source.name)
def ledger(request):
    return Ledger(request.param)


def churn(backend, seed, largest):
    rng, live = random.Random(seed), []
    for _ in range(300):
        try:
            live.append(backend.allocate(int(largest ** rng.random()), rng.choice([0, 0, 1024])))
        except ac.OutOfMemoryError:
            rng.shuffle(live)
            del live[::2]
        if live and rng.random() < 0.4:
            live.pop(rng.randrange(len(live)))
        backend._pool.check()


def test_stats_count_requested_bytes(backend):
    first, second = backend.allocate(1000), backend.allocate(5)
    part = first.subregion(0, 10)
    del first, second
    stats = backend.stats()
    assert (stats.live_bytes, stats.peak_bytes, stats.live_regions) == (1000, 1005, 1)
    part.free()
    assert backend.stats().live_bytes == 0


def test_a_small_first_request_reserves_little(backend):
    backend.allocate(100)
    assert 0 < backend.stats().reserved_bytes <= 64 * KIB


def test_trim_gives_everything_idle_back(open_backend, backend_name, ledger):
    backend = open_backend(backend_name, ledger)
    kept, dropped = backend.allocate(4), backend.allocate(8 * MIB)
    kernel(backend, "fill")(2 * MIB, dropped, 1)
    del dropped
    backend.trim()
    assert backend.stats().reserved_bytes == ledger.live_bytes <= 64 * KIB
    kept.free()
    backend.trim()
    assert not ledger.live


def test_without_the_pool_each_region_is_one_plugin_call(open_backend, backend_name, ledger):
    backend = open_backend(backend_name, ledger, pool=False)
    regions = [backend.allocate(size) for size in (1000, 1000, 0)]
    assert ledger.requests == [1000, 1000, 1]
    regions.pop().free()
    assert ledger.frees == 1
    regions.clear()
    assert ledger.frees == 1, "a finaliser must not call the plugin"
    assert backend.stats().reserved_bytes == 0
    assert ledger.frees == 3


@pytest.mark.parametrize("limit", [MIB, 3 * MIB + 17])
@pytest.mark.parametrize("seed", range(2))
def test_an_empty_pool_serves_its_whole_limit(open_backend, setup, limit, seed):
    backend = open_backend(setup, limit=limit)
    churn(backend, seed, limit)
    assert backend.allocate(limit).size == limit
    assert backend.stats().peak_reserved_bytes == limit


def test_a_limit_holds_as_many_frames_as_fit(open_backend, setup):
    frame = 1920 * 1080 * 3
    backend, calls = open_backend(setup, limit=3 * frame), []
    for _ in range(2):
        frames = [backend.allocate(frame) for _ in range(3)]
        frames.clear()
        calls.append(backend.stats().upstream_allocations)
    assert calls[0] == calls[1] <= 3
    assert backend.stats().peak_reserved_bytes == 3 * frame


def test_exhaustion_gives_the_figures_and_leaves_the_backend_usable(open_backend):
    backend = open_backend("host-memfd", limit=100 * MIB)
    live = [backend.allocate(size * MIB) for size in (10, 20, 20)]
    message = "cannot allocate 80.0 MiB from 'memfd': 50.0 MiB is live in 3 regions"
    with pytest.raises(MemoryError, match=re.escape(message) + ".*limit is 100.0 MiB"):
        backend.allocate(80 * MIB)
    live.clear()
    backend.allocate(80 * MIB)


def test_garbage_is_collected_before_giving_up(open_backend, setup):
    backend = open_backend(setup, limit=MIB)
    gc.disable()
    try:
        cycle = [backend.allocate(MIB)]
        cycle.append(cycle)
        del cycle
        backend.allocate(MIB)
    finally:
        gc.enable()


def test_old_garbage_is_collected_when_young_garbage_leaves_only_gaps(open_backend):
    backend = open_backend("host", Ledger(), limit=64 * KIB)
    regions = [backend.allocate(KIB) for _ in range(64)]
    old = regions[::2]
    old.append(old)
    gc.collect()
    gc.disable()
    try:
        young = regions[1::2]
        young.append(young)
        del regions, old, young
        assert backend.allocate(8 * KIB).size == 8 * KIB
    finally:
        gc.enable()


@pytest.mark.parametrize("size", [1024, 4096, 33_024, 100_032])
@pytest.mark.parametrize("capacity", [10_000, 1_000_000])
def test_a_tiny_plugin_is_usable_nearly_to_its_last_byte(open_backend, size, capacity):
    backend = open_backend("host", Ledger(capacity=capacity))
    live = []

    def fill():
        while True:
            live.append(backend.allocate(size))

    with pytest.raises(ac.OutOfMemoryError, match=r"the ledger is full|its capacity"):
        fill()
    assert (len(live) + 1) * size > 0.97 * capacity
    live.clear()
    backend.allocate(capacity)


def test_running_out_of_descriptors_is_exhaustion_and_the_cache_leaves_room():
    run_python("""
        import resource, pytest
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        backend, live = ac.open_backend("host", "memfd"), []
        with pytest.raises(ac.OutOfMemoryError, match="open files"):
            while True:
                live.append(backend.allocate(100))
        assert len(live) > 240
        live.clear()
        backend.stats()
        assert open_descriptors() < 64
    """)


def test_the_cache_is_bounded_by_default(open_backend, ledger):
    backend = open_backend("host", ledger)
    regions = [backend.allocate(64 * MIB) for _ in range(40)]
    regions.clear()
    assert 0 < backend.stats().reserved_bytes == ledger.live_bytes <= 1 << 30


def test_one_small_block_leaves_most_of_a_small_limit(open_backend, ledger):
    backend = open_backend("host", ledger, limit=2 * MIB)
    backend.allocate(100 * KIB).free()
    _small = backend.allocate(60 * KIB)
    assert backend.allocate(2 * MIB * 9 // 10).size


def test_cache_limit_bounds_the_cache(open_backend, ledger):
    backend = open_backend("host", ledger, cache_limit=0)
    backend.allocate(MIB).free()
    assert not ledger.live


def test_the_oldest_descriptors_leave_the_cache_first(open_backend):
    backend = open_backend("host-memfd", cache_limit=10 * MIB)
    backend.allocate(8 * MIB)
    for _ in range(5):
        backend.allocate(3 * MIB)
    assert backend.stats().upstream_allocations == 2


def plugin_calls_per_round(sets):
    calls = []
    with ac.open_backend("host", cache_seconds=None) as backend:
        for _ in range(5):
            for sizes in sets:
                regions = [backend.allocate(size) for size in sizes]
                regions.clear()
            calls.append(backend.stats().upstream_allocations - sum(calls))
    return calls


@pytest.mark.parametrize(
    "sets",
    list(itertools.permutations([[64 * KIB] * 500, [3 * MIB] * 10, [30 * MIB], [5000, MIB] * 30])),
)
def test_cycling_through_sets_of_sizes_stops_calling_the_plugin(sets):
    assert plugin_calls_per_round(sets)[1:] == [0, 0, 0, 0]


def test_an_unlucky_cycle_is_rare_and_settles_in_its_second_round():
    rng, second_rounds = random.Random(0), []
    for _ in range(100):
        scales = [2 ** rng.uniform(10, 23) for _ in range(rng.randint(2, 4))]
        counts = [rng.randint(1, min(200, int(64 * MIB / scale))) for scale in scales]
        sets = [
            [int(scale * rng.choice([1, 1, 0.5, 1.7])) for _ in range(count)]
            for scale, count in zip(scales, counts, strict=True)
        ]
        _, second, *later = plugin_calls_per_round(sets)
        assert later == [0, 0, 0]
        second_rounds.append(second)
    assert sum(second_rounds) <= 10


def test_freed_neighbours_merge_to_serve_a_larger_request(open_backend, backend_name):
    backend = open_backend(backend_name)
    backend.allocate(8 * MIB)
    regions = [backend.allocate(64 * KIB) for _ in range(128)]
    regions.clear()
    backend.allocate(8 * MIB)
    assert backend.stats().upstream_allocations == 1


def test_sizes_that_take_turns_share_memory_and_keep_their_data(open_backend, backend_name):
    backend = open_backend(backend_name)
    for _ in range(100):
        for size in (MIB, 4 * KIB, 300 * KIB, 64):
            backend.allocate(size)
    before = backend.stats().reserved_bytes
    regions = [backend.allocate(size) for size in (64, 4 * KIB, 300 * KIB)]
    for index, region in enumerate(regions):
        write(region, index)
    assert [set(read(region)) for region in regions] == [{0}, {1}, {2}]
    assert backend.stats().reserved_bytes == before


@pytest.mark.parametrize("seed", range(2027, 2032))
@pytest.mark.parametrize("workload", ["decoding", "training", "churn"])
@pytest.mark.parametrize(("plugin", "most"), [(lambda: None, 1.25), (Ledger, 1.75)])
def test_reserved_memory_stays_close_to_live_memory(open_backend, workload, seed, plugin, most):
    backend, steps = open_backend("host", plugin()), WORKLOADS[workload](seed)
    for _ in range(4):
        WORKLOADS["replay"](steps, backend.allocate)
    stats = backend.stats()
    assert stats.peak_reserved_bytes <= most * stats.peak_bytes


def test_a_million_cached_blocks_unwind_without_recursion():
    run_python("""
        backend = ac.open_backend("host")
        kept = backend.allocate(8).map().array
        regions = [backend.allocate(8) for _ in range(1_000_000)]
        del regions
    """)


def test_threads_never_share_a_block(backend):
    add, failures = kernel(backend, "add"), []

    def work(number):
        rng = random.Random(number)
        for step in range(60):
            words = rng.choice([16, 256, 4096])
            a, out = backend.allocate(4 * words), backend.allocate(4 * words)
            write(a, 1000 * number)
            add(words, a, out, step)
            del a
            if set(read(out)) != {1000 * number + step}:
                failures.append((number, step))
            if step % 25 == 0:
                backend.trim()
        failures.append(None)

    threads = [threading.Thread(target=work, args=(number,)) for number in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert failures == [None] * 6


def test_a_descriptor_shows_only_its_region_and_is_never_recycled(open_backend, backend_name):
    backend = open_backend(f"{backend_name}-memfd")
    kernel(backend, "fill")
    baseline = open_descriptors()  # A GPU's driver keeps some from its first use on.
    earlier = backend.allocate(PAGE)
    kernel(backend, "fill")(PAGE // 4, earlier, 0xFFFFFFFF)
    earlier.free()
    region = backend.allocate(400)
    kernel(backend, "fill")(100, region, 5)
    assert backend.stats().upstream_allocations == 1
    with open(os.dup(region.fileno()), "rb") as theirs:
        region.free()
        write(backend.allocate(400), 6)
        assert np.frombuffer(theirs.read(), np.uint32).tolist() == [5] * 100 + [0] * (
            PAGE // 4 - 100
        )
    backend.close()
    assert open_descriptors() <= baseline


def test_only_a_whole_descriptor_region_has_a_descriptor(open_backend):
    with pytest.raises(ac.AllocatorError, match="no descriptor"):
        open_backend("host").allocate(8).fileno()
    with pytest.raises(ac.AllocatorError, match="subregion"):
        open_backend("host-memfd").allocate(8).subregion(0, 4).fileno()


def test_a_descriptors_other_users_and_kernels_see_each_other(open_backend, setup):
    backend = open_backend(setup, "memfd")
    region = backend.allocate(4)
    os.pwrite(region.fileno(), np.uint32(41).tobytes(), 0)
    kernel(backend, "add")(1, region, region, 1)
    backend.finish()
    assert os.pread(region.fileno(), 4, 0) == np.uint32(42).tobytes()


class CarveOut(ac.ICustomAllocator):
    """The lowest gap that fits, in one fixed range."""

    def __init__(self, size):
        # Shared, as a device's is. The kernel would join a private mapping to its neighbours.
        self.pages = np.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_SHARED), np.uint8)
        self.taken = {self.pages.ctypes.data + size: 0}

    def allocate(self, size, alignment):
        address = self.pages.ctypes.data
        for start in sorted(self.taken):
            address += -address % max(alignment, 64)
            if address + size <= start:
                self.taken[address] = size
                return address
            address = start + self.taken[start]
        raise MemoryError

    def free(self, handle):
        del self.taken[handle]

    def GetMemorySourceType(self):
        return ac.MemorySource.Malloc


def test_a_carve_out_holds_as_much_as_with_no_pool():
    def live_when_full(seed, pool):
        rng, live, allowed = random.Random(seed), [], 12 * MIB
        with ac.open_backend("host", CarveOut(48 * MIB), pool=pool) as backend:
            while True:
                size, allowed = int(2 ** rng.uniform(12, 21.5)), allowed + 24 * KIB
                while sum(region.size for region in live) + size > allowed:
                    live.pop(rng.randrange(len(live)))
                try:
                    live.append(backend.allocate(size))
                except ac.OutOfMemoryError:
                    return backend.stats().live_bytes

    pooled, direct = (sum(live_when_full(seed, pool) for seed in range(6)) for pool in (1, 0))
    assert pooled >= 0.95 * direct


def test_sets_of_sizes_that_cannot_share_slabs_stop_calling_the_plugin(open_backend):
    backend, calls = open_backend("host", Ledger(), cache_seconds=None), []
    for _ in range(5):
        for sizes in ([1000] * 20_000, [30 * MIB], [64 * KIB] * 400):
            regions = [backend.allocate(size) for size in sizes]
            regions.clear()
        calls.append(backend.stats().upstream_allocations)
    assert calls[3] == calls[4]


def test_small_sizes_that_take_turns_each_keep_a_block(open_backend):
    backend = open_backend("host", Ledger())

    def addresses():
        return [np.asarray(backend.allocate(size * KIB)).ctypes.data for size in (1, 20, 30, 50)]

    addresses()
    assert len(set(addresses())) == 4
    assert backend.stats().reserved_bytes <= MIB + 128 * KIB


def test_a_program_that_repeats_itself_stops_calling_a_plugin_without_purge(open_backend):
    backend, calls = open_backend("host", Ledger(), cache_seconds=None), []
    for _ in range(8):
        WORKLOADS["replay"](WORKLOADS["decoding"](2027), backend.allocate)
        calls.append(backend.stats().upstream_allocations)
    assert calls[1] == calls[-1]
