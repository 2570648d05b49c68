"""Eight threads under tracers and guards."""

import contextlib
import ctypes
import random

import numpy as np
import pytest

import allocator_core as ac
from support import KIB, Ledger
from together import THREADS, live_regions, together

SIZES = 64, 4 * KIB, 100 * KIB


def churn(backend, shared, seed, steps):
    """Replace regions and arrays that any thread may have made. Yields each one's size."""
    rng = random.Random(seed)
    with ac.use_for_numpy(backend):
        for _ in range(steps):
            size = rng.choice(SIZES)
            new = backend.allocate(size) if rng.randrange(2) else np.empty(size, "u1")
            shared[rng.randrange(len(shared))] = new
            yield size


@pytest.mark.parametrize("history", [0, 10_000])
@pytest.mark.parametrize("allocator", ["aligned_malloc", Ledger])
def test_a_trace_counts_every_threads_regions(open_backend, allocator, history):
    allocator = Ledger() if allocator is Ledger else allocator
    backend, shared = open_backend("host", allocator, cache_seconds=0.002), [None] * 32
    tracer = ac.Tracer(backend, history=history)

    def work(seed):
        return sum(churn(backend, shared, seed, 400))

    total = sum(together(work))
    assert live_regions(backend) == len(shared)
    trace = tracer.snapshot()
    usages = trace.allocated_by_site()
    assert sum(usage.regions for usage in usages) == THREADS * 400
    assert sum(usage.bytes for usage in usages) == total
    assert sorted(each.size for each in trace.live_regions()) == sorted(e.size for e in shared)
    assert sum(usage.bytes for usage in trace.peak_by_site()) == trace.peak_bytes
    assert trace.peak_bytes <= backend.stats().peak_bytes


def test_a_snapshot_is_of_one_moment(open_backend):
    backend, shared = open_backend("host"), [None] * 32
    tracer = ac.Tracer(backend)

    def work(seed):
        if seed % 2:
            return list(churn(backend, shared, seed, 1000))
        for _ in range(20):
            trace = tracer.snapshot()
            regions = trace.tables["regions"]
            assert sum(usage.regions for usage in trace.allocated_by_site()) == len(regions)
            assert sum(e.size for e in trace.live_regions()) == trace.tables["samples"]["live"][-1]
            assert len(set(regions["start"].tolist())) == len(regions)
        return None

    together(work)


def test_tracers_come_and_go_while_threads_allocate(open_backend):
    backend, shared = open_backend("host", cache_seconds=0.002), [None] * 8
    tracers, kept = [ac.Tracer(backend) for _ in range(2)], []

    def work(seed):
        rng = random.Random(seed)
        for _ in churn(backend, shared, seed, 400):
            slot = rng.randrange(len(tracers))
            match rng.randrange(40):
                case 0 | 1:
                    tracers[slot] = ac.Tracer(backend)
                case 2 | 3:
                    tracers[slot].stop()
                case 4:
                    assert tracers[slot].snapshot().tables["samples"]["least_live"].min() >= 0
        kept.append(ac.Tracer(backend))

    together(work)
    shared.clear()
    assert live_regions(backend) == 0
    for tracer in kept:
        trace = tracer.snapshot()
        assert (trace.live_regions(), trace.tables["samples"]["live"][-1]) == ([], 0)


def test_a_backend_closes_while_threads_are_traced(open_backend):
    for _ in range(10):
        backend, shared = open_backend("host", Ledger()), [None] * 8
        tracer = ac.Tracer(backend)

        def work(seed, backend=backend, shared=shared):
            with contextlib.suppress(ac.BackendUnavailableError):
                for step, _ in enumerate(churn(backend, shared, seed, 60)):
                    if (seed, step) == (0, 20):
                        backend.close()

        together(work)
        trace = tracer.snapshot()
        assert sum(e.size for e in trace.live_regions()) == trace.tables["samples"]["live"][-1]
        shared.clear()
        assert live_regions(backend) == 0


def test_each_overrun_is_raised_once_on_some_thread(open_backend):
    backend, faults = open_backend("host", debug=True), []

    def attempt(action, *arguments):
        while True:
            try:
                return action(*arguments)
            except ac.MemoryCorruptionError as error:
                faults.extend(str(error).split("\n"))

    def work(seed):
        for step in range(10):
            region = attempt(backend.allocate, 4 * (1 + 10 * seed + step))
            array = attempt(np.asarray, region)
            with backend._pool.lock:  # Or the overrun itself would race with a look at its guard.
                ctypes.memset(array.ctypes.data + array.size, 1, 1)
            del array
            region.free()
            attempt(backend.finish)

    together(work)
    sizes = [int(fault.partition("region of ")[2].split()[0]) for fault in faults]
    assert sorted(sizes) == list(range(4, 4 * 10 * THREADS + 1, 4))
    assert live_regions(backend) == 0


def test_reports_written_at_once_leave_matplotlibs_settings_alone(open_backend, tmp_path):
    matplotlib = pytest.importorskip("matplotlib")
    tracer = ac.Tracer(open_backend("host"))
    trace = tracer.snapshot()
    with matplotlib.rc_context({"font.family": ["monospace"]}):
        together(lambda seed: seed < 3 and trace.write_report(tmp_path / f"{seed}.html"))
        assert matplotlib.rcParams["font.family"] == ["monospace"]
