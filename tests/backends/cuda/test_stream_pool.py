"""The order of reuse and the amount of memory, on the stand-in, whose streams really run late."""

import os
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import allocator_core as ac
import gpus
from allocator_core_cuda import CudaAllocator
from cuda_clients import CupyClient, TorchClient, ends_while_we_keep_the_gil
from profiles.cuda import ExternalStream, Stream, size_of
from support import MIB, eventually, interrupt, run_python, soon

GIB = 1 << 30
only_torch = pytest.mark.parametrize("kind", [TorchClient])
only_cupy = pytest.mark.parametrize("kind", [CupyClient])


@pytest.fixture
def cuda(cuda_for):
    if gpus.has_cuda():
        pytest.skip("test_pytorch.py has the real libraries")
    return cuda_for("cuda")


@pytest.fixture(params=[TorchClient, CupyClient])
def kind(request):
    return request.param


@pytest.fixture
def client(kind, cuda, open_backend, monkeypatch):
    client = kind(cuda, monkeypatch)
    yield client
    client.free_all()


@pytest.fixture
def start(client, open_backend):
    def open_and_use(allocator=None, **options):
        client.use(backend := open_backend("cuda-cuda", allocator, **options))
        return backend

    return open_and_use


def reserved(backend):
    """`stats` would do the background thread's work."""
    return backend._pool.reserved_bytes


@pytest.mark.parametrize("size", [100, 3 * MIB])
def test_a_freed_block_goes_at_once_to_its_stream_with_no_call_to_the_driver(
    cuda, client, start, size
):
    backend, stream = start(cache_seconds=None), cuda.new_stream()
    first = client.allocate(size, stream)
    with stream.held():
        stream.fill(*first.span, 1)
        calls = cuda.calls
        with client.on(stream):
            first.free()
        second = client.allocate(size, stream)
        assert (second.address, cuda.calls) == (first.address, calls)
    assert second.address % 512 == 0
    assert backend.stats().live_regions == 1


@only_torch
@pytest.mark.parametrize("step", ["allocate", "record_stream", "free"])
def test_pytorchs_functions_need_no_gil(cuda, client, start, step):
    backend, stream = start(cache_seconds=None), cuda.new_stream()
    array = client.allocate(1024)
    client.hooks["record_stream"](array.address, stream.ptr)
    assert ends_while_we_keep_the_gil(
        *{
            "allocate": (client._allocate, 1024, 0, 0),
            "record_stream": (client.hooks["record_stream"], array.address, stream.ptr),
            "free": (client._free, array.address, 1024, 0, 0),
        }[step]
    )
    assert backend.stats().live_regions == {"allocate": 2, "record_stream": 1, "free": 0}[step]
    if step == "allocate":
        client._free(array.address + 1024, 1024, 0, 0)


@pytest.mark.parametrize("limit", [None, 8 * MIB])
def test_another_stream_never_sees_a_late_write(cuda, client, start, limit):
    backend, late, other = start(limit=limit), cuda.new_stream(), cuda.new_stream()
    with late.held():
        first = client.allocate(8 * MIB, late)
        late.fill(*first.span, 1)
        first.free()
        second = client.allocate(8 * MIB, other)  # The host doesn't wait, even at the limit.
        assert second.overlaps(first) == bool(limit)
        other.fill(*second.span, 2)
        time.sleep(0.02)
    late.synchronize()
    assert other.read(*second.span).result() == {2}
    assert backend.stats().live_bytes == 8 * MIB


@pytest.mark.parametrize("limit", [None, 8 * MIB])
def test_a_block_that_another_stream_used_waits_for_that_too(cuda, client, start, limit):
    start(limit=limit)
    home, late = cuda.streams[0], cuda.new_stream()
    with late.held() as let_go:
        first = client.allocate(8 * MIB)
        late.fill(*first.span, 1)
        client.free_after_use_on(first, late)
        if limit:
            soon(let_go)
        second = client.allocate(8 * MIB)
        home.fill(*second.span, 2)
        home.synchronize()
    late.synchronize()
    assert home.read(*second.span).result() == {2}
    assert second.overlaps(first) == bool(limit)


