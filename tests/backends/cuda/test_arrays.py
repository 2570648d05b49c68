"""Regions as CUDA arrays and back. `fill_late` and `copy_late` run on a stalled side stream."""

import os
import time

import numpy as np
import pytest

import allocator_core as ac
import gpus
from support import MIB, eventually, held, interrupt, kernel, read, soon, write

WORDS = 1024
RAMP = np.arange(WORDS, dtype=np.int32)


def filled(backend, value, words=WORDS):
    tensor = backend.tensor(words, np.int32)
    kernel(backend, "fill")(words, tensor.region, value)
    return tensor


def plus(backend, region, value):
    result = backend.tensor(region.size // 4, np.int32)
    kernel(backend, "add")(result.shape[0], region, result.region, value)
    return result.numpy()


def test_a_kernels_result_reaches_the_library_with_no_copy(open_gpu, library):
    gpu = open_gpu(require_zero_copy=True)
    first, second = filled(gpu, 7), filled(gpu, 8)
    assert (library.read(library.view(first)) == 7).all()
    assert (library.read(library.view(second)) == 8).all()
    assert gpu.stats().copied_bytes == 0
    assert gpu.stats().upstream_allocations == 1


@pytest.mark.parametrize("words", [WORDS, MIB])
def test_what_the_host_wrote_goes_up_once(gpu, library, words):
    tensor, values = gpu.tensor(words, np.int32), np.arange(words, dtype=np.int32)
    tensor.copy_from(values)
    for _ in range(2):
        assert np.array_equal(library.read(library.view(tensor)), values)
    assert gpu.stats().copied_bytes == values.nbytes


def test_slices_padding_and_regions_keep_their_layout(gpu, library):
    values = RAMP.reshape(32, 32)
    tensor = gpu.tensor(ac.TensorInfo((32, 32), np.int32, padding=((1, 2), (3, 4))))
    tensor.copy_from(values)
    assert np.array_equal(library.read(library.view(tensor)), values)
    assert np.array_equal(library.read(library.view(tensor[3:9, 5:7])), values[3:9, 5:7])
    flat = filled(gpu, 0x04030201).region
    assert library.read(library.view(flat.subregion(1, 5))).tolist() == [2, 3, 4, 1, 2]
    assert library.read(library.view(gpu.tensor((0, 3), np.int32))).shape == (0, 3)


@pytest.mark.parametrize("api", ["opencl"])
def test_an_export_waits_for_our_commands(gpu, library):
    tensor = filled(gpu, 1)
    library.view(tensor)
    gpu.trim()
    with held(gpu.queue) as let_go:
        kernel(gpu, "fill")(WORDS, tensor.region, 2)
        soon(let_go)
        assert (library.read(library.view(tensor)) == 2).all()


@pytest.mark.parametrize("keeps_view", [True, False])
@pytest.mark.parametrize("way", ["launch", "map", "numpy", "large numpy"])
def test_we_read_after_a_stalled_stream_has_written(gpu, library, way, keeps_view):
    tensor = filled(gpu, 1, MIB if way == "large numpy" else WORDS)
    assert (plus(gpu, tensor.region, 0) == tensor.numpy()).all()
    views = [library.view(tensor)]
    library.fill_late(views[0], 5)
    del views[keeps_view:]
    if way == "launch":
        assert (plus(gpu, tensor.region, 1) == 6).all()
    else:
        assert ((read(tensor.region) if way == "map" else tensor.numpy()) == 5).all()


@pytest.mark.parametrize("keeps_view", [True, False])
@pytest.mark.parametrize("way", ["launch", "map", "large copy_from"])
def test_we_write_after_a_stalled_stream_has_read(gpu, library, way, keeps_view):
    words = MIB if way == "large copy_from" else WORDS
    tensor, seen = filled(gpu, 1, words), library.array(np.zeros(words, np.int32))
    views = [library.view(tensor)]
    library.copy_late(seen, views[0])
    del views[keeps_view:]
    if way == "launch":
        kernel(gpu, "fill")(words, tensor.region, 2)
    elif way == "map":
        write(tensor.region, 2)
    else:
        tensor.copy_from(np.full(words, 2, np.int32))
    assert (library.read((views or [library.view(tensor)])[0]) == 2).all()
    assert (library.read(seen) == 1).all()


@pytest.mark.parametrize("limit", [None, 2 * MIB])
def test_the_next_owner_never_sees_a_stalled_streams_writes(open_gpu, library, limit):
    gpu, words = open_gpu(limit=limit), MIB // 2
    library.fill_late(library.view(filled(gpu, 1, words)), 5)
    tensor = filled(gpu, 2, words)
    time.sleep(1.5 * gpus.LATE_SECONDS)
    assert (tensor.numpy() == 2).all()
    assert gpu.stats().upstream_allocations == (1 if limit else 2)


def test_work_on_other_regions_does_not_wait_for_the_library(gpu, cuda_for, api):
    cuda = cuda_for(api) or pytest.skip("only the stand-in's stream can be held for good")
    library = gpus.StandInLibrary(cuda)
    view, (gate, opener) = library.view(filled(gpu, 1)), os.pipe()
    cuda.enqueue(os.read, gate, 1)
    try:
        assert (filled(gpu, 2).numpy() == 2).all()
        del view
        assert (filled(gpu, 3).numpy() == 3).all()
    finally:
        os.close(opener)
        cuda.stream.shutdown()
        os.close(gate)


def test_ctrl_c_ends_the_wait_for_a_stream(gpu, library, monkeypatch):
    monkeypatch.setattr(gpus, "LATE_SECONDS", 0.5)
    tensor = filled(gpu, 1)
    view = library.view(tensor)
    library.fill_late(view, 5)
    soon(interrupt)
    with pytest.raises(KeyboardInterrupt):
        tensor.numpy()
    assert (tensor.numpy() == 5).all()


def test_a_view_outlives_free_and_close(gpu, library):
    tensor = filled(gpu, 3)
    view = library.view(tensor)
    tensor.free()
    filled(gpu, 4)
    gpu.close()
    assert (library.read(view) == 3).all()
    library.fill_late(view, 5)
    del view
    assert gpu.stats().reserved_bytes == 2 * MIB
    eventually(lambda: gpu.stats().reserved_bytes == 0)


def test_lent_memory_goes_back_by_itself(open_gpu, library, cuda_for, api):
    gpu = open_gpu(cache_seconds=0.02)
    library.fill_late(library.view(filled(gpu, 1)), 5)
    eventually(lambda: gpu._pool.reserved_bytes == 0)
    if cuda_for(api):
        eventually(lambda: not cuda_for(api).mappings)


def test_a_mapped_region_is_not_exported(gpu):
    tensor = filled(gpu, 1)
    with tensor.map(), pytest.raises(ac.MappingError, match="cannot export"):
        tensor.__dlpack__()


def test_the_host_can_still_ask_for_it(gpu):
    tensor = filled(gpu, 6)
    assert (np.asarray(tensor) == 6).all()
    assert (np.from_dlpack(tensor, device="cpu") == 6).all()
    with pytest.raises(BufferError, match="can't go to"):
        tensor.__dlpack__(dl_device=(2, 7))


def test_a_copy_is_made_on_the_device_and_counted(gpu, library):
    tensor = filled(gpu, 1)

    class Copying:
        __dlpack_device__ = tensor.__dlpack_device__

        def __dlpack__(self, **options):
            return tensor.__dlpack__(**{**options, "copy": True})

    copy = library.view(Copying())
    kernel(gpu, "fill")(WORDS, tensor.region, 2)
    assert (library.read(copy) == 1).all()
    assert gpu.stats().copied_bytes == tensor.nbytes


def test_our_own_export_comes_back_in_place(open_gpu, library):
    gpu = open_gpu(require_zero_copy=True)
    view = library.view(filled(gpu, 1))
    region = gpu.import_memory(library.sliced(view, slice(512, None)))
    kernel(gpu, "fill")(512, region, 9)
    assert library.read(view).tolist() == [1] * 512 + [9] * 512
    assert region.imported


@pytest.mark.parametrize("first", [0, 3])
def test_any_other_array_is_kept_in_step_by_counted_copies(gpu, library, first):
    array = library.array(RAMP)
    region = gpu.import_memory(library.sliced(array, slice(first, None)))
    result, words = gpu.allocate(region.size), WORDS - first
    library.fill_late(array, 5)
    kernel(gpu, "add")(words, region, result, 1)
    assert gpu.stats().copied_bytes == region.size
    assert (read(result) == 6).all()
    kernel(gpu, "fill")(10, region, 7)
    assert library.read(array).tolist() == [5] * first + [7] * 10 + [5] * (words - 10)
    write(region.subregion(4, 4), 8)
    assert library.read(array)[first:][:3].tolist() == read(region)[:3].tolist() == [7, 8, 7]
    assert library.address(library.view(region)) == library.address(array) + 4 * first


def test_an_import_keeps_its_array(gpu, library):
    region = gpu.import_memory(library.array(RAMP), offset=8, size=16).subregion(4, 8)
    others = [library.array(-RAMP) for _ in range(4)]
    assert read(region).tolist() == [3, 4]
    del region, others
    gpu.trim()
    assert gpu.stats().reserved_bytes == 0


def test_what_cannot_be_imported_says_why(open_gpu, open_backend, library):
    gpu, array = open_gpu(), library.array(RAMP)
    strict, tensor = open_gpu(require_zero_copy=True), gpu.tensor(WORDS, np.float32)
    for refused, reason in [
        (lambda: gpu.import_memory(library.sliced(array, slice(None, None, 2))), "strided"),
        (lambda: gpu.import_memory(array, size=RAMP.nbytes + 1), "too short"),
        (lambda: gpu.import_memory(array, ac.MemorySource.Malloc), "not Malloc"),
        (lambda: gpu.import_memory(5, ac.MemorySource.OpaqueFd), "OpaqueFd"),
        (lambda: strict.import_memory(array), "require_zero_copy"),
        (lambda: tensor.import_memory(array), "int32 into a tensor of float32"),
        (lambda: open_backend("host").import_memory(array), "'cuda'"),
    ]:
        with pytest.raises(ac.MemoryImportError, match=reason):
            refused()
    with pytest.raises(ac.MappingError, match="copy of another library's array"):
        gpu.import_memory(array)._expose()


def test_a_tensor_imports_an_array(gpu, library):
    tensor = gpu.tensor((32, 32), np.int32, import_flags=ac.MemorySource.OpaqueFd)
    tensor.import_memory(library.array(RAMP.reshape(32, 32)))
    assert np.array_equal(tensor.numpy().ravel(), RAMP)


def test_a_librarys_pool_is_imported_in_place(open_gpu, library):
    gpu = open_gpu(require_zero_copy=True)
    pool = library.pool(gpu)
    source, result = pool.array(RAMP), pool.array(RAMP)
    library.fill_late(source, 5)
    kernel(gpu, "add")(WORDS, gpu.import_memory(source), gpu.import_memory(result), 1)
    assert (library.read(result) == 6).all()


def test_a_librarys_pool_shares_the_limit_and_gives_back(open_gpu, library):
    gpu, values = open_gpu(limit=48 * MIB), np.ones(5 * MIB, np.int32)
    pool, ours = library.pool(gpu), gpu.allocate(20 * MIB)
    first = pool.array(values)
    assert gpu.stats().live_bytes == 40 * MIB
    with pytest.raises(pool.exhaustion):
        pool.array(values)
    with pytest.raises(ac.OutOfMemoryError):
        gpu.allocate(20 * MIB)
    ours.free()
    second = pool.array(values)
    library.fill_late(second, 5)
    del first, second
    pool.close()
    tensors = [filled(gpu, 2, values.size) for _ in range(2)]
    time.sleep(1.5 * gpus.LATE_SECONDS)
    assert all((tensor.numpy() == 2).all() for tensor in tensors)


def test_a_pools_array_outlives_the_backend(gpu, library):
    pool = library.pool(gpu)
    array = pool.array(RAMP)
    gpu.close()
    assert np.array_equal(library.read(array), RAMP)
    del array
    pool.close()
    eventually(lambda: gpu.stats().reserved_bytes == 0)


def test_a_pool_needs_device_memory(open_backend, library):
    with pytest.raises(ac.BackendUnavailableError, match="'cuda'"):
        library.pool(open_backend("host"))


@pytest.mark.parametrize("api", ["opencl"])
def test_the_owners_own_commands_keep_their_order_too(gpu, library):
    import pyopencl as cl

    tensor = filled(gpu, 1)
    library.fill_late(library.view(tensor), 5)
    buffer = tensor.region.cl_buffer(gpu.queue)
    with held(gpu.queue) as let_go:
        cl.enqueue_fill_buffer(gpu.queue, buffer, np.int32(3), 0, 8)
        soon(let_go)
        assert library.read(library.view(tensor))[:3].tolist() == [3, 3, 5]


@pytest.mark.parametrize("api", ["opencl"])
def test_opencl_releases_the_memory_while_it_is_cudas_turn(gpu, library, profile):
    if gpus.has_cuda():
        pytest.skip("only the stand-in tells who holds an import")
    imports, tensor = profile("nvidia").khronos, filled(gpu, 1)
    assert imports.held
    view = library.view(tensor)
    eventually(lambda: not imports.held)
    kernel(gpu, "fill")(WORDS, tensor.region, 2)
    eventually(lambda: not imports.held)
    del view
    kernel(gpu, "fill")(WORDS, tensor.region, 3)
    assert imports.held
