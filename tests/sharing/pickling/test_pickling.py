import copy
import gc
import multiprocessing
import operator
import pickle
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import allocator_core as ac
from sharing import peers
from support import kernel, open_descriptors, read, run_python


@pytest.fixture(params=["spawn", "forkserver"])
def context(request):
    return multiprocessing.get_context(request.param)


def counting(backend, count=5):
    tensor = backend.tensor(count, np.int32)
    tensor.copy_from(np.arange(count, dtype=np.int32))
    return tensor


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_pickle_stores_the_value_at_that_moment(host, protocol):
    info = ac.TensorInfo((2, 3), np.uint8, scale=0.5, zero_point=1, padding=((1, 1), (1, 1)))
    tensor = host.tensor(info)
    tensor.copy_from(np.full((2, 3), 7, np.uint8))
    stored = pickle.dumps(tensor, protocol)
    assert host.stats().copied_bytes == info.nbytes
    host.close()
    loaded = pickle.loads(stored)
    assert loaded.info == info
    assert (peers.doubled(loaded).numpy() == 14).all()


def test_pickles_of_the_first_release_open_whole():
    info = ac.TensorInfo(
        (1, 2, 2, 3),
        ac.DataType.QAsymmU8,
        layout=ac.DataLayout.NHWC,
        scale=0.5,
        zero_point=3,
        padding=((1, 0), (0, 2)),
    )
    with (Path(__file__).parent / "data" / "version-1.pickle").open("rb") as file:
        for _protocol in (2, 5):
            quantised, floats, region = pickle.load(file)
            assert (quantised.info, quantised.numpy().ravel().tolist()) == (info, list(range(12)))
            assert (floats.dtype, floats.numpy().tolist()) == (np.dtype(">f4"), [1, 2, 3])
            assert read(region).tobytes() == bytes([9, 8, 7, 6])


def test_pickling_waits_for_the_device(backend):
    region = backend.allocate(400)
    kernel(backend, "fill")(100, region, 6)
    assert read(pickle.loads(pickle.dumps(region))).tolist() == [6] * 100


def test_protocol_5_keeps_the_bytes_out_of_band(host):
    tensor, buffers = counting(host, 10_000), []
    stored = pickle.dumps(tensor, 5, buffer_callback=buffers.append)
    tensor.copy_from(np.zeros(10_000, np.int32))
    assert len(stored) < 500
    assert np.array_equal(pickle.loads(stored, buffers=buffers).numpy(), np.arange(10_000))


def test_a_pickled_subtensor_holds_only_its_elements(host):
    parent = host.tensor((100, 100), np.uint8)
    parent.copy_from(np.full((100, 100), ord("N"), np.uint8))
    part = parent.subtensor((100, 1), (0, 5))
    part.copy_from(np.ones((100, 1), np.uint8))
    stored = pickle.dumps(part)
    assert b"NNNN" not in stored
    assert (pickle.loads(stored).numpy() == 1).all()


def test_an_empty_tensor_pickles(host):
    assert pickle.loads(pickle.dumps(host.tensor((0, 2), np.int8))).shape == (0, 2)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_is_separate_and_on_the_same_backend(backend, duplicate):
    tensor = counting(backend)
    other = duplicate(tensor)
    kernel(backend, "add")(5, other, tensor, 10)
    assert (other.numpy()[4], tensor.numpy()[4]) == (4, 14)


@pytest.mark.parametrize("allocator", ["memfd", "aligned_malloc"])
def test_tensors_are_arguments_and_results_of_pools(open_backend, context, allocator):
    host = open_backend("host", allocator)
    tensors = [counting(host), counting(host, 100_000)]
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as executor:
        results = [executor.submit(peers.doubled, tensors[0]).result()]
    with context.Pool(1) as pool:
        results.append(pool.apply(peers.doubled, (tensors[1],)))
    for tensor, result in zip(tensors, results, strict=True):
        assert np.array_equal(result.numpy(), 2 * np.arange(tensor.shape[0]))


@pytest.fixture(params=["Pool", "ProcessPoolExecutor"])
def run_each(request, context):
    """Maps a function over arguments in a running worker."""
    if request.param == "Pool":
        with context.Pool(1) as pool:
            pool.apply(int)
            yield lambda function, arguments: list(pool.imap(function, arguments))
    else:
        with ProcessPoolExecutor(1, context) as executor:
            executor.submit(int).result()
            yield lambda function, arguments: list(executor.map(function, arguments))


def falls_to(baseline, backend):
    """Pools let go of a task, and the last descriptor goes, on threads of their own."""
    for _ in range(100):
        gc.collect()
        backend.trim()
        if open_descriptors() <= baseline:
            return True
        time.sleep(0.02)
    return False


