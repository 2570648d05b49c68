import contextlib
import time
import tracemalloc

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array
import pytest
from pyopencl.scan import InclusiveScanKernel
from pyopencl.tools import ImmediateAllocator, MemoryPool

import allocator_core as ac
from support import MIB, Ledger, held, run_python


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


@pytest.mark.parametrize("size", [1 << 18, 1 << 20, 1_000_000])
@pytest.mark.unified_memory
def test_operands_on_a_cpu_start_in_different_cache_sets(open_backend, size):
    backend = open_backend("opencl")
    if not backend.device.type & cl.device_type.CPU:
        pytest.skip("only a CPU's arrays are staggered")
    allocator = ac.pyopencl_allocator(backend)
    maps = [
        cl_array.empty(backend.queue, size, "u1", allocator=allocator).map_to_host() for _ in "abcd"
    ]
    assert len({mapped.ctypes.data % 4096 for mapped in maps}) == 4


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


@pytest.mark.parametrize("named", [True, False])
def test_memory_busy_on_the_arrays_own_queue_is_not_reused(open_backend, named):
    backend = open_backend("opencl")
    queue = cl.CommandQueue(backend.context)
    allocator = ac.pyopencl_allocator(backend, queue if named else None)
    with held(queue):
        cl_array.empty(queue, 1000, np.uint8, allocator=allocator).fill(7)
        region = backend.allocate(1000)
        with region.map("discard") as array:
            array[:] = 1
    queue.finish()
    with region.map("r") as array:
        assert (array == 1).all()


def test_a_queue_that_joins_later_follows_the_earlier_owner(open_backend):
    backend = open_backend("opencl")
    allocator, other = ac.pyopencl_allocator(backend), cl.CommandQueue(backend.context)
    with held(backend.queue):
        cl_array.empty(backend.queue, 1000, np.uint8, allocator=allocator).fill(7)
        heir = cl_array.empty(backend.queue, 1000, np.uint8, allocator=allocator)
        backend.add_queue(other)
        heir.with_queue(other).fill(1)
        other.flush()
        time.sleep(0.05)
    backend.finish()
    assert (heir.get() == 1).all()


def test_queues_that_are_gone_are_forgotten(open_backend):
    backend = open_backend("opencl")
    allocator = ac.pyopencl_allocator(backend)
    for _ in range(50):
        cl_array.empty(cl.CommandQueue(backend.context), 9, np.uint8, allocator=allocator)
        backend.trim()
    # The driver lets go of a queue a moment after its last command has ended.
    time.sleep(0.2)
    backend.add_queue(cl.CommandQueue(backend.context))
    assert len(backend._queues.others) < 10


def test_arrays_of_changing_sizes_share_busy_memory_and_make_no_region(open_backend):
    backend, regions = open_backend("opencl"), []
    allocate = backend.allocate
    backend.allocate = lambda size: regions.append(size) or allocate(size)
    allocator = ac.pyopencl_allocator(backend)
    for _ in range(20):
        regions.clear()
        for size in (7 * MIB, 3 * MIB, 6 * MIB, 5 * MIB, 4 * MIB):
            allocator(size)
    del backend.allocate
    assert len(regions) <= 2  # Two sizes may meet in the table of sub-buffers.


def test_a_map_outlives_its_array(opencl):
    allocator = ac.pyopencl_allocator(opencl)
    mapped = cl_array.to_device(opencl.queue, np.arange(999), allocator).map_to_host()
    for _ in range(3):
        cl_array.zeros(opencl.queue, 999, np.int64, allocator=allocator).finish()
        opencl.trim()
    assert opencl.stats().live_regions == 1
    assert np.array_equal(mapped, np.arange(999))
    del mapped
    opencl.finish()
    assert opencl.stats().live_regions == 0


def test_tracemalloc_follows_arrays_on_the_same_memory(open_backend):
    backend = open_backend("opencl")
    allocator = ac.pyopencl_allocator(backend)

    def traced():
        only_regions = tracemalloc.DomainFilter(True, ac.TRACEMALLOC_DOMAIN)
        return [
            each.size for each in tracemalloc.take_snapshot().filter_traces([only_regions]).traces
        ]

    tracemalloc.start()
    try:
        for _ in range(3):
            buffer = allocator(1000)
            assert traced() == [1000]
            del buffer
            assert traced() == []
    finally:
        tracemalloc.stop()


UNTIL_FREED = """
        deadline = time.monotonic() + 10
        while ledger.live and time.monotonic() < deadline:
            time.sleep(0.001)
        assert not ledger.live
"""


@pytest.mark.parametrize("ending", ["del x; backend.close()", "backend.close(); del x"])
def test_a_map_outlives_the_backend(ending):
    run_python(f"""
        import time, pyopencl.array as cl_array
        ledger = Ledger()
        backend = ac.open_backend("opencl", ledger)
        x = cl_array.to_device(backend.queue, np.arange(999), ac.pyopencl_allocator(backend))
        mapped = x.map_to_host()
        {ending}
        assert ledger.live and np.array_equal(mapped, np.arange(999))
        del mapped{UNTIL_FREED}
    """)