def test_a_block_that_the_default_stream_used_waits_for_that(cuda, client, start):
    start()
    home, late = cuda.new_stream(), cuda.streams[0]
    with late.held():
        first = client.allocate(8 * MIB, home)
        late.fill(*first.span, 1)
        client.free_after_use_on(first, late)
        assert not client.allocate(8 * MIB, home).overlaps(first)


@only_torch
@pytest.mark.parametrize("has_foreign_stream", [False, True])
def test_a_block_waits_for_a_stream_of_another_gpu(cuda, client, start, has_foreign_stream):
    cuda.gpus, late = 2, cuda.new_stream()
    late.device = 1
    backend, _ = start(cache_seconds=0.01), start(CudaAllocator(1))
    with late.held():
        array = client.allocate(8 * MIB)
        if has_foreign_stream:
            client.hooks["record_stream"](array.address, cuda.new_stream(kind=ExternalStream).ptr)
        late.fill(*array.span, 1)
        client.free_after_use_on(array, late)
        time.sleep(0.1)
        assert reserved(backend) == 8 * MIB


def test_a_region_gets_a_librarys_memory_only_after_its_work(cuda, client, start):
    backend, late = start(limit=8 * MIB), cuda.new_stream()
    with late.held() as let_go:
        array = client.allocate(8 * MIB, late)
        late.fill(*array.span, 1)
        array.free()
        soon(let_go)
        tensor = backend.tensor(8 * MIB, "uint8")
        assert all(each.done() for each in late.work)
    with pytest.raises(client.exhaustion):
        client.allocate(MIB)
    tensor.free()
    client.allocate(8 * MIB)


def test_both_libraries_use_the_same_bytes(cuda, open_backend, monkeypatch):
    backend = open_backend("cuda-cuda")
    clients = TorchClient(cuda, monkeypatch), CupyClient(cuda, monkeypatch)
    for client, sizes in zip(clients, [[50 * MIB] * 20, [1000 * MIB]], strict=True):
        client.use(backend)
        for size in sizes:
            client.allocate(size)
        client.free_all()
    assert backend.stats().peak_bytes == 1000 * MIB
    assert backend.stats().peak_reserved_bytes <= 1032 * MIB


@pytest.mark.parametrize("options", [{"cache_seconds": 0.01}, {"cache_limit": 0}, {"pool": False}])
def test_memory_goes_back_by_itself_but_not_under_running_work(cuda, client, start, options):
    backend, late = start(**options), cuda.new_stream()
    with late.held():
        array = client.allocate(40 * MIB, late)
        late.fill(array.address, MIB, 1)
        array.free()
        time.sleep(0.1)
        assert reserved(backend) == 40 * MIB
    eventually(lambda: reserved(backend) == 0)
    assert not cuda.mappings


def test_a_busy_stream_gives_back_what_it_no_longer_needs(client, start):
    backend = start(cache_seconds=0.02)
    client.allocate(GIB).free()
    eventually(lambda: client.allocate(2 * MIB).free() or reserved(backend) <= 64 * MIB)


def test_small_live_blocks_hold_little(cuda, client, start):
    backend, streams = start(cache_seconds=0.01), [cuda.streams[0], cuda.new_stream()]
    large = []
    for index in range(20):
        large.append(client.allocate(100 * MIB, streams[index % 2]))
        client.allocate(100, streams[index % 2])
    for array in large:
        array.free()
    eventually(lambda: reserved(backend) <= 4 * MIB)


@only_torch
def test_blocks_of_a_few_mib_hold_none_of_a_large_pools_pieces(client, start):
    backend, large = start(), []
    for _ in range(100):
        large.append(client.allocate(200 * MIB))
        client.allocate(2 * MIB)
    for array in large:
        array.free()
    backend.trim()
    assert reserved(backend) <= 300 * MIB


