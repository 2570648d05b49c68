import gc
import importlib
import random
import sys
import threading
import tracemalloc

import numpy as np
import pytest

import allocator_core as ac
from support import KIB, MIB, kernel, read, run_python, write


def this_line():
    return sys._getframe(1).f_lineno


@pytest.fixture
def host(open_backend):
    return open_backend("host")


@pytest.mark.guest
def test_live_regions_name_the_users_line(backend):
    with ac.Tracer(backend) as tracer:
        _small, first = backend.allocate(100), this_line()
        _large, second = backend.tensor((64, 64), np.float32), this_line()
        backend.allocate(MIB)
    trace = tracer.snapshot()
    name = "test_live_regions_name_the_users_line"
    assert [(region.site, region.size) for region in trace.live_regions()] == [
        ((__file__, second, name), 16 * KIB),
        ((__file__, first, name), 100),
    ]
    assert trace.peak_bytes == backend.stats().peak_bytes == MIB + 16 * KIB + 100
    assert [usage.bytes for usage in trace.peak_by_site()] == [MIB, 16 * KIB, 100]


def test_memory_is_live_while_an_array_or_a_subregion_holds_it(host):
    tracer = ac.Tracer(host)
    array = host.allocate(300).map().array
    part = host.allocate(200).subregion(0, 1)
    assert [region.size for region in tracer.snapshot().live_regions()] == [300, 200]
    del array, part
    assert tracer.snapshot().live_regions() == []


def test_numpy_arrays_name_the_users_line(host):
    with ac.use_for_numpy(host):
        np.empty(100, np.uint8)  # leaves a spare, which the pool doesn't hand out itself
        with ac.Tracer(host) as tracer:
            _small, first = np.empty(100, np.uint8), this_line()
            _large, second = np.linspace(0, 1, 10_000), this_line()
            np.empty(100, np.uint8)
    live = [(region.site[:2], region.size) for region in tracer.snapshot().live_regions()]
    assert live == [((__file__, second), 80_000), ((__file__, first), 100)]


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """A package that allocates two calls down, the inner in generated code."""
    folder = tmp_path / "site-packages"
    folder.mkdir()
    (folder / "installed_reader.py").write_text(
        "def load(allocate, keep): keep(eval('lambda f: f(100)', {})(allocate))\n"
    )
    monkeypatch.syspath_prepend(folder)
    yield importlib.import_module("installed_reader")
    del sys.modules["installed_reader"]


def test_an_installed_packages_allocation_names_the_users_line(host, installed):
    kept = []
    with ac.Tracer(host) as tracer:
        _, line = installed.load(host.allocate, kept.append), this_line()
    assert [region.site[:2] for region in tracer.snapshot().live_regions()] == [(__file__, line)]


def test_an_installed_program_names_its_own_line(host, installed):
    kept = []
    with ac.Tracer(host) as tracer:
        thread = threading.Thread(target=installed.load, args=(host.allocate, kept.append))
        thread.start()
        thread.join()
    assert [r.site for r in tracer.snapshot().live_regions()] == [(installed.__file__, 1, "load")]


def test_pyopencl_arrays_name_the_users_line(opencl):
    import pyopencl.array

    allocator = ac.pyopencl_allocator(opencl)
    with ac.Tracer(opencl) as tracer:
        x, first = pyopencl.array.zeros(opencl.queue, 100, "f4", allocator=allocator), this_line()
        _y, second = 2 * x + x, this_line()
        opencl.finish()
    live = [(region.site[:2], region.size) for region in tracer.snapshot().live_regions()]
    assert live == [((__file__, first), 400), ((__file__, second), 400)]


def test_every_copy_has_its_line_and_cause(open_backend):
    backend = open_backend("opencl-cl_mem")
    region, add = backend.allocate(4 * KIB), kernel(backend, "add")
    with ac.Tracer(backend, history=3) as tracer:
        for _ in range(5):
            write(region, 1)
            _, launch = add((KIB,), region, region, 1), this_line()
            read(region)
    trace = tracer.snapshot()
    causes = ["to the device", "from the device", "to the device"]
    assert [(copy.size, copy.cause) for copy in trace.copies()] == [(4 * KIB, c) for c in causes]
    assert trace.copies()[0].site[:2] == (__file__, launch)
    assert [(total.copies, total.bytes) for total in trace.copies_by_site()] == [(5, 20 * KIB)] * 2
    assert backend.stats().copied_bytes == 40 * KIB


def test_stopping_or_closing_keeps_what_was_live(host):
    stopped, closed = ac.Tracer(host), ac.Tracer(host)
    first = host.allocate(10)
    stopped.stop()
    second = host.allocate(20)
    first.free()
    host.allocate(30).map()
    host.close()
    del second
    assert [region.size for region in stopped.snapshot().live_regions()] == [10]
    assert [region.size for region in closed.snapshot().live_regions()] == [20]


