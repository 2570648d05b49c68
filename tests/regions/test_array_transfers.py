"""`copy_from` and `numpy()` of tensors that are large enough to pass the host's own copy by."""

import sys
import threading

import numpy as np
import pytest

import allocator_core as ac
from allocator_core.regions.array_transfers import LEAST_BYTES
from support import MIB, eventually, held, kernel, read, soon, write

WORDS = LEAST_BYTES // 4 + 1
STAGED = ["opencl-cl_mem", "opencl-memfd-discrete", "opencl-cuda", "gles-memfd", "gles-cuda"]


@pytest.fixture(params=STAGED)
def staged(request, open_backend):
    return open_backend(request.param)


@pytest.fixture
def discrete(open_backend):
    return open_backend("opencl-aligned_malloc-discrete")


def ramp(words=WORDS):
    return np.arange(words, dtype=np.uint32)


def plus_one(backend, values):
    source, result = (backend.tensor(values.shape, np.uint32) for _ in range(2))
    source.copy_from(values)
    kernel(backend, "add")(values.size, source, result, 1)
    return result


def test_each_byte_moves_once_and_is_counted(staged):
    result = plus_one(staged, ramp()).numpy()
    assert np.array_equal(result, ramp() + 1)
    assert result.flags.writeable
    assert staged.stats().copied_bytes == 2 * result.nbytes


@pytest.mark.parametrize("words", [WORDS, 9 * MIB + 3])
def test_the_array_is_the_callers_again_at_once(staged, words):
    values, tensor = ramp(words), staged.tensor(words, np.uint32)
    references = sys.getrefcount(values)
    tensor.copy_from(values)
    assert staged.stats().copied_bytes == values.nbytes
    values[:] = 0
    eventually(lambda: sys.getrefcount(values) == references)
    assert np.array_equal(read(tensor.region), ramp(words))


def test_results_share_nothing_and_outlive_the_backend(staged):
    tensor, results = plus_one(staged, ramp()), []
    for value in range(3):
        kernel(staged, "fill")(WORDS, tensor, value)
        results.append(tensor.numpy())
    results[0][:] = 9
    staged.close()
    assert [set(each.tolist()) for each in results] == [{9}, {1}, {2}]


def test_it_replaces_what_a_map_wrote_and_spares_its_neighbours(staged):
    whole = staged.tensor(WORDS + 2, np.uint32)
    write(whole.region, 7)
    whole[1:-1].copy_from(ramp())
    assert np.array_equal(whole[1:-1].numpy(), ramp())
    assert np.array_equal(whole.numpy(), [7, *ramp(), 7])


def test_any_layout_gives_the_same_values(staged):
    values = ramp(512 * 512).reshape(512, 512)
    for info in ({}, {"strides": (4, 2048)}, {"padding": ((1, 1), (1, 1))}):
        tensor = staged.tensor(ac.TensorInfo(values.shape, np.uint32, **info))
        for given in (values, values.T, values.astype(">u4"), values.astype(np.uint16)):
            tensor.copy_from(given)
            kernel(staged, "add")(tensor.region.size // 4, tensor.region, tensor.region, 1)
            assert np.array_equal(tensor.numpy(), given.astype(np.uint32) + 1)


def test_an_open_map_is_respected(staged):
    tensor = plus_one(staged, ramp())
    with tensor.map("r"), pytest.raises(ac.MappingError):
        tensor.copy_from(ramp())
    view = np.asarray(tensor)
    tensor.copy_from(ramp())
    assert np.array_equal(view, ramp())


def test_shared_memory_stays_right_for_its_other_users(open_backend):
    tensor = open_backend("opencl-memfd-discrete").tensor(WORDS, np.uint32)
    with open(tensor.region.fileno(), "rb", closefd=False) as file:
        tensor.copy_from(ramp())
        assert file.read(tensor.nbytes) == ramp().tobytes()


def test_require_zero_copy_forbids_it(open_backend):
    tensor = open_backend("opencl-cl_mem", require_zero_copy=True).tensor(WORDS, np.uint32)
    with pytest.raises(ac.MappingError, match="require_zero_copy"):
        tensor.copy_from(ramp())


def test_a_write_waits_for_a_kernel_that_reads(discrete):
    source, result = (discrete.tensor(WORDS, np.uint32) for _ in range(2))
    source.copy_from(ramp())
    with held(discrete.queue) as let_go:
        kernel(discrete, "add")(WORDS, source, result, 1)
        soon(let_go)
        source.copy_from(np.zeros(WORDS, np.uint32))
    assert np.array_equal(result.numpy(), ramp() + 1)


def test_a_launch_waits_for_another_threads_read(discrete):
    tensor, fill, results = plus_one(discrete, ramp()), kernel(discrete, "fill"), []
    reader = threading.Thread(target=lambda: results.append(tensor.numpy()))
    with held(discrete.queue):
        fill(WORDS, tensor, 1)
        reader.start()
        eventually(lambda: discrete.stats().copied_bytes == 2 * tensor.nbytes)
        fill(WORDS, tensor, 2)
    reader.join()
    assert (results[0] == 1).all()


def test_pinned_results_are_recycled_bounded_and_given_back(discrete):
    tensor, pinned = plus_one(discrete, ramp()), discrete._array_transfers._results
    for _ in range(3):
        tensor.numpy()
    assert pinned._pool.stats().upstream_allocations == 1
    pinned._most_bytes = 2 * tensor.nbytes
    kept = [tensor.numpy() for _ in range(3)]
    assert [each.flags.owndata for each in kept] == [False, False, True]
    del kept
    discrete.trim()
    assert pinned._pool.stats().reserved_bytes == 0
