import tracemalloc

import numpy as np
import pytest

import allocator_core as ac
from support import MIB


@pytest.fixture
def traced():
    """Starts tracemalloc, after the backend was opened. Gives the regions that it knows."""

    def regions():
        only_regions = tracemalloc.DomainFilter(True, ac.TRACEMALLOC_DOMAIN)
        traces = tracemalloc.take_snapshot().filter_traces([only_regions]).traces
        return sorted((trace.size, trace.traceback[-1].filename) for trace in traces)

    tracemalloc.start()
    yield regions
    tracemalloc.stop()


def test_tracemalloc_sees_a_region_until_its_last_holder_goes(backend, traced):
    region, other = backend.allocate(5 * MIB), backend.allocate(100)
    part = region.subregion(0, 10)
    region.free()
    assert traced() == [(100, __file__), (5 * MIB, __file__)]
    del part
    assert traced() == [(100, __file__)]
    del other
    assert traced() == []


def test_a_numpy_array_is_left_to_numpy_and_a_pyopencl_array_is_not(open_backend, traced):
    backend = open_backend("opencl", "aligned_malloc")
    with ac.use_for_numpy(backend):
        _array = np.empty(1000)
    _buffer = ac.pyopencl_allocator(backend)(300)
    assert traced() == [(300, __file__)]


def test_close_takes_out_all_but_what_an_array_holds(open_backend, traced):
    backend = open_backend("host")
    _region, array = backend.allocate(100), backend.allocate(200).map().array
    backend.close()
    assert traced() == [(200, __file__)]
    del array
    assert traced() == []


def test_tracemalloc_and_a_tracer_come_and_go_in_any_order(open_backend, traced):
    backend = open_backend("host")
    first = backend.allocate(1)
    tracer = ac.Tracer(backend)
    del first
    second = backend.allocate(2)
    tracemalloc.stop()
    third = backend.allocate(3)
    tracemalloc.start()
    _fourth = backend.allocate(4)
    del second, third
    assert traced() == [(4, __file__)]
    assert [region.size for region in tracer.snapshot().live_regions()] == [4]