def test_an_unpooled_backend_reuses_nothing(client, start):
    backend = start(pool=False)
    kept = client.allocate(100)
    for _ in range(3):
        client.allocate(100).free()
    assert backend.stats().upstream_allocations == 4
    assert backend.stats().live_bytes in (kept.size, 512)


@pytest.mark.parametrize("bound", ["limit", "device"])
def test_exhaustion_is_the_librarys_own_error_and_loses_nothing(cuda, client, start, bound):
    backend = start(limit=256 * MIB if bound == "limit" else None)
    cuda.capacity = 256 * MIB if bound == "device" else cuda.capacity
    arrays = [client.allocate(32 * MIB) for _ in range(8)]
    for size in (MIB, 100, 1 << 60):
        with pytest.raises(client.exhaustion):
            client.allocate(size)
    for array in arrays[::2]:
        array.free()
    with pytest.raises(client.exhaustion):
        client.allocate(130 * MIB)
    assert backend.stats().live_bytes == backend.stats().reserved_bytes == 128 * MIB
    client.allocate(128 * MIB)  # No hole was that large.


def test_a_small_block_takes_a_gap_among_large_ones_rather_than_fail(client, start):
    start(limit=4 * MIB)
    client.allocate(3 * MIB)
    client.allocate(100)


@only_torch
def test_garbage_is_collected_before_exhaustion(client, start):
    class Cycle:
        def __del__(self):
            self.array.free()

    start(limit=8 * MIB)
    cycle = Cycle()
    cycle.array, cycle.itself = client.allocate(8 * MIB), cycle
    del cycle
    client.allocate(8 * MIB)


def test_a_graphs_memory_is_its_own_until_it_has_gone(cuda, client, start):
    backend, stream = start(cache_seconds=0.01, limit=16 * MIB), cuda.new_stream()
    older = client.allocate(4 * MIB, stream)
    with client.capture(stream) as graph:
        scratch = client.allocate(4 * MIB)
        for array in (scratch, older):
            stream.fill(*array.span, 1)
            array.free()
        again = client.allocate(4 * MIB)
        assert again.address == scratch.address
    again.free()
    backend.trim()
    later = [client.allocate(4 * MIB, each) for each in (stream, cuda.streams[0])]
    with pytest.raises(client.exhaustion):
        client.allocate(MIB, stream)
    for array in later:
        stream.fill(*array.span, 2)
    stream.launch(graph)
    assert all(stream.read(*array.span).result() == {2} for array in later)
    client.free_all()
    graph.destroy()
    eventually(lambda: reserved(backend) == 0)


def test_a_graph_keeps_an_earlier_graphs_result_that_it_frees(cuda, client, start):
    backend, stream = start(), cuda.new_stream()
    with client.capture(stream) as earlier:
        result = client.allocate(4 * MIB)
    with client.capture(stream) as later:
        stream.fill(*result.span, 1)
        result.free()
    earlier.destroy()
    backend.trim()
    stream.launch(later)
    later.destroy()
    assert not cuda.broken


@only_torch
def test_a_graph_keeps_what_autograds_thread_frees_for_it(cuda, client, start):
    _, stream = start(), cuda.new_stream()
    saved, unrelated = client.allocate(4 * MIB, stream), client.allocate(4 * MIB)
    with client.capture(stream) as graph, ThreadPoolExecutor(1) as autograd:
        autograd.submit(lambda: (saved.free(), unrelated.free())).result()
    later = [client.allocate(4 * MIB, each) for each in (stream, cuda.streams[0])]
    graph.destroy()
    assert not later[0].overlaps(saved)
    assert later[1].overlaps(unrelated)


