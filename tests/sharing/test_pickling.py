import copy
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import allocator_core as ac
from sharing import peers
from support import Ledger, kernel, open_descriptors, read, run_python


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


@pytest.mark.parametrize("action", [pickle.dumps, copy.deepcopy])
def test_protected_memory_is_never_pickled(open_backend, action):
    backend = open_backend("opencl", Ledger(ac.MemorySource.DmaBufProtected), protected_mode=True)
    with pytest.raises(ac.MappingError, match="protected"):
        action(backend.tensor(4, np.uint8))


def test_tensors_are_arguments_and_results_of_pools(host, context):
    tensors = [counting(host), counting(host, 100_000)]
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as executor:
        results = [executor.submit(peers.doubled, tensors[0]).result()]
    with context.Pool(1) as pool:
        results.append(pool.apply(peers.doubled, (tensors[1],)))
    for tensor, result in zip(tensors, results, strict=True):
        assert np.array_equal(result.numpy(), 2 * np.arange(tensor.shape[0]))


def test_a_new_process_shares_its_arguments(host, context):
    tensor = counting(host)
    twin = ac.Tensor(tensor.info, tensor.region)
    process = context.Process(target=peers.add_one_to_each, args=(tensor, twin))
    process.start()
    process.join()
    assert tensor.numpy().tolist() == [2, 3, 4, 5, 6]
    assert host.stats().copied_bytes == 0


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