@pytest.mark.guest
def test_a_task_shares_its_arguments_and_no_write_is_lost(host, run_each):
    baseline, tensor = open_descriptors(), counting(host)
    run_each(peers.add_one_to_each, [tensor] * 300)
    assert tensor.numpy().tolist() == [300, 301, 302, 303, 304]
    results = run_each(peers.doubled, (counting(host) for _ in range(20)))
    assert [each.numpy()[4] for each in results] == [8] * 20
    assert host.stats().copied_bytes == 0

    with pytest.raises(ac.MappingError, match="never see a write"):
        run_each(peers.add_one_to_each, [tensor.subtensor(2, 1)])
    peers.doubled(*run_each(operator.call, [peers.fresh_memfd_tensor]))  # A result is the caller's.
    with pytest.raises(TypeError, match="pickle"):
        run_each(len, [(tensor, threading.Lock())])
    run_each(int, [0])
    del tensor, results
    assert falls_to(baseline, host)


def test_a_worker_with_a_full_descriptor_table_fails_the_task_and_lives(host, run_each):
    run_each(peers.doubled, [counting(host)])
    run_each(operator.call, [peers.allow_no_more_descriptors])
    with pytest.raises(ac.SharingError, match="many open files"):
        run_each(peers.doubled, [counting(host)])
    assert run_each(abs, [-1]) == [1]


def wait_for_a_tensor_in_transit():
    while not any(thread.name == "allocator-core tasks" for thread in threading.enumerate()):
        time.sleep(0.001)


def test_a_waiting_task_keeps_its_argument_past_close(open_backend):
    backend = open_backend("host-memfd")
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        pool.apply_async(time.sleep, (0.2,))
        result = pool.apply_async(peers.doubled, (counting(backend),))
        wait_for_a_tensor_in_transit()
        time.sleep(0.05)
        backend.close()
        assert result.get(30).numpy()[4] == 8


def test_tasks_that_never_run_leak_nothing(host, context):
    context.Pool(1).terminate()  # Its helpers keep descriptors of their own.
    gc.collect()
    baseline = open_descriptors()
    with context.Pool(1) as pool:
        pool.apply_async(time.sleep, (60,))
        for _ in range(10):
            pool.apply_async(len, ([counting(host)],))
        wait_for_a_tensor_in_transit()
    del pool
    assert falls_to(baseline, host)


@pytest.mark.guest
def test_a_queued_copy_of_descriptor_memory_cannot_be_written(host, open_backend, context):
    queue = context.Queue()
    queue.put([counting(host), counting(open_backend("host", "aligned_malloc"))])
    snapshot, private = queue.get(timeout=30)
    queue.put(snapshot)
    for each in (snapshot, queue.get(timeout=30)):
        with pytest.raises(ac.MappingError, match="never see a write"):
            each.map()
    for each in (copy.copy(snapshot), private):
        assert peers.doubled(each).numpy().tolist() == [0, 2, 4, 6, 8]
    queue.close()
    queue.join_thread()


@pytest.mark.guest
def test_a_new_process_shares_its_arguments(host, context):
    tensor = counting(host)
    twin = ac.Tensor(tensor.info, tensor.region)
    process = context.Process(target=peers.add_one_to_each, args=(tensor, twin))
    process.start()
    process.join()
    assert tensor.numpy().tolist() == [2, 3, 4, 5, 6]
    assert host.stats().copied_bytes == 0


def test_a_new_process_cannot_write_to_its_copy_of_a_part(host, capfd):
    part = counting(host).subtensor(2, 1)
    process = multiprocessing.get_context("spawn").Process(target=peers.doubled, args=(part,))
    process.start()
    process.join()
    assert "never see a write" in capfd.readouterr().err


def test_a_queued_tensor_outlives_its_sender(context):
    queue = context.SimpleQueue()
    process = context.Process(target=peers.put_and_leave, args=(queue,))
    process.start()
    process.join()
    assert queue.get().numpy().tolist() == [0, 1, 2, 3, 4]


def test_a_queued_tensor_that_is_never_read_leaks_nothing(host):
    baseline = open_descriptors()
    left, right = multiprocessing.Pipe(duplex=False)
    with left, right:
        right.send(counting(host))
    host.trim()
    assert open_descriptors() <= baseline
    assert host.stats().reserved_bytes == 0


def test_using_tensors_imports_no_sharing_code():
    source = """
        import sys
        ac.open_backend("host").tensor(1, "u1")
        print([name for name in sys.modules if "sharing" in name or "multiprocessing" in name])
    """
    assert run_python(source) == "[]\n"