@only_torch
def test_captures_on_two_threads_each_keep_what_they_free(cuda, client, start):
    start()
    older, graphs = client.allocate(4 * MIB), []

    def capture():
        with client.capture(cuda.new_stream()) as graph:
            graphs.append(graph)

    with client.capture(cuda.new_stream()) as graph, ThreadPoolExecutor(1) as other:
        other.submit(capture).result()
        older.free()
    later = client.allocate(4 * MIB)
    graph.destroy()
    assert not later.overlaps(older)


@pytest.mark.parametrize("limit", [8 * MIB, None])
def test_a_capture_takes_another_streams_memory_only_after_its_work(cuda, client, start, limit):
    start(limit=limit)
    cuda.capacity = 8 * MIB
    late, stream = cuda.new_stream(), cuda.new_stream()
    with late.held() as let_go:
        client.allocate(8 * MIB, late).free()
        soon(let_go)
        with client.capture(stream) as graph:
            client.allocate(2 * MIB)
        assert all(each.done() for each in late.work)
    client.allocate(6 * MIB)
    graph.destroy()


@only_torch
def test_pytorchs_capture_keeps_a_cupy_array_that_it_frees(cuda, client, start, monkeypatch):
    (cupy := CupyClient(cuda, monkeypatch)).use(start())
    older = cupy.allocate(4 * MIB)
    with client.capture(cuda.new_stream()) as graph:
        older.free()
    later = cupy.allocate(4 * MIB)
    graph.destroy()
    cupy.free_all()
    assert not later.overlaps(older)


@only_cupy
def test_memory_goes_back_once_an_external_streams_graph_has_gone(cuda, client, start):
    backend = start()
    with client.capture(cuda.new_stream(kind=ExternalStream)) as graph:
        client.allocate(MIB).free()
    graph.destroy()
    client.allocate(8 * MIB).free()
    backend.trim()
    assert reserved(backend) == 0


@only_torch
def test_graphs_that_share_a_pool_share_its_memory(cuda, client, start):
    backend, stream, graphs = start(), cuda.new_stream(), []
    for pool in [(0, 1), (0, 1), (0, 2)]:
        with client.capture(stream, pool) as graph:
            client.allocate(8 * MIB).free()
        graphs.append(graph)
    for graph, left in zip(graphs, [16, 8, 0], strict=True):
        graph.destroy()
        backend.trim()
        assert reserved(backend) == left * MIB


@only_torch
def test_hits_return_after_a_capture_that_failed(cuda, client, start, monkeypatch):
    start(cache_seconds=None)
    monkeypatch.setattr("allocator_core.interop.torch.pools._CAPTURE_STARTS_WITHIN_SECONDS", 0)
    stream = cuda.new_stream()
    with pytest.raises(KeyError), client.capture(stream):
        raise KeyError
    client.allocate(100, stream).free()
    calls = cuda.calls
    client.allocate(100, stream).free()
    assert cuda.calls == calls


@only_torch
def test_an_external_stream_may_be_destroyed_after_a_capture_that_failed(
    cuda, client, start, monkeypatch
):
    backend, stream = start(), cuda.new_stream(kind=ExternalStream)
    monkeypatch.setattr("allocator_core.interop.torch.pools._CAPTURE_STARTS_WITHIN_SECONDS", 0)
    monkeypatch.setattr("allocator_core.backends.cuda.streams._CAPTURE_SECONDS", 0)
    with pytest.raises(KeyError), client.capture(stream):
        raise KeyError
    stream.destroy()
    client.allocate(100).free()
    assert backend.stats().live_bytes == 0


@only_torch
def test_pytorch_may_free_after_python_has_ended_with_a_capture_open(client):
    run_python("""
        import ctypes, pytest
        from cuda_clients import TorchClient
        from profiles.cuda import Cuda

        client = TorchClient(cuda := Cuda(patch := pytest.MonkeyPatch()), patch)
        client.use(ac.open_backend("cuda"))
        address = client._allocate(100, 0, 0)
        with client.on(cuda.new_stream()):
            client.hooks["begin"](0, 1, 0)
        ctypes.CDLL(None).__cxa_atexit(client._free, ctypes.c_size_t(address), None)
    """)