def test_regions_from_before_count_in_the_peak_but_are_not_listed(host):
    earlier = host.allocate(1000)
    tracer = ac.Tracer(host)
    _later = host.allocate(10)
    del earlier
    trace = tracer.snapshot()
    assert (trace.peak_bytes, [region.size for region in trace.live_regions()]) == (1010, [10])


@pytest.mark.parametrize("history", [0, 50, 10_000])
@pytest.mark.parametrize("pool", [True, False])
def test_figures_stay_exact_beyond_the_history(open_backend, history, pool):
    backend, choose = open_backend("host", pool=pool), random.Random(history)
    tracer = ac.Tracer(backend, history=history)
    live, at_peak, total = [], [], 0
    for step in range(6000):
        if live and choose.random() < (0.45 if step < 3000 else 0.53):
            live.pop(choose.randrange(len(live)))
        else:
            live.append(backend.allocate(choose.randrange(1, 50_000)))
            total += live[-1].size
            at_peak = max(at_peak, [region.size for region in live], key=sum)
    trace = tracer.snapshot()
    assert sorted(r.size for r in trace.live_regions()) == sorted(r.size for r in live)
    assert sorted(trace.rows_at("regions", trace.peak_ns)["size"]) == sorted(at_peak)
    assert trace.peak_bytes == sum(at_peak)
    assert trace.allocated_by_site()[0].bytes == total
    assert len(trace.tables["regions"]) <= history + len(at_peak) + len(live)
    stats, samples = backend.stats(), trace.tables["samples"]
    assert samples["most_reserved"].max() == stats.peak_reserved_bytes
    assert trace.rows_at("slabs", trace.duration_ns)["size"].sum() == stats.reserved_bytes
    assert samples[-1]["live"] == stats.live_bytes


def test_a_long_trace_stops_growing(host):
    tracer = ac.Tracer(host, history=100)
    tracemalloc.start()
    try:
        for _ in range(50_000):
            host.allocate(64)
        grown = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert grown < 300 * KIB
    assert tracer.snapshot().allocated_by_site()[0].regions == 50_000


def test_recording_a_free_runs_no_python_code_and_starts_no_collection():
    run_python("""
        import sys
        backend = ac.open_backend("host")
        tracer, heard = ac.Tracer(backend), []
        regions = [backend.allocate(64) for _ in range(100)]
        def fresh_frame():
            heard.clear()
            regions.pop()
            return len(heard)
        gc.callbacks.append(lambda *_: heard.append("collection"))
        sys.addaudithook(lambda event, _: heard.append(event))
        gc.set_threshold(1)
        assert not any(fresh_frame() for _ in range(100))
        assert gc.isenabled()
    """)


def test_threads_keep_the_books_straight(host):
    def churn():
        for size in range(1, 3000):
            host.allocate(size)

    with ac.Tracer(host) as tracer:
        threads = [threading.Thread(target=churn) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            tracer.snapshot()
            thread.join()
    trace = tracer.snapshot()
    assert [usage.regions for usage in trace.allocated_by_site()] == [4 * 2999]
    assert trace.live_regions() == []


def test_finalisers_that_allocate_and_ctrl_c_leave_the_books_straight():
    run_python("""
        import signal
        backend = ac.open_backend("host")
        tracer, kept = ac.Tracer(backend, history=10), []
        class Garbage:
            def __del__(self):
                kept.append(backend.allocate(7))
        gc.set_threshold(5)
        for _ in range(3000):
            cycle = Garbage()
            cycle.itself = cycle
            backend.allocate(64)
        del cycle
        gc.collect()
        def interrupt(*_):
            armed.clear()
            raise KeyboardInterrupt
        signal.signal(signal.SIGALRM, interrupt)
        for turn in range(200):
            try:
                armed = [True]
                signal.setitimer(signal.ITIMER_REAL, 1e-5 * (1 + turn))
                while armed:
                    backend.allocate(64)
            except KeyboardInterrupt:
                pass
        trace = tracer.snapshot()
        assert [region.size for region in trace.live_regions()] == [7] * 3000
        assert trace.tables["samples"]["live"][-1] == backend.stats().live_bytes == 21_000
    """)


def test_a_dropped_tracer_stops_recording(host):
    recorder = ac.Tracer(host)._recorder
    gc.collect()
    host.allocate(1)
    recorder.drain()
    assert not recorder.tables.sites


@pytest.mark.parametrize(
    ("history", "error"), [(-1, ValueError), (10**9, ValueError), (1.5, TypeError)]
)
def test_a_bad_history_is_refused(host, history, error):
    with pytest.raises(error, match="history"):
        ac.Tracer(host, history=history)
