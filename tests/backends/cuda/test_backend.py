"""The `cuda` backend, which has regions and no kernels."""

import numpy as np
import pytest

import allocator_core as ac
import gpus
from support import MIB, eventually, read, write

RAMP = np.arange(MIB, dtype=np.int32)


@pytest.fixture
def api():
    return "cuda"


@pytest.mark.parametrize("options", [{}, {"debug": True}])
def test_the_host_and_a_library_see_each_others_writes(open_gpu, library, options):
    gpu = open_gpu(**options)
    tensor = gpu.tensor(MIB, np.int32)
    tensor.copy_from(RAMP)
    view = library.view(tensor)
    assert np.array_equal(library.read(view), RAMP)
    library.fill_late(view, 5)
    assert (tensor.numpy() == 5).all()
    write(tensor.region.subregion(4, 4), 8)
    assert library.read(view)[:3].tolist() == [5, 8, 5]


def test_a_librarys_array_is_imported(gpu, library):
    pool = library.pool(gpu)
    for array in (library.array(RAMP), pool.array(RAMP), pool.array(RAMP[:8])):
        region = gpu.import_memory(array)
        write(region.subregion(0, 4), 9)
        assert read(region)[:3].tolist() == library.read(array)[:3].tolist() == [9, 1, 2]


def test_with_copies_forbidden_no_array_spans_two_pieces(open_gpu, library):
    gpu = open_gpu(require_zero_copy=True, limit=64 * MIB)
    pool = library.pool(gpu)
    assert gpu.import_memory(pool.array(np.zeros(6 * MIB, np.int32))).size == 24 * MIB


def test_it_needs_no_other_driver_and_takes_the_cuda_allocator(cuda_for):
    cuda_for("cuda")
    with ac.open_backend("cuda", cache_seconds=0.01) as backend:
        write(backend.allocate(64), 1)
        assert backend.allocator_name == "cuda"
        eventually(lambda: backend._pool.reserved_bytes == 0)


def test_auto_takes_it_where_no_other_can_use_the_allocator(cuda_for, monkeypatch):
    def refuse(*_, **__):
        raise ac.BackendUnavailableError("no driver")

    cuda_for("cuda")
    monkeypatch.setattr("allocator_core.backends.opencl.backend.OpenCLBackend", refuse)
    monkeypatch.setattr("allocator_core.backends.gles.backend.GLESBackend", refuse)
    for allocator, name in ("cuda", "cuda"), (None, "host"):
        with ac.open_backend(allocator=allocator) as backend:
            assert backend.name == name


def test_opening_it_again_and_again_makes_no_more_streams(cuda_for):
    if (cuda := cuda_for("cuda")) is None:
        pytest.skip("a real driver doesn't list its streams")
    counts = set()
    for _ in range(3):
        with ac.open_backend("cuda") as backend:
            write(region := backend.allocate(64), 1)
            region.__dlpack__()
        counts.add(len(cuda.streams))
    assert len(counts) == 1


def test_what_it_cannot_do_says_why(gpu):
    with pytest.raises(ac.KernelError, match="runs no kernels"):
        gpu.kernel("kernel void k() {}", "k")
    with pytest.raises(ac.MemoryImportError, match="takes no Malloc"):
        gpu.import_memory(RAMP)
    with pytest.raises(ac.BackendUnavailableError, match="takes OpaqueFd"):
        ac.open_backend("cuda", "memfd")


def test_with_no_gpu_it_says_so():
    if gpus.has_cuda():
        pytest.skip("this machine has CUDA")
    with pytest.raises(ac.BackendUnavailableError, match="CUDA doesn't start"):
        ac.open_backend("cuda")