@pytest.mark.parametrize("blocks_on_legacy", [False, True])
def test_giving_back_spoils_no_capture_that_nobody_announced(cuda, client, start, blocks_on_legacy):
    backend = start(cache_seconds=0.01)
    array = client.allocate(8 * MIB)
    with cuda.new_stream(blocks_on_legacy).capturing():
        array.free()
        time.sleep(0.1)
    eventually(lambda: reserved(backend) == 0)
    assert not cuda.broken


def test_an_external_stream_may_be_destroyed_at_any_time(cuda, client, start):
    backend, stream = start(cache_seconds=0.01), cuda.new_stream(kind=ExternalStream)
    client.allocate(8 * MIB).free()
    with client.capture(stream) as graph:
        client.allocate(MIB).free()
        time.sleep(0.05)
    graph.destroy()
    with stream.held():
        array = client.allocate(8 * MIB, stream)
        stream.fill(*array.span, 1)
        stream.destroy()
        array.free()
        time.sleep(0.05)
    eventually(lambda: reserved(backend) == 0)


@pytest.mark.parametrize("is_replaced", [False, True])
def test_an_array_outlives_close(cuda, client, start, is_replaced):
    backend, late = start(), cuda.new_stream()
    array = client.allocate(4 * MIB)
    client.allocate(64 * MIB).free()
    backend.close()
    assert (backend.stats().live_bytes, backend.stats().reserved_bytes) == (4 * MIB, 4 * MIB)
    with pytest.raises((RuntimeError, ac.BackendUnavailableError), match="closed"):
        client.allocate(100)
    if is_replaced:
        start()
    with late.held():
        late.fill(*array.span, 1)
        client.free_after_use_on(array, late)
        time.sleep(0.05)
    eventually(lambda: reserved(backend) == 0)


def test_each_array_shows_in_a_trace(client, start):
    backend = start()
    client.allocate(100 * MIB).free()
    with ac.Tracer(backend) as tracer:
        client.allocate(70 * MIB).free()
        client.allocate(30 * MIB)
        client.allocate(1024)
        client.allocate(50 * MIB).free()
    snapshot = tracer.snapshot()
    assert snapshot.peak_bytes == 80 * MIB + 1024
    assert backend.stats().live_bytes == 30 * MIB + 1024
    backend._pool.check()


def test_ctrl_c_in_a_miss_arrives_and_loses_nothing(client, start):
    class Interrupted(CudaAllocator):
        def allocate(self, size, alignment):
            interrupt()
            return super().allocate(size, alignment)

    backend = start(Interrupted())
    addresses = []

    def allocate():
        if isinstance(client, TorchClient):  # PyTorch has its tensor before Python code runs again.
            addresses.extend(map(client._allocate, [MIB], [0], [0]))
        else:
            client.allocate(MIB)
        time.sleep(5)

    with pytest.raises(KeyboardInterrupt):
        allocate()
    for address in addresses:
        client._free(address, MIB, 0, 0)
    backend.trim()
    assert reserved(backend) == 0


@only_torch
def test_a_plugins_fault_is_named(client, start):
    class Faulty(CudaAllocator):
        def allocate(self, size, alignment):
            raise LookupError("no such heap")

    start(Faulty())
    with pytest.raises(RuntimeError, match="LookupError: no such heap"):
        client.allocate(100)
    assert client.allocate(0).address == 0


@only_torch
def test_use_for_torch_refuses_what_it_cannot_do(client, start, open_backend):
    with pytest.raises(ac.BackendUnavailableError, match="'cuda' allocator"):
        client.use(open_backend("host"))
    client.has_allocated = True
    with pytest.raises(ac.BackendUnavailableError, match="before anything"):
        start()
    client.has_allocated = False
    client.use(backend := start())
    with pytest.raises(ac.BackendUnavailableError, match="already uses"):
        start()
    backend.close()
    backend = start()
    client.allocate(512)
    assert backend.stats().live_bytes == 512