@pytest.mark.parametrize(
    "ending", ["del x; backend.trim()", "del x; backend.close()", "backend.close(); del x"]
)
@pytest.mark.unified_memory
def test_a_command_on_an_unknown_queue_keeps_the_plugins_memory(ending):
    run_python(f"""
        import time, pyopencl as cl, pyopencl.array as cl_array
        ledger = Ledger()
        backend = ac.open_backend("opencl", ledger)
        from allocator_core.backends.opencl.queue_watch import private_queue
        unknown = private_queue(backend.context, backend.device, 0)
        x = cl_array.empty(backend.queue, MIB, "u1", allocator=ac.pyopencl_allocator(backend))
        with held(unknown):
            x.with_queue(unknown).fill(7)
            {ending}
            assert ledger.live
        unknown.finish(){UNTIL_FREED}
    """)


@pytest.mark.parametrize(
    "ending", ["del x; backend.trim()", "del x; backend.close()", "backend.close(); del x"]
)
@pytest.mark.unified_memory
def test_a_command_on_a_queue_that_nobody_named_keeps_the_plugins_memory(ending):
    run_python(f"""
        import time, pyopencl as cl, pyopencl.array as cl_array
        ledger, seen = Ledger(), []
        backend = ac.open_backend("opencl", ledger)
        x = cl_array.empty(backend.queue, MIB, "u1", allocator=ac.pyopencl_allocator(backend))
        gate = cl.UserEvent(backend.context)
        late = cl.enqueue_fill_buffer(
            cl.CommandQueue(backend.context), x.data, np.uint8(7), 0, MIB, wait_for=[gate]
        )
        soon(lambda: (seen.append(len(ledger.live)), gate.set_status(0)))
        {ending}
        late.wait()
        assert seen == [1]{UNTIL_FREED}
    """)


def test_exit_with_arrays_and_maps_still_held_is_quiet():
    run_python("""
        import warnings, pyopencl as cl, pyopencl.array as cl_array
        warnings.simplefilter("ignore", cl.CompilerWarning)
        backend = ac.open_backend("opencl", Ledger())
        x = cl_array.to_device(backend.queue, np.arange(MIB), ac.pyopencl_allocator(backend))
        maps = x.map_to_host(), (x + 1).map_to_host()
    """)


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


def recycled(backend, size=40_000):
    """A buffer of 7s on a block that has served such an array before, and so has no region."""
    allocator = ac.pyopencl_allocator(backend)
    for _ in range(3):
        allocator(size)
    buffer = allocator(size)
    cl.enqueue_fill_buffer(backend.queue, buffer, np.uint8(7), 0, size)
    return buffer


@pytest.mark.parametrize("holder", ["slice", "map", "import"])
def test_a_recycled_buffer_is_kept_by_what_is_made_of_it(opencl, holder):
    buffer, values = recycled(opencl), np.zeros(64, np.uint8)
    if holder == "map":
        kept = cl.enqueue_map_buffer(opencl.queue, buffer, cl.map_flags.READ, 0, 64, np.uint8)[0]
    else:
        kept = buffer[:64] if holder == "slice" else opencl.import_memory(buffer)
    del buffer
    heir = ac.pyopencl_allocator(opencl)(40_000)
    cl.enqueue_fill_buffer(opencl.queue, heir, np.uint8(9), 0, heir.size).wait()
    if holder == "slice":
        cl.enqueue_copy(opencl.queue, values, kept)
    else:
        values = np.array(kept)
    assert set(values) == {7}
    del kept, heir
    opencl.finish()
    opencl.trim()
    assert opencl.stats().reserved_bytes == 0


def test_a_recycled_buffer_outlives_the_backend():
    ledger, values = Ledger(), np.zeros(40_000, np.uint8)
    with ac.open_backend("opencl", ledger) as backend:
        buffer = recycled(backend)
    cl.enqueue_copy(backend.queue, values, buffer)
    assert ledger.live
    del buffer
    assert (set(values), ledger.live) == ({7}, {})


def test_a_queue_made_after_a_recycled_buffer_follows_its_earlier_owner(opencl):
    values = np.zeros(40_000, np.uint8)
    recycled(opencl)
    with held(opencl.queue):
        recycled(opencl)
        buffer, other = ac.pyopencl_allocator(opencl)(40_000), cl.CommandQueue(opencl.context)
        filled = cl.enqueue_fill_buffer(other, buffer, np.uint8(2), 0, buffer.size)
        other.flush()
        time.sleep(0.03)
    filled.wait()
    cl.enqueue_copy(opencl.queue, values, buffer)
    assert set(values) == {2}
