import contextlib

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array
import pytest
from pyopencl.scan import InclusiveScanKernel
from pyopencl.tools import ImmediateAllocator, MemoryPool

import allocator_core as ac
from support import Ledger, held


@pytest.mark.parametrize("count", [1, 20_001])
def test_expressions_reductions_and_scans_run_on_the_backend(opencl, count):
    numbers = np.arange(count, dtype=np.int32) % 100
    x = cl_array.to_device(opencl.queue, numbers, allocator=ac.pyopencl_allocator(opencl))
    y = x * 2 + x
    assert (opencl.stats().live_regions, y.data.size) == (2, numbers.nbytes)
    assert cl_array.sum(y).get() == numbers.sum() * 3
    scanned = InclusiveScanKernel(opencl.context, np.int32, "a + b", neutral="0")(y)
    assert np.array_equal(scanned.get(), np.cumsum(numbers * 3))
    del x, y, scanned
    assert opencl.stats().live_regions == 0


def test_arrays_never_overlap(open_backend):
    backend = open_backend("opencl")
    allocator = ac.pyopencl_allocator(backend)
    arrays = [
        cl_array.to_device(backend.queue, np.full(size, index, "u1"), allocator=allocator)
        for index, size in enumerate([65535, 65536, 66000, 67583, 131072, 135000] * 8)
    ]
    assert all((array.get() == index).all() for index, array in enumerate(arrays))


def test_a_queued_loop_holds_no_more_than_pyopencls_pool(opencl):
    pool = MemoryPool(ImmediateAllocator(opencl.queue))
    for allocator in (ac.pyopencl_allocator(opencl), pool):
        x = a = cl_array.to_device(opencl.queue, np.ones(1 << 16, "f4"), allocator=allocator)
        # NVIDIA's driver crashes if pyopencl's pool grows on a queue that is held.
        with contextlib.nullcontext() if allocator is pool else held(opencl.queue):
            for _ in range(30):
                x = x * 1 + a
        assert (x.get() == 31).all()
    assert opencl.stats().peak_reserved_bytes <= pool.managed_bytes


def test_memory_busy_on_a_named_queue_is_not_reused(open_backend):
    backend = open_backend("opencl")
    queue = cl.CommandQueue(backend.context)
    allocator = ac.pyopencl_allocator(backend, queue)
    with held(queue):
        cl_array.empty(queue, 1000, np.uint8, allocator=allocator).fill(7)
        region = backend.allocate(1000)
        with region.map("discard") as array:
            array[:] = 1
    queue.finish()
    with region.map("r") as array:
        assert (array == 1).all()


def test_arrays_outlive_the_backend():
    ledger = Ledger()
    with ac.open_backend("opencl", ledger) as backend:
        x = cl_array.to_device(backend.queue, np.arange(9), ac.pyopencl_allocator(backend))
    assert x.get().sum() == 36
    del x
    assert not ledger.live


def test_the_whole_limit_is_usable_and_no_more(open_backend):
    allocator = ac.pyopencl_allocator(open_backend("opencl", limit=1 << 20))
    whole = allocator(np.int64(1 << 20))
    with pytest.raises(ac.OutOfMemoryError):
        allocator(whole.size // 2)


def test_another_backend_is_refused(open_backend):
    with pytest.raises(TypeError, match="opencl"):
        ac.pyopencl_allocator(open_backend("host"))