@only_torch
def test_each_gpu_needs_a_pool_and_peers_may_read_it(cuda, client, start):
    cuda.gpus = 3
    backends = [start()]
    with pytest.raises(RuntimeError, match="GPU 1 has no pool"):
        client.allocate(100, device=1)
    backends += [start(CudaAllocator(device)) for device in (1, 2)]
    arrays = [client.allocate((1 + device) * MIB, device=device) for device in range(3)]
    assert [backend.stats().live_bytes for backend in backends] == [MIB, 2 * MIB, 3 * MIB]
    assert [cuda.readers[array.address] for array in arrays] == [{0, 1}, {0, 1}, {2}]


@only_torch
def test_empty_cache_gives_back(client, start):
    backend = start()
    client.allocate(8 * MIB).free()
    client.hooks["empty_cache"]()
    assert reserved(backend) == 0


@only_torch
def test_a_memory_fraction_is_not_ignored_in_silence(client, start):
    start()
    with pytest.warns(RuntimeWarning, match="limit="):
        client.hooks["fraction"](0.5, 0)


@only_cupy
def test_each_threads_default_stream_is_a_stream_of_its_own(cuda, client, start):
    start(cache_seconds=None)
    cuda.streams[2] = per_thread = Stream(cuda, 2, True)
    (first := client.allocate(MIB, per_thread)).free()
    with ThreadPoolExecutor(1) as thread:
        assert not thread.submit(client.allocate, MIB, per_thread).result().overlaps(first)
    assert client.allocate(MIB, per_thread).address == first.address


@only_cupy
def test_cupys_pool_keeps_its_methods(client, start):
    backend, pool = start(), client.pool
    client.allocate(MIB + 1)
    client.allocate(8 * MIB).free()
    assert (pool.used_bytes(), pool.n_free_blocks()) == (MIB + 512, 1)
    assert pool.total_bytes() == pool.used_bytes() + pool.free_bytes() == reserved(backend)
    pool.free_all_blocks()
    assert pool.total_bytes() == reserved(backend) == 2 * MIB
    pool.set_limit(4 * MIB)
    with pytest.raises(client.exhaustion):
        client.allocate(3 * MIB)
    client.device = 1
    with pytest.raises(ValueError, match="for GPU 0"):
        client.allocate(100)


@only_cupy
def test_streams_that_come_and_go_leave_nothing(cuda, client, start):
    backend = start(cache_seconds=0.01)
    for _ in range(30):
        client.allocate(64 * MIB, cuda.new_stream()).free()
    assert backend.stats().peak_reserved_bytes <= 256 * MIB
    eventually(lambda: len(client.pool.streams.streams.all()) == 1)


@only_torch
def test_a_forked_child_leaves_the_parents_memory_alone(cuda, client, start):
    start()
    array = client.allocate(MIB)
    if not (child := os.fork()):
        array.free()
        try:
            client.allocate(64 * MIB)
        except RuntimeError as error:
            os._exit("fork" not in str(error))
        os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    cuda.streams[0].fill(*array.span, 3)
    assert cuda.streams[0].read(*array.span).result() == {3}


def test_a_forked_child_holds_none_of_the_gpus_memory(client, start):
    """Or else a loader's workers would keep all that the parent gives back."""
    backend = start(cache_seconds=None)
    kept = client.allocate(40 * MIB), backend.allocate(MIB)
    client.allocate(40 * MIB).free()
    exports = [slab.memory.handle for slab in backend._pool.all_slabs()]
    if not (child := os.fork()):
        os._exit(any(map(size_of, exports)))
    assert os.waitpid(child, 0)[1] == 0
    assert sum(map(size_of, exports)) == reserved(backend) > kept[0].size
    assert not any(map(os.get_inheritable, exports))


@only_cupy
def test_a_forked_child_drops_an_array_with_no_call_to_cuda(cuda, client, start):
    start()
    array = client.allocate(MIB)
    if not (child := os.fork()):
        sys.unraisablehook = lambda _: os._exit(1)
        del client._default  # CuPy can't name its stream there.
        array.free()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


def training(client, seed, steps, streams):
    """Large arrays on one stream and a training step on another, at a new size each time."""
    sizes, kept = random.Random(seed), []
    for step in range(steps):
        large, tokens = sizes.randrange(200 * MIB, 900 * MIB), sizes.randrange(2 * MIB, 20 * MIB)
        arrays = [client.allocate(large, streams[0]) for _ in range(4)]
        batch = client.allocate(large // 20, streams[0])
        for array in arrays:
            array.free()
        saved = []
        for factor in [1, 3, 1, 4, 4] * 12:
            scratch = client.allocate(tokens * factor, streams[-1])
            saved.append(client.allocate(tokens * factor, streams[-1]))
            scratch.free()
        for array in reversed(saved):
            array.free()
            if not step:
                kept.append(client.allocate(8 * MIB, streams[-1]))
        batch.free()
        yield


@only_torch
@pytest.mark.parametrize("stream_count", [1, 2])
def test_varying_sizes_need_little_more_than_is_live_and_few_calls(
    cuda, client, start, stream_count
):
    backend = start(cache_seconds=None)
    steps = training(client, 1, 40, [cuda.new_stream() for _ in range(stream_count)])
    calls = [backend.stats().upstream_allocations for _ in steps]
    assert backend.stats().peak_reserved_bytes <= 1.33 * backend.stats().peak_bytes
    assert calls[-1] - calls[19] <= 40
    backend.trim()
    assert reserved(backend) <= 2 * backend.stats().live_bytes


@only_torch
@pytest.mark.parametrize("stream_count", [1, 2])
@pytest.mark.parametrize(("joins", "smaller"), [(True, 16 * MIB), (False, 64 * MIB)])
def test_sizes_that_take_turns_share_their_memory(
    cuda, client, start, joins, smaller, stream_count
):
    backend = start(cache_seconds=None, require_zero_copy=not joins)
    streams, calls = [cuda.new_stream() for _ in range(stream_count)], []
    for _ in range(3):
        for size, stream in (smaller, streams[0]), (GIB, streams[-1]):
            for _ in range(4 * GIB // size):
                client.allocate(size, stream)
            client.free_all()
        calls.append(backend.stats().upstream_allocations)
    assert backend.stats().peak_reserved_bytes <= 5.5 * GIB
    assert calls[2] == calls[1]


@pytest.mark.parametrize("limit", [None, 24 * MIB])
def test_threads_on_late_streams_never_see_each_others_writes(cuda, client, start, limit):
    backend = start(limit=limit, cache_seconds=0.01)
    streams = [cuda.new_stream() for _ in range(3)]

    def work(seed):
        choices, checks = random.Random(seed), []
        for turn in range(60):
            home, other = choices.sample(streams, 2)
            array = client.allocate(choices.choice([700, 300_000, MIB, 3 * MIB]), home)
            byte, user = 1 + (3 * turn + seed) % 255, choices.choice([home, other])
            if user is other:  # The block's last owner may still be at work on its stream.
                other.enqueue(home.enqueue(int).result)
            user.fill(*array.span, byte)
            user.enqueue(time.sleep, choices.choice([0, 0.002]))
            checks.append((user.read(*array.span), byte))
            client.free_after_use_on(array, user)
        return all(seen.result() == {byte} for seen, byte in checks)

    with ThreadPoolExecutor(3) as threads:
        assert all(threads.map(work, range(3)))
    backend._pool.check()
    eventually(lambda: reserved(backend) == 0)
